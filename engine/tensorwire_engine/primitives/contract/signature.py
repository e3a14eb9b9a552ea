"""What a contract declares: its tensors' memory descriptors, and the arguments of one prop."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from ...core.dtypes import FLOATS, DType, accumulator
from ...core.errors import CheckFailed, IndexOutOfRange, InvalidArguments, invalid
from ...core.layout import Dims
from ...core.memory import ANY, MemoryDesc, MemorySpec, complete, like
from .common_fields import CommonFields
from .fields import Memory

Role = Literal["input", "output", "inout"]
Bindings = Mapping[str, MemoryDesc | None]
"""For each argument that an op binds, the memory descriptor of its tensor; None where that does not exist yet."""


_row_major = lru_cache(1024)(MemoryDesc)


class Argument(NamedTuple):
    desc: MemoryDesc
    role: Role


class IndexRule(NamedTuple):
    """What a tensor of indices must hold. Only the device can tell whether it does."""

    argument: str
    rule: str

    def error(self) -> CheckFailed:
        detail = f"{self.argument}: {self.rule}" if self.argument else self.rule
        return IndexOutOfRange(detail, argument=self.argument or None)


class Assertion(IndexRule):
    """A rule that the client has worded, in a `check` op."""

    def error(self) -> CheckFailed:
        return CheckFailed(self.rule, argument=self.argument or None)


class Undescribed(InvalidArguments):
    """Neither the descriptor nor a bound tensor shows an input's dims."""


class Signature:
    def __init__(self, descriptor: CommonFields, bindings: Bindings, is_nested: bool = False) -> None:
        self._descriptor = descriptor
        self.bindings = bindings
        self.is_nested = is_nested
        """Whether the descriptor is that of an op of a program."""
        self.kind = descriptor.kind
        self.forward = descriptor.prop.startswith("forward")
        self.training = descriptor.prop == "forward_training"
        self.accumulates = any(post_op.kind == "sum" for post_op in descriptor.post_ops)
        self.real = DType.F32
        """The dtype of statistics, losses and the like: f64 once a source is."""
        self.tensors: dict[str, MemoryDesc] = {}
        self.allowed: dict[str, tuple[DType, ...]] = {}
        """The dtypes that each tensor may have. One that is not here is fixed: no field describes it."""
        self.arguments: dict[str, Argument] = {}
        self.fields: dict[str, object] = {}
        """Canonical spellings for fields other than tensors."""
        self.index_rule: IndexRule | None = None
        self.unchanged: tuple[str, ...] = ()
        """Inputs that backward must find as they were when forward wrote the workspace."""

    def has(self, name: str) -> bool:
        """Whether an optional tensor is there."""
        return self._field(name) is not None or name in self.bindings

    def dtypes(self, *forward_also: Iterable[DType]) -> tuple[DType, ...]:
        """The dtypes of every tensor, and those that only the forward props take."""
        return (*FLOATS, *(dtype for group in forward_also for dtype in group)) if self.forward else FLOATS

    def source(
        self, name: str, dtypes: Collection[DType] = FLOATS, *, ranks: range | None = None, spec: Memory = None
    ) -> MemoryDesc:
        """A tensor that the descriptor, or else the tensor bound to it, must describe."""
        spec, bound = spec or self._field(name), self.bindings.get(name)
        if isinstance(spec, MemorySpec) and spec.dims is not None and spec.format != ANY:
            bound = None
        if bound is None and getattr(spec, "dims", None) is None:
            rule = f"{self.kind} needs its dims: the descriptor has none, and no bound tensor shows them"
            raise Undescribed(f"{name}: {rule}", argument=name)
        desc = self._settle(name, spec, bound, dtypes)
        self.real = accumulator(self.real, desc.dtype)
        if ranks is not None and len(desc.dims) not in ranks:
            allowed = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise invalid(name, f"{self.kind} needs rank {allowed}, got dims {list(desc.dims)}")
        return desc

    def result(self, name: str, default: MemoryDesc, dtypes: Collection[DType] = FLOATS) -> MemoryDesc:
        """An output of the forward props. What the descriptor leaves out comes from `default`."""
        is_read = not self.forward or (name == "dst" and self.accumulates)
        return self._derive(name, default, dtypes, is_read)

    def companion(self, name: str, default: MemoryDesc, dtypes: Collection[DType] = FLOATS) -> MemoryDesc:
        """An input that has the dims of `default`, and the rest of it unless given."""
        spec, bound = self._field(name), self.bindings.get(name)
        if isinstance(spec, MemorySpec) and spec.dims is None and bound and bound.dims == default.dims:
            default = bound  # as for a source, a field without dims only amends what the tensor shows
        return self._derive(name, default, dtypes, is_read=True)

    def requested_dims(self, name: str) -> Dims:
        """The dims of an output that no rule settles."""
        if (dims := self.given_dims(name)) is None:
            raise invalid(name, f"{self.kind} needs {name}.dims")
        return dims

    def given_dims(self, name: str) -> Dims | None:
        """Those that the descriptor, or else a tensor that is read, shows for an output of the forward props."""
        is_read = not self.forward or self.accumulates
        bound = (self.bindings.get(name) or self.bindings.get(f"diff_{name}")) if is_read else None
        dims: Dims | None = getattr(self._field(name), "dims", None)
        return bound.dims if dims is None and bound else dims

    def fixed(self, name: str, dims: Iterable[int], dtype: DType | None = None) -> None:
        """A row-major tensor that has no field. It is `real` unless a dtype is given."""
        self.tensors[name] = _row_major(tuple(dims), dtype or self.real)

    def axis(self, axis: int, of: MemoryDesc) -> int:
        """The field `axis`, counted from the front."""
        rank = len(of.dims)
        if not -rank <= axis < rank:
            raise InvalidArguments(f"axis {axis} is outside dims {list(of.dims)}")
        axis %= rank
        default = type(self._descriptor).model_fields["axis"].default
        self.fields["axis"] = default if default in (axis, axis - rank) else axis
        return axis

    def reads(self, *names: str) -> None:
        self._add(names, "input")

    def writes(self, *names: str) -> None:
        self._add(names, "output")

    def updates(self, *names: str) -> None:
        self._add(names, "inout")

    def require_broadcast(self, name: str, dims: Dims) -> None:
        own = self.tensors[name].dims
        if len(own) != len(dims) or any(size not in (1, dim) for size, dim in zip(own, dims, strict=True)):
            raise invalid(name, f"{self.kind} needs dims that broadcast to {list(dims)}, got {list(own)}")

    def broadcast(self, dims: Mapping[str, Dims], what: str = "dims") -> Dims:
        """The dims to which all of these broadcast."""
        (first, result), *others = dims.items()
        for name, own in others:
            if len(own) != len(result) or any(1 not in pair and pair[0] != pair[1] for pair in zip(own, result)):  # noqa: B905
                rule = f"needs {what} of equal rank that broadcast with those of {first}, {list(result)}"
                raise invalid(name, f"{self.kind} {rule}; got {list(own)}")
            result = tuple(size if dim == 1 else dim for size, dim in zip(own, result, strict=True))
        return result

    def _add(self, names: Iterable[str], role: Role) -> None:
        for name in names:
            if name not in self.tensors:
                primal = name.removeprefix("diff_")
                if primal in self.allowed or hasattr(self._descriptor, name):
                    self._derive(name, self.tensors[primal], FLOATS, is_read=role != "output")
                else:  # the gradient of a fixed tensor is fixed too
                    self.tensors[name] = self.tensors[primal]
            self.arguments[name] = Argument(self.tensors[name], role)

    def _field(self, name: str) -> Memory:
        return getattr(self._descriptor, name, None)

    def _derive(self, name: str, default: MemoryDesc, dtypes: Collection[DType], is_read: bool) -> MemoryDesc:
        spec, bound = self._field(name), self.bindings.get(name) if is_read else None
        follows_binding = spec is None or getattr(spec, "format", None) == ANY
        desc = self._settle(name, spec, bound if bound and follows_binding else default, dtypes)
        if desc.dims != default.dims:
            raise invalid(name, f"{self.kind} needs dims {list(default.dims)}, got {list(desc.dims)}")
        return desc

    def _settle(self, name: str, spec: Memory, default: MemoryDesc | None, dtypes: Collection[DType]) -> MemoryDesc:
        if isinstance(spec, MemorySpec):
            if spec.format == ANY and spec.strides is None:
                default = default or self._chosen_layout(spec)
                spec = spec.model_copy(update={"format": None})
            try:
                spec = complete(spec, default)
            except InvalidArguments as error:
                raise invalid(name, error.detail) from None
        desc = spec or default
        assert isinstance(desc, MemoryDesc)
        if desc.dtype not in dtypes:
            raise invalid(name, f"{self.kind} {self._descriptor.prop} takes {', '.join(dtypes)}, got {desc.dtype}")
        self.tensors[name], self.allowed[name] = desc, tuple(dtypes)
        return desc

    def _chosen_layout(self, spec: MemorySpec) -> MemoryDesc | None:
        """What `any` means for an input: the layout of `src` if it has those dims, else row-major."""
        src = self.tensors.get("src")
        return like(src, dtype=DType.F32) if src and src.dims == spec.dims else None
