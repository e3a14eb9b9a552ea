"""Notices the next use of a local tensor's values.

A watched tensor keeps its identity, but its class is swapped for a subclass with `__torch_function__`. The first
operation that could read or write its values tells its observers, which give it its own class back.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

_OBSERVERS = "_tensorwire_observers"
_ATTRIBUTES = "shape dtype device layout ndim nbytes itemsize requires_grad grad grad_fn is_leaf is_cpu is_cuda is_meta"
_METHODS = "size dim numel nelement element_size stride is_contiguous is_floating_point is_complex __len__"
METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
    torch.empty_like,
    torch.zeros_like,
    torch.is_floating_point,
    torch.is_complex,
}
"""Operations that neither read nor write values."""
_SETS_REQUIRES_GRAD = {torch.Tensor.requires_grad.__set__, torch.Tensor.requires_grad_}  # type: ignore[attr-defined]


class Observer(Protocol):
    def on_access(self, tensors: Sequence[torch.Tensor]) -> None:
        """Called before an operation reads or writes `tensors`. Must end all watches of them."""

    def on_copy(self, target: torch.Tensor, copy: Callable[[], Any]) -> None:
        """Called in place of `target.copy_`, which needs none of the old values. Must call `copy`."""

    def on_requires_grad(self) -> None: ...


class Watched:
    """The base of the classes that watched tensors have."""

    __slots__ = ()
    _original: type[torch.Tensor]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._original(*args, **kwargs)  # for `type(weight)(values)`

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SETS_REQUIRES_GRAD:
            for observer in observers_of(args[0]):
                observer.on_requires_grad()
        elif func is torch.Tensor.copy_ and len(args) == 2 and observers_of(args[0]):
            access([args[1]])
            if observers := observers_of(args[0]):
                observers[0].on_copy(args[0], lambda: func(*args, **kwargs))
                return args[0]
            return func(*args, **kwargs)
        elif func not in METADATA and access(pytree.tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        access([self])
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        access([self])
        return self.__deepcopy__(memo)

    def detach(self: Any) -> Any:
        access([self])
        # `nn.Parameter(weight)` has taken this for a custom tensor type, whose `detach` must give the same type.
        is_wrapping = sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
        return torch.nn.Parameter(self, False) if is_wrapping and type(self) is torch.nn.Parameter else self.detach()


@cache
def _watched_class(original: type[torch.Tensor]) -> Any:
    members = {name: value for name, value in vars(Watched).items() if name != "__slots__"}
    return type(original)(original.__name__, (original, Watched), members | {"_original": original})  # type: ignore[misc]


def observers_of(value: object) -> Sequence[Any]:
    return vars(value).get(_OBSERVERS, ()) if isinstance(value, Watched) else ()


def watch(tensor: torch.Tensor, observer: Observer) -> None:
    """The tensor keeps its observers alive."""
    vars(tensor)[_OBSERVERS] = (*observers_of(tensor), observer)
    if not isinstance(tensor, Watched):
        tensor.__class__ = _watched_class(type(tensor))


def unwatch(tensor: Any, observer: Observer) -> None:
    if others := tuple(own for own in observers_of(tensor) if own is not observer):
        vars(tensor)[_OBSERVERS] = others
    elif isinstance(tensor, Watched):
        tensor.__class__ = tensor._original  # type: ignore[assignment]
        del vars(tensor)[_OBSERVERS]


def access(values: Iterable[Any]) -> bool:
    """Makes the watched tensors among `values` ordinary ones, and says whether there were any."""
    tensors = [value for value in values if isinstance(value, Watched)]
    if observers := next(filter(None, map(observers_of, tensors)), None):
        observers[0].on_access(tensors)
    return bool(tensors)


@contextmanager
def paused(tensors: Iterable[Any]) -> Iterator[None]:
    """Gives watched tensors their own class for a while, without telling their observers."""
    watched = {id(tensor): (tensor, observers_of(tensor)) for tensor in tensors}.values()
    try:
        for tensor, observers in watched:
            for observer in observers:
                unwatch(tensor, observer)
        yield
    finally:
        for tensor, observers in watched:
            for observer in observers:
                watch(tensor, observer)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Escapes the watches, and whatever modes were active in the code that used the tensor."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableFuncTorch():
        yield
