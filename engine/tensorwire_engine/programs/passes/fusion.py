"""Removes redundant ops, and fuses elementwise ops and casts into their producers as post-ops."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.dtypes import FLOATS, INT8S, DType
from ...primitives.contract.algorithms import BinaryAlgorithm
from ...primitives.contract.attributes import MAX_POST_OPS, BinaryPostOp, EltwisePostOp, PostOp
from .nodes import Node, Value, Writer, has_f64, live_nodes, revised, uses

_EXACT_IN_F32 = (DType.F32, DType.BF16, DType.F16, *INT8S, DType.BOOL)
_MIRRORED: dict[BinaryAlgorithm, BinaryAlgorithm] = {
    "add": "add", "mul": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor",
    "eq": "eq", "ne": "ne", "ge": "le", "le": "ge", "gt": "lt", "lt": "gt",
}  # fmt: skip
# The kinds that can absorb a cast of their result. Others may read it back, or tie its dtype to another tensor's.
_ROUND_ONCE = frozenset(
    {"batch_normalization", "group_normalization", "layer_normalization", "softmax", "cross_entropy", "mse"}
    | {"convolution", "deconvolution", "inner_product", "matmul", "binary", "eltwise", "reduction", "sum"}
)

_Chain = list[tuple[PostOp, dict[str, Value]]]
"""Post-ops, each with its operands."""


def simplify(nodes: Sequence[Node]) -> list[Node]:
    """Eliminates dead code, common subexpressions, and reorders that change no number."""
    writer = Writer()
    same: dict[Value, Value] = {}
    narrow: dict[Value, Value] = {}
    known: dict[tuple[object, ...], Node] = {}
    for node in live_nodes(nodes):
        reads = {name: same.get(value, value) for name, value in node.reads.items()}
        if node.op.kind in ("eltwise", "binary", "reorder") and node.is_forward:
            reads = _past_widening(node, reads, narrow)
        is_result = any(value.slot for value in node.writes.values())
        if node.is_plain("reorder") and not is_result:
            source, target = reads["src"], node.writes["dst"]
            if source.desc.dtype == target.desc.dtype:
                same[target] = source
                continue
            if target.desc.dtype is DType.F32 and source.desc.dtype in _EXACT_IN_F32:
                narrow[target] = source
        equal = node if is_result else known.setdefault((node.operation.key, node.rounds, *reads.values()), node)
        if equal is node:
            writer.rebind(node, reads, node.writes)
        else:
            same.update((value, equal.writes[name]) for name, value in node.writes.items())
    return live_nodes(writer.nodes)


def _past_widening(node: Node, reads: dict[str, Value], narrow: dict[Value, Value]) -> dict[str, Value]:
    """Reads the sources of exact casts to f32, since an op with a floating result widens its operands itself."""
    sources = {name: narrow[value] for name, value in reads.items() if value in narrow and "src" in name.split("_")}
    descs = {name: value.desc for name, value in sources.items()}
    is_allowed = sources and node.op.dst.dtype.is_floating and not node.op.scales and revised(node.operation, descs)
    return reads | sources if is_allowed else reads


def fuse(nodes: Sequence[Node]) -> list[Node]:
    """Fuses each node into the latest producer whose result only that node reads."""
    count = uses(nodes)
    fused: dict[int, Node] = {}
    made_at: dict[Value, int] = {}
    read: set[Value] = set()
    for index, node in enumerate(nodes):
        private = [name for name, value in node.reads.items() if count[value] == 1 and value in made_at]
        place, operands = index, node.reads.values()
        for name in sorted(private, key=lambda name: -made_at[node.reads[name]]):
            earlier = made_at[node.reads[name]]
            # The fused op needs all its operands. If one is computed after the producer, the producer moves down
            # to here, which it cannot do if a node in between reads another of its results.
            is_ready = all(made_at.get(value, -1) < earlier for value in operands if value is not node.reads[name])
            can_move = read.isdisjoint(fused[earlier].writes.values())
            if (is_ready or can_move) and (both := _fused_pair(fused[earlier], node, name)):
                del fused[earlier]
                node, place = both, earlier if is_ready else index
                break
        fused[place] = node
        made_at.update(dict.fromkeys(node.writes.values(), place))
        read.update(operands)
    return [fused[place] for place in sorted(fused)]


def _fused_pair(first: Node, second: Node, through: str) -> Node | None:
    """Fuses two nodes, if it can. The second reads a result of the first as its argument `through`."""
    between = second.reads[through]
    result = next(name for name, value in first.writes.items() if value is between)
    if first.rounds or between.desc.dtype not in FLOATS or not first.can_change(result):
        return None
    if second.is_plain("reorder"):
        is_cast = second.op.dst.dtype in FLOATS and second.op.dst.dtype != between.desc.dtype
        chain: _Chain | None = [] if is_cast and first.op.kind in _ROUND_ONCE else None
    else:
        chain = _as_post_ops(second, through) if result == "dst" and _takes_post_ops(first) else None
    if chain is None or len(first.op.post_ops) + len(chain) > MAX_POST_OPS:
        return None

    reads, dst = dict(first.reads), second.writes["dst"]
    for index, (_, operands) in enumerate(chain, len(first.op.post_ops)):
        reads |= {f"post_op_{index}_{name}": value for name, value in operands.items()}
    post_ops = (*first.op.post_ops, *(post_op for post_op, _ in chain))
    operation = revised(first.operation, {result: dst.desc}, post_ops=post_ops)
    writes = first.writes | {result: dst}
    if not operation or any(operation.arguments[name].desc != value.desc for name, value in writes.items()):
        return None
    if not has_f64(first.operation) == has_f64(second.operation) == has_f64(operation):
        return None
    origins = tuple(dict.fromkeys((*first.origins, *second.origins)))
    return Node(operation, reads, writes, origins, rounds=second.rounds)


def _takes_post_ops(node: Node) -> bool:
    """Quantizing `dst` comes after the post-ops, so an op that does it can take no more of them."""
    quantizes = "dst" in node.op.scales or "dst" in node.op.zero_points
    return node.is_forward and "post_ops" in node.op._attributes and not quantizes


def _as_post_ops(node: Node, through: str) -> _Chain | None:
    """Rewrites an eltwise or binary op, with its own post-ops, as post-ops on its operand `through`."""
    op = node.op
    if op.kind not in ("eltwise", "binary") or not node.is_forward or node.reads[through].desc.dims != op.dst.dims:
        return None
    if op.dropout or op.scales or "dst" in node.reads:
        return None
    chain: _Chain
    if op.kind == "eltwise" and through == "src":
        chain = [(EltwisePostOp(algorithm=op.algorithm, alpha=op.alpha, beta=op.beta), {})]
    elif through == "src":
        chain = [_binary(op.algorithm, **{name: node.reads[name] for name in ("src_1", "src_2") if name in node.reads})]
    elif through == "src_1" and op.algorithm in _MIRRORED:
        chain = [_binary(_MIRRORED[op.algorithm], src_1=node.reads["src"])]
    elif through == "src_1" and op.algorithm == "sub":
        chain = [(EltwisePostOp(algorithm="neg"), {}), _binary("add", src_1=node.reads["src"])]
    else:
        return None
    return chain + [(post_op, node.operands_of(index)) for index, post_op in enumerate(op.post_ops)]


def _binary(algorithm: BinaryAlgorithm, **operands: Value) -> tuple[PostOp, dict[str, Value]]:
    descs = {name: value.desc for name, value in operands.items()}
    return BinaryPostOp(algorithm=algorithm, src_1=descs["src_1"], src_2=descs.get("src_2")), operands
