"""A step's loss, as a tensor that waits for the server only when its value is needed."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from .._requests.batch import Batch
from ._watching import METADATA

_SERIALS = itertools.count()
_SWAPPING = threading.Lock()


class _Recipe(NamedTuple):
    compute: Callable[..., torch.Tensor]
    operands: Sequence[Value]
    batch: Batch | None
    """The batch whose answer `compute` waits for, if any."""


class Value:
    """A number that is known, that a batch will bring, or that follows from other values. It never changes."""

    __slots__ = ("_serial", "_state")

    def __init__(self, state: Any) -> None:
        self._state = state
        self._serial = next(_SERIALS)

    @classmethod
    def arriving(cls, batch: Batch, read: Callable[[], torch.Tensor]) -> Value:
        """`read` waits for the batch, and raises if it has failed."""
        return cls(_Recipe(read, (), batch))

    def get(self) -> Any:
        self.advance(wait=True)
        return self._state

    def advance(self, *, wait: bool = False) -> None:
        """Computes what can be computed, so that a running total does not hold on to every step."""
        for value, (compute, operands, batch) in self._unknown():
            states = [operand._state for operand in operands]
            recipes = [state for state in states if isinstance(state, _Recipe)]
            if failed := [recipe for recipe in recipes if recipe.batch and recipe.batch.failure]:
                value._state = failed[0]  # which raises that failure when it is read
            elif wait or not (recipes or (batch and (batch.failure or not batch.is_done))):
                value._state = compute(*states)

    def _unknown(self) -> list[tuple[Value, _Recipe]]:
        """The values that this one needs and that are not known, each after its operands."""
        found, due = {}, [self]
        while due:
            value = due.pop()
            if isinstance(recipe := value._state, _Recipe) and value._serial not in found:
                found[value._serial] = value, recipe
                due += recipe.operands
        return [found[serial] for serial in sorted(found)]


def _arithmetic(name: str, function: Callable[[Any, Any], Any], form: str = "") -> Callable[[Any, Any], Any]:
    """A binary operator that does not wait. `form` is "r" for the reflected one, and "i" for the one in place."""

    def method(self: DeferredLoss, other: Any) -> Any:
        if (operand := _as_value(other, self._dtype)) is None:
            return getattr(settle(self), f"__{form}{name}__")(other)
        value = Value(_Recipe(function, (operand, self._value) if form == "r" else (self._value, operand), None))
        value.advance()
        if form != "i":
            return DeferredLoss(value, self._dtype)
        self._value = value
        return self

    return method


class DeferredLoss(torch.Tensor):
    """A tensor of rank 0 on the CPU. Any use that needs its value waits, and may make it a plain tensor, in place.

    `detach` and arithmetic with numbers and other losses do not wait, so a loop can keep a running total.
    """

    _value: Value
    _dtype: torch.dtype

    def __new__(cls, value: Value, dtype: torch.dtype) -> DeferredLoss:
        loss = torch.Tensor._make_wrapper_subclass(cls, (), dtype=dtype, device=torch.device("cpu"))
        loss._value, loss._dtype = value, dtype
        return loss

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        losses = [own for own in pytree.tree_leaves((args, kwargs)) if isinstance(own, DeferredLoss)]
        if losses and func not in METADATA:
            for loss in losses:
                settle(loss)
            return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Serves the few callers that skip `__torch_function__`, such as `torch.tensor(loss)`."""
        args, kwargs = pytree.tree_map_only(DeferredLoss, _plain_copy, (args, kwargs))
        return func(*args, **kwargs or {})

    def detach(self) -> torch.Tensor:
        return self

    def item(self) -> float:
        return float(self._value.get())

    __float__ = item

    def __format__(self, spec: str) -> str:
        return format(self._value.get(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._value.get())

    __add__, __radd__, __iadd__ = (_arithmetic("add", operator.add, form) for form in ("", "r", "i"))
    __sub__, __rsub__, __isub__ = (_arithmetic("sub", operator.sub, form) for form in ("", "r", "i"))
    __mul__, __rmul__, __imul__ = (_arithmetic("mul", operator.mul, form) for form in ("", "r", "i"))
    __truediv__, __rtruediv__, __itruediv__ = (
        _arithmetic("truediv", operator.truediv, form) for form in ("", "r", "i")
    )


def settle(tensor: Any) -> Any:
    """Waits for a deferred loss, and makes that object a plain tensor. Anything else is returned as it is."""
    if type(tensor) is DeferredLoss:
        plain = _plain_copy(tensor)
        with _SWAPPING:
            if type(tensor) is DeferredLoss:
                torch._C._swap_tensor_impl(tensor, plain)
                tensor.__class__, plain.__class__ = torch.Tensor, DeferredLoss  # type: ignore[assignment]
                del tensor._value, tensor._dtype
    return tensor


def _plain_copy(loss: DeferredLoss) -> torch.Tensor:
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode(False):
        copy: torch.Tensor = loss._value.get().clone()
    return copy


def _as_value(other: Any, dtype: torch.dtype) -> Value | None:
    """None unless arithmetic with a loss of this dtype gives a tensor like that loss."""
    if type(other) is DeferredLoss:
        return other._value if other._dtype is dtype else None
    if type(other) is torch.Tensor:
        is_alike = other.dtype is dtype and other.is_cpu and not (other.ndim or other.requires_grad)
        return Value(other.clone()) if is_alike else None
    return Value(other) if type(other) in (int, float) else None
