"""Operators that are split up before autograd sees them, since their own backward operators have no rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from .._rules import DECOMPOSITIONS, overload_of
from .._tracing import recurrent_layers
from .arguments import by_position
from .dtype_checks import Answer, ask_kernel
from .layers import are_plain

aten = torch.ops.aten
_AS_IN_EXPORTS = "grid_sampler_2d _grouped_mm _cdist_forward _pdist_forward quantile nanquantile"
_NONE, _MEAN, _MAX = 0, 1, 2
_NEVER = -1e30
"""The logarithm of an impossible alignment. With −∞ the gradients would be NaN."""


def _lstm_cell(of_input: Tensor, of_state: Tensor, cell: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
    gates = sum((own for own in biases if own is not None), of_input + of_state)
    entry, forget, new, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + entry.sigmoid() * new.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates.detach()


def _gru_cell(of_input: Tensor, of_state: Tensor, state: Tensor, bias: Any = None, state_bias: Any = None) -> Any:
    inputs = (of_input if bias is None else of_input + bias).chunk(3, 1)
    states = (of_state if state_bias is None else of_state + state_bias).chunk(3, 1)
    reset, update = ((inputs[gate] + states[gate]).sigmoid() for gate in (0, 1))
    new = (inputs[2] + reset * states[2]).tanh()
    return new + update * (state - new), new.detach()


def _recurrent(cell: str, steps: Tensor, *rest: Any) -> Any:
    is_served = are_plain([steps]) and steps.numel() and steps.dtype is not torch.float64
    return recurrent_layers(cell, steps, *rest) if is_served else NotImplemented


def _weight_norm(direction: Tensor, length: Tensor, axis: int = 0) -> Any:
    return direction * (length / torch.norm_except_dim(direction, 2, axis))


def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Any:
    """The three further results serve only PyTorch's own backward operator, and are left empty."""
    by_frequency, mode, is_sparse, factors, has_end, padding_index = options
    is_plain = weight.ndim == 2 and indices.ndim == offsets.ndim == 1 and len(offsets) > has_end and len(indices)
    if by_frequency or is_sparse or not is_plain or (factors is not None and (mode or factors.shape != indices.shape)):
        return NotImplemented
    torch._assert_async(
        (offsets[0] == 0) & (offsets[-1] <= len(indices)), "offsets must go from 0 to the input's length"
    )
    count = len(offsets) - has_end
    bags = torch.searchsorted(offsets, torch.arange(len(indices), device=offsets.device), right=True) - 1
    if padding_index is not None:
        bags = bags.masked_fill(indices == padding_index % len(weight), count)
    rows = embedding(indices, weight) if factors is None else embedding(indices, weight) * factors[:, None]
    if mode == _MAX:
        places = torch.arange(len(rows), device=rows.device)[:, None].expand_as(rows)
        largest = rows.new_zeros(count + 1, rows.shape[1]).index_reduce(
            0, bags, rows.detach(), "amax", include_self=False
        )
        places = places.masked_fill(rows < largest[bags], len(rows))  # the first of equal rows gets the gradient
        firsts = torch.full_like(largest, len(rows), dtype=torch.int64).index_reduce(0, bags, places, "amin")
        pooled = pad(rows, (0, 0, 0, 1)).gather(0, firsts)
    else:
        pooled = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)
    if mode == _MEAN:
        pooled = pooled / bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags)).clamp(min=1)[:, None]
    return pooled[:count].clone(), *(offsets.new_empty(0) for _ in range(3))


def _ctc_loss(
    scores: Tensor,
    targets: Tensor,
    lengths: Any,
    counts: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zeroes: bool = False,
) -> Any:
    """The forward algorithm over the labels with blanks between them. The lengths are inputs of the program."""
    if any(isinstance(own, Tensor) and own.is_floating_point() for own in (targets, lengths, counts)):
        return NotImplemented
    lengths, counts = (torch.as_tensor(own).cpu().long().flatten() for own in (lengths, counts))
    if scores.ndim != 3 or not _are_ctc_lengths(scores, targets, lengths, counts) or not 0 <= blank < scores.shape[2]:
        return NotImplemented
    device, places = scores.device, torch.arange(int(counts.max()))
    starts = counts.cumsum(0) - counts if targets.ndim == 1 else torch.arange(len(counts)) * targets.shape[1]
    sources = torch.full((len(counts), 2 * len(places) + 1), targets.numel())
    sources[:, 1::2] = (starts[:, None] + places).where(places < counts[:, None], targets.numel())
    labels = pad(targets.flatten().long().to(device), (0, 1), value=blank)[sources.to(device)]
    lengths, counts = lengths.to(device), counts.to(device)

    is_inside = (torch.arange(len(scores), device=device)[:, None] < lengths)[..., None]
    scores = scores.where(is_inside, 0)
    emitted = scores.gather(2, labels.expand(len(scores), -1, -1)).clamp(min=_NEVER)
    emitted = emitted.where(emitted < math.inf, math.nan)
    cannot_skip = labels == pad(labels, (2, 0), value=blank)[:, :-2]
    moves = pad(torch.zeros_like(emitted[0]).masked_fill(cannot_skip, _NEVER).unsqueeze(-1), (0, 2))
    states = [pad(scores.new_zeros(len(counts), 1), (0, labels.shape[1] - 1), value=_NEVER)]
    for step in emitted.unbind(0):
        states.append((pad(states[-1], (2, 0), value=_NEVER).unfold(1, 3, 1) + moves).logsumexp(-1) + step)
    last = pad(torch.stack(states)[lengths, torch.arange(len(counts), device=device)], (1, 0), value=_NEVER)
    losses = -last.gather(1, torch.stack([2 * counts, 2 * counts + 1], 1)).logsumexp(1)

    # PyTorch's gradient has this further term, which a log-softmax cancels. It must add 0 to the loss, and never NaN.
    mass = scores.where(scores.exp() < math.inf, -math.inf).exp()
    is_impossible = losses > -_NEVER / 2
    losses = losses + (mass - mass.detach()).sum((0, 2))
    losses = losses.masked_fill(is_impossible, 0) if zeroes else losses * torch.where(is_impossible, math.inf, 1.0)
    return (
        losses if reduction == _NONE else (losses / counts.clamp(min=1)).mean() if reduction == _MEAN else losses.sum()
    )


def _are_ctc_lengths(scores: Tensor, targets: Tensor, lengths: Tensor, counts: Tensor) -> bool:
    if not (scores.numel() and len(lengths) == len(counts) == scores.shape[1] and min(*lengths, *counts) >= 0):
        return False
    are_rows = targets.ndim == 2 and len(targets) == len(counts) and counts.max() <= targets.shape[1]
    return bool(lengths.max() <= len(scores) and (are_rows or targets.shape == (int(counts.sum()),)))


class Composite:
    """Tries a function of this module. If that declines, the operator takes the way that it would have taken."""

    def __init__(self, overload: Any, function: Callable[..., Any], usual: Callable[..., Any]) -> None:
        is_implicit = overload.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
        self._overload, self._function, self._usual = overload, function, overload.decompose if is_implicit else usual

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = by_position(self._overload._schema, args, kwargs)
        answer = ask_kernel(self._overload, values) if are_plain(values) else Answer()
        result = NotImplemented if answer.is_refused else self._function(*args, **kwargs)
        if result is NotImplemented:
            return self._usual(*args, **kwargs)
        return result.to(answer.dtype) if answer.dtype and isinstance(result, Tensor) else result


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._weight_norm.default: _weight_norm,
    aten.embedding_bag.padding_idx: _embedding_bag,
    aten.ctc_loss.IntList: _ctc_loss,
    aten.ctc_loss.Tensor: _ctc_loss,
    **{own: DECOMPOSITIONS[own] for own in map(overload_of, _AS_IN_EXPORTS.split())},
    **{getattr(aten, cell).input: partial(_recurrent, cell) for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
