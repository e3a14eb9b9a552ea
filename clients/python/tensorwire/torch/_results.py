"""Results of a remote call through which PyTorch would have passed a gradient.

They do not require one, so `numpy()` and the like work. Their class marks them, and passes to what is computed from
them. Where a marked tensor joins an autograd graph, a backward pass through that point raises.

A mark is lost in code that skips `__torch_function__`, such as a custom `autograd.Function`. That would make the
gradient of a local tensor wrong only if an input of the call needs one. Such a call's results are also in the graph
from the start.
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
_EXPORTS = {torch.Tensor.__repr__, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__}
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
        operands = pytree.tree_leaves((args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            is_in_graph = any(isinstance(own, RemoteResult) and own.requires_grad for own in operands)
        if func in _TAKES_GRADIENT and not is_in_graph:
            _refuse()
        if func in _DETACHES_IN_PLACE or func in _EXPORTS:
            return func(unmark(args[0]) if func in _DETACHES_IN_PLACE else _plain_view(args[0]), *args[1:], **kwargs)
        access(operands)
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
                    if not is_in_graph:
                        continue
                if isinstance(tensor, torch.Tensor) and (tensor.grad_fn or not tensor.requires_grad):
                    _mark(tensor)
                    if args and tensor is args[0]:  # written in place, maybe through a view
                        _mark(tensor._base)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_view(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _plain_view(self).clone()

    def __format__(self, spec: str) -> str:
        return format(_plain_view(self), spec)


class _RemoteCall(torch.autograd.Function):
    """Connects a result to the call's inputs in the autograd graph."""

    @staticmethod
    def forward(context: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(result)  # so that it is returned as it is, and not as a view
        return result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        _refuse()


def refusing_gradients(results: list[Any], inputs: Sequence[Any], has_trainable_weights: bool) -> list[Any]:
    """Makes a backward pass raise if it needs a gradient through the call that gave these results."""
    if needing := [own for own in inputs if isinstance(own, torch.Tensor) and own.requires_grad]:
        return [_mark(_RemoteCall.apply(own, *needing)) if _is_markable(own) else own for own in results]
    if has_trainable_weights or RemoteResult in map(type, inputs):
        return list(map(_mark, results))
    return results


def _mark(result: Any) -> Any:
    """Marks a floating tensor, in place, as one whose gradient is missing."""
    if _is_markable(result):
        result.__class__ = RemoteResult
    return result


def _is_markable(value: Any) -> bool:
    return type(value) is torch.Tensor and (value.is_floating_point() or value.is_complex())


def unmark(value: Any) -> Any:
    """Makes a marked tensor or a deferred loss a plain tensor, in place."""
    if type(value) is RemoteResult:
        value.__class__ = torch.Tensor  # type: ignore[assignment]
    return settle(value)


def _plain_view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def _refuse(*_: object) -> NoReturn:
    raise Unimplemented(
        "this backward pass needs a gradient through a model that ran on a server, and such a call has none: train "
        "with twt.Trainer, or, if no gradient is wanted there, call it under torch.no_grad() or detach its result"
    )
