"""Hooks into the model's Python during an export, for the effects that the exported graph would not show."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from ._sizes import are_equal

_NLL_LOSS = torch.ops.aten.nll_loss.default
_CELLS = {getattr(torch, cell): cell for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


@torch.library.custom_op("tensorwire::recurrent", mutates_args=())
def recurrent(
    cell: str, steps: torch.Tensor, states: list[torch.Tensor], weights: list[torch.Tensor], allows_tf32: bool
) -> list[torch.Tensor]:
    """One recurrent layer over `[T, N, C]`. PyTorch's own operators unroll T when traced, which would fix its size."""
    raise NotImplementedError("this operator is only ever traced")


@recurrent.register_fake
def _(cell: str, steps: torch.Tensor, states: list[torch.Tensor], *_: object) -> list[torch.Tensor]:
    directions, batch, width = states[0].shape
    return [steps.new_empty(steps.shape[0], batch, directions * width), *map(torch.empty_like, states)]


def recurrent_layers(
    cell: str,
    steps: torch.Tensor,
    first: torch.Tensor | Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    states = [state.chunk(layers) for state in ([first] if isinstance(first, torch.Tensor) else first)]
    steps, each, last = steps.transpose(0, 1) if batch_first else steps, len(weights) // layers, []
    allows_tf32 = torch.is_autocast_enabled(steps.device.type)  # under autocast, cuDNN multiplies in 16 bits
    for layer in range(layers):
        steps = torch.dropout(steps, dropout, training) if layer else steps
        own = list(weights[layer * each : (layer + 1) * each])
        steps, *reached = recurrent(cell, steps, [state[layer] for state in states], own, allows_tf32)
        last.append(reached)
    return steps.transpose(0, 1) if batch_first else steps, *(torch.cat(state) for state in zip(*last, strict=True))


class ExportMode(TorchFunctionMode):
    """Keeps recurrent layers as single ops, and refuses what an export would get wrong.

    It also turns `no_grad` into `detach`, which survives the graph's decomposition.
    """

    def __init__(self, differentiates: bool, fakes: Mapping[int, torch.Tensor]) -> None:
        """`fakes` maps the id of each real parameter and buffer to the fake tensor that is traced for it."""
        self._differentiates, self._fakes = differentiates, fakes
        self._aliases = WeakTensorKeyDictionary()
        """Detached tensors that share their memory with a tensor that requires a gradient."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if any(id(leaf) in self._fakes for leaf in pytree.tree_leaves((args, kwargs))):
            # A real parameter that a list or a closure holds would be frozen into the graph as a constant.
            args, kwargs = pytree.tree_map(lambda leaf: self._fakes.get(id(leaf), leaf), (args, dict(kwargs)))
        if func == torch.Tensor.data.__get__ or name == "detach":  # type: ignore[attr-defined]
            return self._detached(args[0]) if args[0].requires_grad else args[0].detach()
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Unimplemented("the model assigns to a tensor's .data, which an export does not see: use copy_")
        if func in (torch.autograd.grad, torch.Tensor.backward):
            raise Unimplemented("the model takes a gradient itself, which an export does not see")
        if self._differentiates and name != "__get__":
            if not torch.is_grad_enabled():
                args, kwargs = pytree.tree_map_only(torch.Tensor, self._detached, (args, kwargs))
            changes = name == "__setitem__" or kwargs.get("inplace") or (name.endswith("_") and name[-2:] != "__")
            cuts = name == "register_hook" or (name == "detach_" and args[0].requires_grad)
            if cuts or (changes and self._is_alias(args[0])):
                raise Unimplemented(f"the model calls {name} on a tensor that has a gradient, out of autograd's sight")
        if name in ("mul_", "multiply_", "__imul__") and len(args) == 2 and isinstance(args[1], torch.Tensor | float):
            _check_product(*args)
        if name == "fill_diagonal_" and len(args) == args[0].ndim == 2 and not kwargs:  # PyTorch's uses as_strided
            args[0].diagonal().fill_(args[1])
            return args[0]
        if func in _CELLS and not isinstance(args[3], Sequence):  # else the input is a packed sequence
            return recurrent_layers(_CELLS[func], *args)
        return func(*args, **kwargs)

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            tensor = tensor.detach()
            self._aliases[tensor] = None
        return tensor

    def _is_alias(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and (tensor if tensor._base is None else tensor._base) in self._aliases


def _check_product(target: torch.Tensor, factor: torch.Tensor | float) -> None:
    """Eager PyTorch refuses `integers *= 0.5`, but its export would truncate the product."""
    if not torch.can_cast(dtype := torch.result_type(target, factor), target.dtype):
        raise InvalidArguments(f"the model multiplies a tensor of {target.dtype} in place, but the product is {dtype}")


class Reassignments:
    """Finds assignments such as `self.state = ...`, which an export ignores except on the root module's buffers."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._before = [
            (f"{path}.{name}", holder, name, tensor)
            for path, module in root.named_modules()
            for holder in (module._buffers, module._parameters, vars(module))
            for name, tensor in holder.items()
            if isinstance(tensor, torch.Tensor)
        ]
        self._buffers = {id(module._buffers) for module in root.modules()}

    def to_updates(self, results: list[torch.Tensor]) -> list[str]:
        """Turns each reassignment into a copy into the old buffer, after cloning `results`. Returns the names that it
        cannot.
        """
        updates, lost = [], []
        for path, holder, name, old in self._before:
            if (new := holder.get(name)) is old:
                continue
            fits = isinstance(new, torch.Tensor) and _holds(old.dtype, new.dtype) and are_equal(new.shape, old.shape)
            if id(holder) in self._buffers and fits:
                updates.append((old, new.detach().clone()))
                holder[name] = old
            else:
                lost.append(path)
        if updates:
            results[:] = [own.clone() if isinstance(own, torch.Tensor) else own for own in results]
        for old, new in updates:
            old.copy_(new)
        return lost


def _holds(buffer: torch.dtype, value: torch.dtype) -> bool:
    """Whether a buffer can take a value of this dtype. Under autocast, an f32 buffer's new value may be narrower."""
    return buffer is value or (buffer is torch.float32 and value in (torch.bfloat16, torch.float16))


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers. A tied one is there under each of its names."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def reached_by_gradient(loss: torch.Tensor, module: torch.nn.Module) -> list[str]:
    """The parameters to which `loss.backward()` would give a gradient. An optimizer leaves the others alone."""
    pending, seen, leaves, custom = [loss.grad_fn], set(), {id(loss)}, set()
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            leaves.add(id(getattr(node, "variable", None)))
            if isinstance(node, BackwardCFunction) and "tensorwire_recurrent" not in type(node).__name__:
                custom.add(type(node).__name__.removesuffix("Backward"))
    if custom:
        raise Unimplemented(f"the backward of an autograd.Function cannot be exported: {', '.join(sorted(custom))}")
    return [name for name, parameter in module.named_parameters() if id(parameter) in leaves]


@contextmanager
def export_settings(modules: Sequence[torch.nn.Module], modes: Sequence[bool]) -> Iterator[None]:
    """Puts each module into its train or eval mode, and turns off Hugging Face's key-value caches."""
    changes: list[tuple[Any, str, Any]] = [(each, "training", mode) for each, mode in zip(modules, modes, strict=True)]
    configs = (getattr(module, "config", None) for module in modules)
    changes += [(config, "use_cache", False) for config in configs if getattr(config, "use_cache", None) is True]
    # Given a mask, `nn.Transformer` reads its values for a hint, which changes no result.
    changes += [(torch.nn.modules.transformer, "_detect_is_causal_mask", lambda mask, hint=None, size=None: bool(hint))]
    # It logs each error that it raises.
    changes += [(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    # With symbolic sizes, this decomposition takes `reduction` for `size_average` and makes unreduced losses scalars.
    removed = decomposition_table.pop(_NLL_LOSS, None)
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        if removed:
            decomposition_table[_NLL_LOSS] = removed
        for change in before:
            setattr(*change)
