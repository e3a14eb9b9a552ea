"""Results of a remote call through which PyTorch would have passed a gradient.

They do not require one, so `numpy()` and the like work. Their class marks them, and passes to what is computed from
them. Where a marked tensor joins an autograd graph, a backward pass through that point raises.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from tensorwire_engine.core.errors import Unimplemented

from ._deferred import settle
from ._watching import access

_DETACHES = {torch.Tensor.detach, torch.detach, torch.Tensor.data.__get__}  # type: ignore[attr-defined]
_DETACHES_IN_PLACE = {torch.Tensor.detach_, torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_TAKES_GRADIENT = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_TRANSPOSES = {getattr(torch.Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real")}
_READS_ONLY_FIRST = {"expand_as", "reshape_as", "to", "type_as", "view_as"}
_READS_NO_VALUES = ("new_", "empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like", "__get__")


class RemoteResult(torch.Tensor):
    """A tensor that should have had a gradient."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _TAKES_GRADIENT:
            _refuse()
        if func in _DETACHES_IN_PLACE or func == torch.Tensor.__repr__:
            return func(unmark(args[0]) if func in _DETACHES_IN_PLACE else _plain_view(args[0]), *args[1:], **kwargs)
        access(pytree.tree_leaves((args, kwargs)))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            is_view = name == "__get__" and func in _TRANSPOSES
            if func in _DETACHES or not torch.is_grad_enabled() or (name.startswith(_READS_NO_VALUES) and not is_view):
                return result
            if name in _READS_ONLY_FIRST and not isinstance(args[0], RemoteResult):
                return result
            for tensor in pytree.tree_leaves(args[0] if name == "__setitem__" else result):
                if isinstance(tensor, torch.Tensor) and tensor.grad_fn:
                    tensor.grad_fn.register_prehook(_refuse)
                else:
                    without_gradient(tensor)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_view(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _plain_view(self).clone()

    def __format__(self, spec: str) -> str:
        return format(_plain_view(self), spec)


def without_gradient(result: Any) -> Any:
    """Marks a floating tensor, in place, as one whose gradient is missing."""
    if type(result) is torch.Tensor and result.is_floating_point() and not result.requires_grad:
        result.__class__ = RemoteResult
    return result


def needs_gradient(value: object) -> bool:
    return isinstance(value, RemoteResult) or (isinstance(value, torch.Tensor) and value.requires_grad)


def unmark(value: Any) -> Any:
    """Makes a marked tensor or a deferred loss a plain tensor, in place."""
    if type(value) is RemoteResult:
        value.__class__ = torch.Tensor  # type: ignore[assignment]
    return settle(value)


def _plain_view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def _refuse(*_: object) -> NoReturn:
    raise Unimplemented(
        "this backward pass needs a gradient through a model that ran on a server, and such a call has none: train "
        "with twt.Trainer, or, if no gradient is wanted there, call it under torch.no_grad() or detach its result"
    )
