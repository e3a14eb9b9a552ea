"""Formulas over one element. A primitive's mathematics is written in these once, and every engine evaluates them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from ..core.dtypes import DType
from ..core.layout import Digit, Dims
from ..core.memory import MemoryDesc
from .view import View


class Type(Enum):
    REAL = "real"
    """f32, or f64 in a sweep whose `real` is."""
    WHOLE = "whole"
    TRUTH = "truth"
    BITS = "bits"
    """The raw bits of an element, copied unchanged to a tensor of the same dtype."""
    MOMENTS = "moments"
    """A count, a mean, and the sum of squared distances from that mean."""

    def dtype(self, real: DType) -> DType:
        """The dtype that holds a real, a whole number or a truth without loss."""
        return {Type.REAL: real, Type.WHOLE: DType.S64, Type.TRUTH: DType.BOOL}[self]


REDUCTIONS = frozenset({"sum", "product", "largest", "smallest", "moments", "merged_moments"})
DOT = "dot"
"""Marks a sum of products that is a matrix product."""
_WINDOWED = "windowed"
APPROXIMATE = "approximate"
"""Marks a division or a square root that need not be correctly rounded."""
FUSED = "fused"
"""Marks the addition of a product, which need not be rounded first."""
SMALL = "small"
"""Marks a floor whose operand is from 0 to 2^22."""


class Expr:
    """A node of a formula. Nodes compare by identity: one that is used twice is computed once."""

    __slots__ = ("args", "data", "op", "type")

    def __init__(self, op: str, type: Type, args: tuple[Expr, ...] = (), data: Any = None) -> None:
        self.op = op
        self.type = type
        self.args = args
        self.data = data

    @property
    def view(self) -> View | None:
        return self.data if isinstance(self.data, View) else None

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        """Of whole numbers: neither is negative, and the divisor is not 0."""
        return apply("quotient", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return _compare("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return _compare("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _compare("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _compare("le", other, self)

    def equals(self, other: Operand) -> Expr:
        return _compare("eq", self, other)

    def __and__(self, other: Expr) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def to(self, type: Type) -> Expr:
        """A real becomes a whole number by truncation, and must be in range."""
        if type is Type.TRUTH and self.type is not type:
            return ~self.equals(0)
        return self if self.type is type else Expr("cast", type, (self,))


Operand = Expr | float


def load(view: View, type: Type = Type.REAL) -> Expr:
    return Expr("load", type, data=view)


def position(dims: Dims) -> Expr:
    """The element's row-major index in a tensor of these dims."""
    return Expr("position", Type.WHOLE, data=View.of(MemoryDesc(dims, DType.S64), ""))


def coordinate(steps: Mapping[int, tuple[int, int]], start: int = 0) -> Expr:
    """`start` + Σ index · step. `steps` gives the (size, step) of each axis of the sweep that takes part."""
    own = [steps.get(axis, (1, 0)) for axis in range(max(steps) + 1)]
    axes = tuple((Digit(size, step),) if size > 1 else () for size, step in own)
    return Expr("position", Type.WHOLE, data=View("", DType.S64, tuple(size for size, _ in own), axes, start))


def gather(view: View, places: Sequence[int | Expr], type: Type = Type.REAL, outside: float = 0) -> Expr:
    """Loads from a view without blocks. Its axis i follows the sweep's axis `places[i]`, or is indexed by that formula.

    An index outside its axis reads no memory, and gives `outside`. A gather whose indices are all coordinates is a
    window, and costs about as much as a load.
    """
    assert not view.is_blocked
    if not view.elements:
        return constant(outside, type)
    indices = {axis: place for axis, place in enumerate(places) if isinstance(place, Expr)}
    base = view.placed([None if isinstance(place, Expr) else place for place in places])
    base = base._replace(indexed=tuple(Digit(view.dims[axis], view.strides[axis]) for axis in indices))
    return Expr("gather", type, (constant(outside, type), *indices.values()), base) if indices else load(base, type)


def memory_strides(node: Expr) -> Dims:
    """The strides of a load or a gather along the sweep's axes. Indices that are not coordinates are ignored."""
    strides = node.data.strides
    for index, (_, stride) in zip(node.args[1:], node.data.indexed, strict=True):
        if index.op == "position":
            strides = tuple(own + step * stride for own, step in zip(strides, index.data.strides, strict=True))
    return tuple(map(abs, strides))


def constant(value: float, type: Type = Type.REAL) -> Expr:
    """A number that is compiled into the kernel."""
    return Expr("constant", type, data=value)


def parameter(value: float, type: Type = Type.REAL) -> Expr:
    """A number from a descriptor. It is passed to the kernel as data, so another value needs no new kernel."""
    return Expr("parameter", type, data=value)


def apply(op: str, *operands: Operand) -> Expr:
    args = _alike(operands)
    return Expr(op, args[0].type, args)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    args = _alike((chosen, otherwise))
    return Expr("select", args[0].type, (condition, *args))


def _function(op: str) -> Callable[..., Expr]:
    return lambda *operands: apply(op, *operands)


sin, cos, erf = map(_function, ("sin", "cos", "erf"))
exp, expm1, log, log1p, tanh, erfc = map(_function, ("exp", "expm1", "log", "log1p", "tanh", "erfc"))
sqrt, power, rint, floor = map(_function, ("sqrt", "pow", "rint", "floor"))
maximum, minimum = map(_function, ("max", "min"))  # NaN wins
philox = _function("philox")  # (index, seed, offset) to the 32 bits that dropout draws

# These run along the reduced axes of a sweep.
total, product, largest, smallest = map(_function, ("sum", "product", "largest", "smallest"))


def ratio(dividend: Operand, divisor: Expr) -> Expr:
    """The quotient within two ulps, if 1 / divisor is no subnormal. A GPU's exact division is slow, and branches."""
    return Expr("div", Type.REAL, _alike((dividend, divisor)), APPROXIMATE)


def multiply_add(left: Operand, right: Expr, addend: Expr) -> Expr:
    """With one rounding or two."""
    return Expr("add", Type.REAL, (left * right, addend), FUSED)


def small_floor(value: Expr) -> Expr:
    """Of a value from 0 to 2^22. A GPU's own floor takes as long as eight additions."""
    return Expr("floor", Type.REAL, (value,), SMALL)


def inverse_root(value: Expr) -> Expr:
    """1 / sqrt(value) within three ulps, and likewise without a branch."""
    return ratio(1, Expr("sqrt", Type.REAL, (value,), APPROXIMATE))


def rounded(value: Expr, dtype: DType) -> Expr:
    """The nearest bf16 or f16: what a store and a load would make of the value."""
    is_exact = value.op == f"round_{dtype}" or (value.op == "load" and value.data.dtype is dtype)
    return value if is_exact else apply(f"round_{dtype}", value)


def dot(left: Expr, right: Expr) -> Expr:
    return Expr("sum", left.type, (term(left, right),), DOT)


def term(left: Expr, right: Expr) -> Expr:
    """A product in a sum. Where a window times a tensor meets the padding it is 0, even if the tensor is ∞ or NaN."""
    is_windowed = left.type is Type.REAL and {left.op, right.op} == {"gather", "load"}
    return Expr("mul", left.type, _alike((left, right)), _WINDOWED if is_windowed else None)


def is_product(reduction: Expr) -> bool:
    """Whether it is the sum of a matrix product or of a convolution, whose kernels fetch the factors themselves."""
    return reduction.data is DOT or reduction.args[0].data is _WINDOWED


class WindowedTerm(NamedTuple):
    """A `mul` that is 0 wherever its `window` is outside its tensor."""

    window: Expr
    other: Expr

    @classmethod
    def of(cls, node: Expr) -> WindowedTerm | None:
        if node.data is not _WINDOWED:
            return None
        return cls(*sorted(node.args, key=lambda factor: factor.op != "gather"))


def moments(value: Expr) -> tuple[Expr, Expr]:
    """The mean, and the sum of squared distances from it, in one pass."""
    _, mean, spread = moment_fields(Expr("moments", Type.MOMENTS, (value,)))
    return mean, spread


def moment_fields(node: Expr) -> list[Expr]:
    return [Expr("field", Type.REAL, (node,), index) for index in range(3)]


def nodes(roots: Iterable[Expr], known: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node beneath `roots`, each after its arguments, without looking inside the `known` ones."""
    order: dict[Expr, None] = {}
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in order:
                if node.args and not (known and known(node)):
                    path.append(node)
                    pending.append(iter(node.args))
                    break
                order[node] = None
        else:
            pending.pop()
            if path:
                order[path.pop()] = None
    return list(order)


def rewrite(roots: list[Expr], replacement: Callable[[Expr], Expr | None], views: Mapping[View, View]) -> list[Expr]:
    """Copies the formulas, replacing each node for which `replacement` returns one, and each view in `views`."""
    new: dict[Expr, Expr] = {}
    for node in nodes(roots):
        args, data = tuple(map(new.__getitem__, node.args)), node.data
        if type(data) is View:
            data = views.get(data, data)
        is_same = args == node.args and data is node.data
        new[node] = replacement(node) or (node if is_same else Expr(node.op, node.type, args, data))
    return [new[root] for root in roots]


def _compare(op: str, left: Operand, right: Operand) -> Expr:
    return Expr(op, Type.TRUTH, _alike((left, right)))


def _alike(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    types = {operand.type for operand in operands if isinstance(operand, Expr)} or {Type.REAL}
    (type,) = types  # mixed types need an explicit `to`
    return tuple(operand if isinstance(operand, Expr) else constant(operand, type) for operand in operands)
