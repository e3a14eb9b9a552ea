"""The contracts of gather, scatter and embedding: the kinds that take tensors of indices."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import ALL_DTYPES, FLOAT8S, FLOATS, INTEGERS, WHOLE_NUMBERS, DType
from ...core.errors import InvalidArguments, invalid
from ...core.layout import MAX_RANK, Dims
from ...core.memory import MemoryDesc, like
from ..contract.common_fields import Prop
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Whole
from ..contract.signature import IndexRule, Signature

INDICES = ("indices", "indices_1", "indices_2", "indices_3")
INDEX_DTYPES = (*INTEGERS, DType.S64)


def movable_to(desc: MemoryDesc) -> tuple[DType, ...]:
    """The dtypes that a tensor's elements may be moved into: any float for a float, and otherwise only its own."""
    return FLOATS if desc.dtype in FLOATS else (desc.dtype,)


def _checked_rank(kind: str, dims: Dims) -> Dims:
    if len(dims) > MAX_RANK:
        raise invalid("indices", f"{kind} may pick a tensor of rank {MAX_RANK} at most, got dims {list(dims)}")
    return dims


class _Indexed(Descriptor):
    algorithm: Literal["slices", "elements"] = "slices"
    """Whether an index names a whole slice of `src`, or one element."""
    axis: Whole = 0
    """The axis of `src` that `indices` index."""
    wrap_negative: bool = True
    """Whether an index from −size to −1 counts from the end, as in ONNX and in `x[i]`. If not it is out of range, as
    in PyTorch's `gather`, `scatter` and `index_select`."""
    src: Memory = None
    indices: Memory = None
    """s64, s32, s8 or u8."""
    indices_1: Memory = None
    """For `slices`: a second tensor of indices, for the axis `axis` + 1."""
    indices_2: Memory = None
    """For `slices`: indices for the axis `axis` + 2."""
    indices_3: Memory = None
    """For `slices`: indices for the axis `axis` + 3."""
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD

    def _declare_indices(self, signature: Signature, src: MemoryDesc) -> Dims:
        """Declares the tensors of indices, and returns the dims of the tensor that they select."""
        axis = signature.axis(self.axis, src)
        names = INDICES[: 1 + max(place for place, name in enumerate(INDICES) if not place or signature.has(name))]
        if len(names) > 1 and self.algorithm == "elements":
            raise invalid(names[-1], f"{self.kind} takes one tensor of indices for elements, got {len(names)}")
        sizes = src.dims[axis : axis + len(names)]
        if len(sizes) < len(names):
            rule = f"needs an axis for each of {len(names)} tensors of indices, from axis {axis}"
            raise invalid("src", f"{self.kind} {rule}; got dims {list(src.dims)}")
        given = {name: signature.source(name, INDEX_DTYPES).dims for name in names}
        rank = max(map(len, given.values()))
        dims = signature.broadcast({name: (1,) * (rank - len(own)) + own for name, own in given.items()})
        ranges = (f"{name} from {-size * self.wrap_negative} to {size - 1}" for name, size in zip(names, sizes))  # noqa: B905
        signature.index_rule = IndexRule("indices", f"{self.kind} needs {', and '.join(ranges)}")
        signature.reads(*names)

        if self.algorithm == "slices":
            return _checked_rank(self.kind, src.dims[:axis] + dims + src.dims[axis + len(names) :])
        if rank != len(src.dims) or any(dims[other] > src.dims[other] for other in range(rank) if other != axis):
            rule = f"needs the rank of src, and but for axis {axis} no larger dims than its {list(src.dims)}"
            raise invalid("indices", f"{self.kind} {rule}; got {list(dims)}")
        return dims


class Gather(_Indexed):
    """Picks slices or elements of `src` by their indices along `axis`. With `axis` 1:

        slices:    dst[a, n..., b] = src[a, indices[n...], b]
        elements:  dst[a, n, b]    = src[a, indices[a, n, b], b]

    `slices` is ONNX's `Gather` and PyTorch's `index_select`: the dims of `indices`, of any rank, take the place of the
    axis. With `indices_1` and so on it is `x[:, i, j]`: up to four tensors index neighbouring axes, and broadcast
    together as in NumPy, their last axes aligned.

    `elements` is `torch.gather` and ONNX's `GatherElements`: `dst` has the dims of `indices`, which has the rank of
    `src` and is no larger on any other axis.

    Elements of any dtype are copied exactly. `dst` is row-major and has the dtype of `src`; f32, bf16 and f16 may
    convert to each other. An index out of range fails the request with `index_out_of_range`. `backward` sums the
    gradients of repeated indices as `scatter` does, so it is deterministic.
    """

    kind: Literal["gather"] = "gather"

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"axis": 1},
        "inputs": {"src": {"data": [[1, 2, 3], [4, 5, 6]]}, "indices": {"dtype": "s64", "data": [-1, 0]}},
        "outputs": {"dst": [[3, 1], [6, 4]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        {"kind": "gather", "src": {"dims": [2, 3, 4, 5]}, **{name: {"dims": [6], "dtype": "s64"} for name in INDICES}}
    ]

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", ALL_DTYPES if signature.forward else FLOATS)
        signature.reads(*["src"] * signature.forward)
        signature.result("dst", MemoryDesc(self._declare_indices(signature, src), src.dtype), movable_to(src))
        if signature.forward:
            signature.writes("dst")
        else:
            signature.reads("diff_dst")
            signature.writes("diff_src")


class Scatter(_Indexed):
    """Copies `src`, and writes `updates` at the positions that the same `gather` would read. With `axis` 1:

        slices:    dst[a, indices[n...], b]    ← updates[a, n..., b]
        elements:  dst[a, indices[a, n, b], b] ← updates[a, n, b]

    `slices` is PyTorch's `index_copy`, `index_add` and `index_put`; `elements` is its `scatter` and `scatter_add`, and
    ONNX's `ScatterElements`. `updates` has exactly the dims that `gather` would give, and `dst` is like `src`.

    `overwrite` copies any dtype exactly. If several updates have the same position, the last in row-major order wins,
    and only it gets a gradient. PyTorch leaves the winner undefined and gives the gradient to all of them, as
    `gradient_to_all` does.

    `add` sums floats in f32, in a tree whose shape depends only on the indices. The result is therefore deterministic,
    and stays accurate for millions of updates to one position. It sums integers in s64, and saturates where `dst` is
    narrower.

    `mul`, `max` and `min` are PyTorch's `scatter_reduce` and `index_reduce`, with its gradients. In `max` and `min` NaN
    wins, and equal values share the gradient. An element of `src` counts among them even without `include_src`, though
    it then gets no gradient itself.

    The indices are sorted, so the cost is about n log n for n of them, plus the sizes of `updates` and `dst`. An index
    out of range fails the request with `index_out_of_range`.
    """

    kind: Literal["scatter"] = "scatter"
    combine: Literal["overwrite", "add", "mul", "max", "min"] = "overwrite"
    """Whether an update replaces the element of `src`, or how it is combined with it."""
    include_src: bool = True
    """If false, an element of `src` that gets any update is left out, and only its updates are combined."""
    gradient_to_all: bool = False
    """With `overwrite`, an update that a later one replaces still gets the gradient, as in PyTorch."""
    updates: Memory = None
    """In the dtype of `src`; f64, f32, bf16 and f16 may be mixed."""
    diff_updates: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"combine": "add"},
        "inputs": {
            "src": {"data": [1, 2, 3]},
            "indices": {"dtype": "s64", "data": [2, 0, 2]},
            "updates": {"data": [10, 20, 30]},
        },
        "outputs": {"dst": [21, 2, 43]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [Gather._widest[0] | {"kind": "scatter"}]

    def _declare(self, signature: Signature) -> None:
        dtypes = signature.dtypes(WHOLE_NUMBERS, FLOAT8S if self.combine == "overwrite" else ())
        src = signature.source("src", dtypes)
        reads_values = signature.forward or self.combine in ("mul", "max", "min")
        signature.reads(*["src"] * reads_values)
        signature.companion("updates", MemoryDesc(self._declare_indices(signature, src), src.dtype), movable_to(src))
        signature.result("dst", like(src), movable_to(src))
        signature.reads(*["updates"] * reads_values)
        if signature.forward:
            signature.writes("dst")
        else:
            signature.reads("diff_dst")
            signature.writes("diff_src", "diff_updates")


class Embedding(Descriptor):
    """Looks up rows of a table: `weights` is `[rows, width]`, and `dst` has the dims of `indices`, then `width`.

        dst[n..., c] = weights[indices[n...], c]

    Elements of any dtype are copied exactly. `dst` is row-major and has the dtype of `weights`; f32, bf16 and f16 may
    convert to each other. An index that is negative or too large fails the request with `index_out_of_range`.

    `backward_weights` gives a dense `diff_weights`. It sums as `scatter` does, so it is deterministic.
    """

    kind: Literal["embedding"] = "embedding"
    padding_index: Whole | None = None
    """A row that is looked up like any other, but whose gradient is zero. A negative one counts from the end."""
    weights: Memory = None
    indices: Memory = None
    """s64, s32, s8 or u8."""
    dst: Memory = None
    diff_weights: Memory = None
    diff_dst: Memory = None

    _backward_props: ClassVar[dict[Prop, Prop]] = {"backward_weights": "backward_weights"}
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"weights": {"data": [[1, 2], [3, 4], [5, 6]]}, "indices": {"dtype": "s64", "data": [2, 0, 2]}},
        "outputs": {"dst": [[5, 6], [1, 2], [5, 6]]},
    }

    def _declare(self, signature: Signature) -> None:
        weights = signature.source("weights", ALL_DTYPES if signature.forward else FLOATS, ranks=range(2, 3))
        rows, width = weights.dims
        if self.padding_index is not None:
            if not -rows <= self.padding_index < rows:
                raise InvalidArguments(f"padding_index {self.padding_index} is outside the {rows} rows of weights")
            signature.fields["padding_index"] = self.padding_index % rows
        dims = _checked_rank(self.kind, (*signature.source("indices", INDEX_DTYPES).dims, width))
        signature.result("dst", MemoryDesc(dims, weights.dtype), movable_to(weights))
        signature.index_rule = IndexRule("indices", f"embedding needs indices from 0 to {rows - 1}")
        if signature.forward:
            signature.reads("weights", "indices")
            signature.writes("dst")
        else:
            signature.reads("indices", "diff_dst")
            signature.writes("diff_weights")
