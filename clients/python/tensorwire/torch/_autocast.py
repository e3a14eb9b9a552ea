"""PyTorch's autocast, applied while a model is exported, so that the graph holds every cast as an op.

The model sees the dtypes that it would see under `torch.autocast`, so its own `.float()`, `.type_as` and
`torch.finfo(x.dtype)` mean what they mean there. PyTorch's own autocast cannot serve: it picks its policy and its
regions by the tensors' device, and the model is exported on a CPU but was written for a GPU.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

_NARROW = (torch.bfloat16, torch.float16)
ELIGIBLE = (torch.float32, *_NARROW)

# The lists are those of autocast on CUDA, under the names by which Python calls the operators. Norms and upsampling,
# which CUDA widens, keep their input's dtype as under autocast on a CPU: the server computes them in f32 either way.
_PRODUCTS = """_convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum inner linalg_matmul linalg_multi_dot linalg_vecdot
linear matmul mm multi_head_attention_forward mv prelu rmatmul scaled_dot_product_attention tensordot"""
_IN_F32 = """acos arccos arcsin asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
cosine_embedding_loss cosine_similarity cross_entropy cumprod cumsum dist erfinv exp expm1 gaussian_nll_loss gru_cell
hinge_embedding_loss huber_loss kl_div l1_loss linalg_matrix_norm linalg_norm linalg_vector_norm log log10 log1p log2
log_softmax logsumexp lstm_cell margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
multilabel_soft_margin_loss nll_loss norm normalize pairwise_distance pdist poisson_nll_loss pow prod rdiv reciprocal
recurrent renorm rnn_relu_cell rnn_tanh_cell rpow rsqrt rtruediv sinh smooth_l1_loss soft_margin_loss softmax softmin
softplus special_expm1 special_log1p special_log_softmax special_logsumexp special_softmax square sum tan
triplet_margin_loss"""
_OF_ONE_DTYPE = """addcdiv addcmul atan2 bilinear cross dot embedding_bag grid_sample grid_sampler index_add index_copy
index_put index_reduce lerp linalg_cross masked_scatter scatter scatter_add scatter_reduce setitem vdot"""
POLICIES = {
    name: policy
    for policy, names in (("narrow", _PRODUCTS), ("f32", _IN_F32), ("promote", _OF_ONE_DTYPE))
    for name in names.split()
}


class _Region(NamedTuple):
    enabled: bool
    dtype: torch.dtype


@contextmanager
def autocast(dtype: torch.dtype) -> Iterator[Casts]:
    """Within it, this thread's `torch.autocast` regions nest inside one of `dtype`, whichever device they name."""
    regions = [_Region(True, dtype)]

    def create(own: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        own.device, own.fast_dtype = device_type, dtype or regions[-1].dtype
        own._enabled, own._cache_enabled = enabled, bool(cache_enabled)

    def enter(own: Any) -> Any:
        regions.append(_Region(own._enabled, own.fast_dtype))
        return own

    def leave(*_: object) -> None:
        regions.pop()

    def set_enabled(*args: Any) -> None:
        regions[-1] = regions[-1]._replace(enabled=args[-1])

    def is_enabled(*_: object, **__: object) -> bool:
        return regions[-1].enabled

    def get_dtype(*_: object, **__: object) -> torch.dtype:
        return regions[-1].dtype

    replacements: list[tuple[object, str, Callable[..., Any]]] = [
        (torch.autocast, "__init__", create),
        (torch.autocast, "__enter__", enter),
        (torch.autocast, "__exit__", leave),
        (torch, "set_autocast_enabled", set_enabled),
        (torch._C, "_is_any_autocast_enabled", is_enabled),
        *((torch, name, is_enabled) for name in ("is_autocast_enabled", "is_autocast_cpu_enabled")),
        *((torch, f"get_autocast{device}_dtype", get_dtype) for device in ("", "_cpu", "_gpu")),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, in_this_thread(replacement, getattr(owner, name))))
        with Casts(regions) as casts:
            yield casts


def in_this_thread(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *args, **kwargs: (replacement if threading.get_ident() == thread else original)(*args, **kwargs)


class Casts(TorchFunctionMode):
    """Casts each operator's floating operands as its policy and the innermost region demand."""

    def __init__(self, regions: Sequence[_Region]) -> None:
        self._regions = regions
        self._named = WeakTensorKeyDictionary()
        """The results of casts to a literal dtype, such as `x.half()` but not `x.to(y.dtype)`."""
        self._dtypes_read: set[torch.dtype] = set()

    def is_own_cast(self, tensor: torch.Tensor) -> bool:
        """Whether the model would give this tensor its dtype without autocast too."""
        return tensor in self._named or (tensor._base is not None and tensor._base in self._named)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], dict(kwargs or {})
        result = self._call(func, name, args, kwargs)
        dtypes_given = {own for own in (*args, *kwargs.values()) if isinstance(own, torch.dtype)}
        if isinstance(result, torch.dtype):
            self._dtypes_read.add(result)
        elif name in ("bfloat16", "half") or (name == "to" and dtypes_given - self._dtypes_read):
            self._named[result] = None
        return result

    def _call(self, func: Callable[..., Any], spelled: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = spelled.removeprefix("__").rstrip("_")
        if name == "masked_fill" and len(args) == 3:
            args = *args[:2], _within_range(args[2], args[0].dtype)
        if name not in POLICIES or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        is_in_place = name == "setitem" or spelled == f"{name}_"
        # An additive mask stays f32: in a narrower dtype, finfo(float32).min would become −∞.
        mask = (args[3] if args[3:] else kwargs.get("attn_mask")) if name == "scaled_dot_product_attention" else None

        def is_operand(leaf: Any) -> bool:
            dtype = leaf.dtype if isinstance(leaf, torch.Tensor) else None
            return dtype in ELIGIBLE and not (leaf is mask and dtype is torch.float32)

        dtypes = {leaf.dtype for leaf in pytree.tree_leaves((args, kwargs)) if is_operand(leaf)}
        target = args[0].dtype if is_in_place else self._target(POLICIES[name], dtypes)
        if target in ELIGIBLE:
            cast = cache(lambda tensor: _cast(tensor, target))  # operators test `query is key`
            args, kwargs = pytree.tree_map(lambda leaf: cast(leaf) if is_operand(leaf) else leaf, (args, kwargs))
        return func(*args, **kwargs)

    def _target(self, policy: str, dtypes: set[torch.dtype]) -> torch.dtype | None:
        """The dtype to cast to. Mixed dtypes promote to f32 even where PyTorch would raise, so any f32 model loads."""
        enabled, dtype = self._regions[-1]
        if enabled and policy == "narrow":
            return dtype
        return torch.float32 if (enabled and policy == "f32") or len(dtypes) > 1 else None


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> Any:
    """Casts a tensor, and marks the cast as autocast's through `non_blocking`, which has no effect in a graph."""
    return tensor if tensor.dtype is dtype else torch.ops.aten._to_copy.default(tensor, dtype=dtype, non_blocking=True)


def is_autocast(value: object) -> bool:
    """Whether a node of the exported graph is a cast that autocast added, and not one of the model's own."""
    is_cast = isinstance(value, Node) and value.target is torch.ops.aten._to_copy.default
    return is_cast and value.kwargs.keys() == {"dtype", "non_blocking"}  # type: ignore[attr-defined]


def _within_range(number: Any, dtype: torch.dtype) -> Any:
    """Clamps a fill value to the dtype's range. A mask's −1e9 overflows f16, on which PyTorch would raise."""
    if dtype in _NARROW and isinstance(number, int | float) and torch.finfo(dtype).max < abs(number) < float("inf"):
        return torch.finfo(dtype).max if number > 0 else torch.finfo(dtype).min
    return number
