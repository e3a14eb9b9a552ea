"""Asks PyTorch's CPU kernel about unusual dtypes, by running it once on stand-ins for the operands.

PyTorch's shape functions and decompositions accept many dtypes that its kernels refuse, as in `integers *= 0.5`. For a
few mixtures of floats, they also give the result another dtype.

No mixture of f32 and 16-bit floats is refused, since autocast on this device leaves results narrow that CUDA widens.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .._autocast import ELIGIBLE
from .arguments import call_by_schema
from .kernels import Memo

_LONGEST_AXIS = 4
"""Of a stand-in. It keeps the 3 of `cross`, and an even length for `glu`."""
_SELECTORS = frozenset({"attn_mask", "condition", "index", "indices", "mask", "offsets", "sorter", "targets"})
_NOT_COUNTS = re.compile(r"blank|decimals|diagonal|dims?\d?|ignore_index|\w+_mode|reduction")
_LAYERS = re.compile("col2im|conv|embedding_bag|im2col|kthvalue|linear|_norm|pool|reflection_pad|topk|upsample")
"""Of the operators with an argument that counts elements, those that take only some dtypes. The rest move data."""
_IS_ABOUT_DTYPES = re.compile("bool|floating|integ|not implemented for|type", re.IGNORECASE)
_ONLY_THE_CPU_LACKS = re.compile("not implemented for '(BFloat16|Float8|Half)")


class Answer(NamedTuple):
    is_refused: bool = False
    dtype: torch.dtype | None = None
    """Of the first result, for operands of several floating dtypes."""


_ANSWERS: Memo[Answer] = Memo(2**12)


def ask_kernel(operator: Any, values: Sequence[Any]) -> Answer:
    """`values` has every argument of the schema."""
    named = list(zip((own.name for own in operator._schema.arguments), values, strict=True))
    leaves = [(name, leaf) for name, value in named for leaf in (value if type(value) is list else (value,))]
    dtypes = [own.dtype for name, own in leaves if isinstance(own, Tensor) and not _selects(name, own)]
    is_overflow = bool(dtypes) and any(overflows(own, dtypes[0]) for _, own in leaves)
    if not (is_overflow or _are_unusual(operator, dtypes)):
        return Answer()
    key = operator, torch.get_default_dtype(), is_overflow, *(_kind_of(own) for _, own in leaves)
    answer = _ANSWERS.get(key) or _ANSWERS.keep(key, _answer(operator, named, set(dtypes)))
    return Answer() if answer.is_refused and not is_overflow and _mix_f32_and_16_bits(dtypes) else answer


def overflows(number: Any, dtype: torch.dtype) -> bool:
    return type(number) in (int, float) and dtype.is_floating_point and torch.finfo(dtype).max < abs(number) < math.inf


def _are_unusual(operator: Any, dtypes: Sequence[torch.dtype]) -> bool:
    """A stand-in with counts has its operand's full size, so none is made for a call that is common and valid."""
    if operator.namespace != "aten" or (len(set(dtypes)) < 2 and all(own.is_floating_point for own in dtypes)):
        return False
    return not _has_counts(operator) or (bool(_LAYERS.search(operator._opname)) and not _mix_f32_and_16_bits(dtypes))


def _mix_f32_and_16_bits(dtypes: Sequence[torch.dtype]) -> bool:
    floats = {own for own in dtypes if own.is_floating_point}
    return len(floats) > 1 and floats <= {*ELIGIBLE}


def _answer(operator: Any, named: Sequence[tuple[str, Any]], dtypes: set[torch.dtype]) -> Answer:
    """An error about anything but dtypes is due to the stand-ins' shapes or values."""

    def stand_in(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        shape = leaf.shape if _has_counts(operator) else [min(size, _LONGEST_AXIS) for size in leaf.shape]
        return torch.full(shape, int(not (name == "target" or _selects(name, leaf))), dtype=leaf.dtype, device="cpu")

    with (
        torch.random.fork_rng([], enabled=torch.Tag.nondeterministic_seeded in operator.tags),
        torch.no_grad(),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
    ):
        try:
            values = [tree_map(partial(stand_in, name), value) for name, value in named]
            first = next(iter(tree_leaves(call_by_schema(operator, operator._schema, values))), None)
        except Exception as error:
            return Answer(bool(_IS_ABOUT_DTYPES.search(str(error)) and not _ONLY_THE_CPU_LACKS.search(str(error))))
    return Answer(dtype=getattr(first, "dtype", None) if sum(own.is_floating_point for own in dtypes) > 1 else None)


def _selects(name: str, tensor: Tensor) -> bool:
    return name in _SELECTORS and not tensor.is_floating_point()


def _kind_of(leaf: Any) -> object:
    return (leaf.dtype, leaf.ndim) if isinstance(leaf, Tensor) else type(leaf) if type(leaf) in (int, float) else leaf


@cache
def _has_counts(operator: Any) -> bool:
    """Such as a kernel's size. PyTorch may trust a count, so a stand-in for such an operator keeps its shape."""
    whole = (own.name for own in operator._schema.arguments if "int" in str(own.real_type).lower())
    return not all(map(_NOT_COUNTS.fullmatch, whole))
