"""Fuses batch normalization with the ReLU after it, and folds constant statistics into the weights before it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ...core.dtypes import FLOATS, DType
from ...core.memory import MemoryDesc, unblocked
from ...primitives import Binary, Eltwise, Fill, Reshape
from ...primitives.contract.algorithms import USE_DST, BinaryAlgorithm
from ...primitives.contract.operation import WORKSPACE, resolve
from .nodes import Node, Value, Writer, has_f64, producers, uses

_WEIGHTED = ("convolution", "deconvolution", "inner_product")


class _Chains:
    """Finds the producer of a value that has only one use."""

    def __init__(self, nodes: Sequence[Node], kept: Iterable[Value]) -> None:
        self.producer = producers(nodes)
        self.uses = uses(nodes)
        self.uses.update(kept)

    def sole_producer(self, value: Value, *kinds: str) -> Node | None:
        node = self.producer.get(value)
        is_private = self.uses[value] == 1 and value.desc.dtype in FLOATS
        return node if node and is_private and node.is_plain(*kinds) and node.writes["dst"] is value else None


def absorb_relus(nodes: Sequence[Node], kept: Iterable[Value] = ()) -> list[Node]:
    """Fuses norm + ReLU and norm + add + ReLU. Backward then reads a byte mask, and needs no launch for the ReLU."""
    chains, writer = _Chains(nodes, kept), Writer()
    position = {node: index for index, node in enumerate(nodes)}
    first_use: dict[Value, int] = {}
    for index, node in enumerate(nodes):
        for value in node.reads.values():
            first_use.setdefault(value, index)
    absorbed: set[Node] = set()
    for index, relu in enumerate(nodes):
        chain, residual = _norm_before(relu, chains, position)
        statistics = [value for name, value in chain[0].writes.items() if name != "dst"] if chain else []
        if not chain or any(first_use.get(value, index) < index for value in statistics):
            writer.nodes.append(relu)
            continue
        norm, dst = chain[0], relu.writes["dst"]
        flags = {"fuse_norm_add_relu": True, "src_1": residual.desc} if residual else {"fuse_norm_relu": True}
        writer.attribute_to(norm)
        writer.origins = tuple(origin for node in chain for origin in node.origins)
        operation = resolve(norm.op.model_copy(update={**flags, "dst": dst.desc}))
        writer.add(operation, norm.reads | ({"src_1": residual} if residual else {}), norm.writes | {"dst": dst})
        absorbed.update(chain)
    return [node for node in writer.nodes if node not in absorbed]


def _norm_before(relu: Node, chains: _Chains, position: dict[Node, int]) -> tuple[list[Node], Value | None]:
    """The nodes from a batch normalization to this ReLU, and the residual that is added between them."""
    if not relu.is_plain("eltwise") or relu.op.algorithm.removesuffix(USE_DST) != "relu" or relu.op.alpha:
        return [], None
    chain = [relu]
    candidates: list[tuple[Value, Value | None]] = [(relu.reads["src"], None)]
    if (add := chains.sole_producer(relu.reads["src"], "binary")) and add.op.algorithm == "add":
        left, right = add.reads["src"], add.reads["src_1"]
        chain, candidates = [add, relu], [(left, right), (right, left)]
    found = []
    for value, residual in candidates:
        norm = chains.sole_producer(value, "batch_normalization")
        fits = not residual or (residual.desc.dims == value.desc.dims and residual.desc.dtype in FLOATS)
        if norm and fits and not (norm.op.fuse_norm_relu or norm.op.fuse_norm_add_relu):
            found.append((norm, residual))
    if not found or relu.op.dst.dtype not in FLOATS:
        return [], None
    norm, residual = max(found, key=lambda pair: position[pair[0]])
    return ([norm, *chain], residual) if all(node.is_detached == norm.is_detached for node in chain) else ([], None)


def fold_into_weights(nodes: Sequence[Node], constant: Collection[Value]) -> list[Node]:
    chains, writer = _Chains(nodes, ()), Writer()
    folded = set()
    for node in nodes:
        if product := _foldable_product(node, chains, constant):
            _fold(product, node, chains, writer)
            folded.add(product)
        else:
            writer.nodes.append(node)
    return [node for node in writer.nodes if node not in folded]


def _foldable_product(norm: Node, chains: _Chains, constant: Collection[Value]) -> Node | None:
    if not (norm.op.kind == "batch_normalization" and norm.is_forward and norm.op.use_global_stats):
        return None
    product = chains.sole_producer(norm.reads["src"], *_WEIGHTED)
    if not product or WORKSPACE in norm.writes or product.op.weights.dtype not in FLOATS:
        return None
    if has_f64(product.operation) or has_f64(norm.operation):  # the folding computes in f32
        return None
    parameters = (value for node in (product, norm) for name, value in node.reads.items() if not name.startswith("src"))
    return product if all(value in constant for value in parameters) else None


def _fold(product: Node, norm: Node, chains: _Chains, writer: Writer) -> None:
    """weights · factor and (bias − mean) · factor + shift, where factor = scale / √(variance + epsilon)."""

    def binary(algorithm: BinaryAlgorithm, left: Value, right: Value, into: Value | None = None) -> Value:
        return writer.apply(Binary(algorithm=algorithm), into, src=left, src_1=right)

    def number(value: float) -> Value:
        return writer.apply(Fill(value=value, dst=MemoryDesc([1])))

    writer.origins, given, weights = (*product.origins, *norm.origins), norm.reads, product.reads["weights"]
    deviation = writer.apply(Eltwise(algorithm="sqrt"), src=binary("add", given["variance"], number(norm.op.epsilon)))
    factor = binary("div", given.get("scale") or number(1), deviation)
    bias = binary("sub", product.reads.get("bias") or number(0), given["mean"], Value(factor.desc))
    bias = binary("add", binary("mul", bias, factor), given.get("shift") or number(0))

    groups = len(weights.desc.dims) - len(product.op.src.dims)
    dims = [dim if axis <= groups else 1 for axis, dim in enumerate(weights.desc.dims)]
    cast = chains.producer.get(weights)
    # The folded weights are rounded again, so they start from the digits that a cast to bf16 or f16 dropped.
    exact = cast.reads["src"] if cast and cast.is_plain("reorder") and cast.op.src.dtype is DType.F32 else weights
    weights = binary(
        "mul", exact, writer.apply(Reshape(dst=MemoryDesc(dims)), src=factor), Value(unblocked(weights.desc))
    )

    dst = norm.writes["dst"]
    fields = {"weights": weights.desc, "bias": bias.desc, "dst": unblocked(dst.desc, DType.F32)}
    reads = product.reads | {"weights": weights, "bias": bias}
    value = writer.add(resolve(product.op.model_copy(update=fields)), reads)["dst"]
    if norm.op.fuse_norm_add_relu:
        value = binary("add", value, given["src_1"])
    if norm.op.fuse_norm_relu or norm.op.fuse_norm_add_relu:
        value = writer.apply(Eltwise(algorithm="relu"), src=value)
    for relu in norm.op.post_ops:
        value = writer.apply(Eltwise(algorithm="relu", alpha=relu.alpha), src=value)
        value = binary("mul", value, writer.apply(Fill(value=relu.scale, dst=MemoryDesc([1] * len(dst.desc.dims)))))
    writer.copy(value, dst)
