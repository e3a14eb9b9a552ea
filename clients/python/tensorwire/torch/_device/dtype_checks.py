"""Asks PyTorch's CPU kernel about unusual dtypes, by running it once on stand-ins for the operands.

PyTorch's shape functions and decompositions accept many dtypes that its kernels refuse, as in `integers *= 0.5`. For a
few mixtures, they also give the result another dtype.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .arguments import call_by_schema
from .kernels import Memo

_LONGEST_AXIS = 4
"""Of a stand-in. It keeps the 3 of `cross`, and an even length for `glu`."""
_SELECTORS = frozenset({"attn_mask", "condition", "index", "indices", "mask", "offs", "offsets", "sorter", "targets"})
_NOT_COUNTS = re.compile(r"dims?\d?|decimals|diagonal|ignore_index|reduction")
_ONLY_THE_CPU_LACKS = re.compile(r"not implemented for '(BFloat16|Half|Float8)|histogram_cpu")


class Answer(NamedTuple):
    is_refused: bool = False
    dtype: torch.dtype | None = None
    """Of the first result, if the kernel has run."""


_ACCEPTED: Memo[Answer] = Memo(2**12)


def ask_kernel(operator: Any, values: Sequence[Any]) -> Answer:
    """`values` has every argument of the schema. The kernel is not asked about operands of one floating dtype."""
    named = list(zip((own.name for own in operator._schema.arguments), values, strict=True))
    leaves = [(name, leaf) for name, value in named for leaf in (value if type(value) is list else (value,))]
    dtypes = {own.dtype for name, own in leaves if isinstance(own, Tensor) and not _selects(name, own)}
    if operator.namespace != "aten" or (len(dtypes) < 2 and all(own.is_floating_point for own in dtypes)):
        return Answer()
    counts = _counts_of(operator)
    key = operator, *(_kind_of(own) for name, own in leaves if name not in counts)
    if known := _ACCEPTED.get(key):
        return known
    try:
        first = next(iter(tree_leaves(_run(operator, named, None))), None)
        return _ACCEPTED.keep(key, Answer(dtype=getattr(first, "dtype", None)))
    except Exception as error:
        message = str(error)
    if _ONLY_THE_CPU_LACKS.search(message):
        return _ACCEPTED.keep(key, Answer())
    try:
        _run(operator, named, torch.float32)
    except Exception as error:  # the same error in f32 is due to the stand-ins' shapes or values
        return Answer(is_refused=str(error) != message)
    return Answer(is_refused=True)


def _run(operator: Any, named: Sequence[tuple[str, Any]], dtype: torch.dtype | None) -> Any:
    """Stand-ins keep their shapes if an argument counts elements, since a kernel may trust that count."""
    fill = torch.ones if torch.Tag.pointwise in operator.tags else torch.zeros  # a valid divisor, or a valid index

    def stand_in(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            shape = leaf.shape if _counts_of(operator) else [min(size, _LONGEST_AXIS) for size in leaf.shape]
            return fill(shape, dtype=leaf.dtype if _selects(name, leaf) else dtype or leaf.dtype, device="cpu")
        return dtype if dtype and isinstance(leaf, torch.dtype) else leaf

    with (
        torch.random.fork_rng([], enabled=torch.Tag.nondeterministic_seeded in operator.tags),
        torch.no_grad(),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
    ):
        values = [tree_map(partial(stand_in, name), value) for name, value in named]
        return call_by_schema(operator, operator._schema, values)


def _selects(name: str, tensor: Tensor) -> bool:
    return name in _SELECTORS and not tensor.is_floating_point()


def _kind_of(leaf: Any) -> object:
    return (leaf.dtype, leaf.ndim) if isinstance(leaf, Tensor) else type(leaf) if type(leaf) in (int, float) else leaf


@cache
def _counts_of(operator: Any) -> frozenset[str]:
    """The names of the arguments that may count elements, such as a kernel's size."""
    whole = (own.name for own in operator._schema.arguments if "int" in str(own.real_type).lower())
    return frozenset(name for name in whole if not _NOT_COUNTS.fullmatch(name))
