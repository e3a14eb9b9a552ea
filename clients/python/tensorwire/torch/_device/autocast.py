"""`torch.autocast("tensorwire")`, with the policies that an exported model gets."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .._autocast import ELIGIBLE, POLICIES
from .dtype_checks import overflows
from .layers import Layer
from .memory import NAME

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_TAKE_AN_ELEMENT = ("clamp", "clamp_max", "clamp_min", "masked_fill")
"""Where CUDA has a norm's result in f32, it takes a number such as -1e9. So that number widens the operand here."""
OF_TORCHVISION = ("deform_conv2d", "nms", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool")


def in_f32(name: str, *args: Any) -> Any:
    """As on CUDA, these operators of torchvision compute in f32, and give the dtype of their first operand."""

    def cast(leaf: Any, dtype: torch.dtype) -> Any:
        return leaf.to(dtype) if isinstance(leaf, torch.Tensor) and leaf.dtype in ELIGIBLE else leaf

    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        results = getattr(torch.ops.torchvision, name)(*[cast(own, torch.float32) for own in args])
        return tree_map(lambda leaf: cast(leaf, args[0].dtype), results)


def policy_of(overload: Any) -> str | None:
    if overload._schema.is_mutable:
        return None
    if overload._opname in _TAKE_AN_ELEMENT:
        return "fit"
    return "f32" if overload._opname == "cross_entropy_loss" else POLICIES.get(overload._opname)


class Autocast:
    """Casts an operator's floating operands on the device, and calls it."""

    def __init__(self, overload: Any, layer: Layer | None) -> None:
        self._overload, self._policy = overload, policy_of(overload)
        self._layer = layer if layer and layer.narrowed else None
        """It casts on the server, which saves recording each cast and its gradient."""
        self._is_attention = overload is torch.ops.aten.scaled_dot_product_attention.default

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        narrow = torch.get_autocast_dtype(NAME)
        if self._layer and (result := self._layer.whole(narrow, args, kwargs)) is not NotImplemented:
            return result
        mask = args[3] if self._is_attention and args[3:] else None

        def is_operand(leaf: Any) -> bool:  # in a narrower dtype, an additive mask's finfo(float32).min would be −∞
            is_eligible = isinstance(leaf, torch.Tensor) and leaf.dtype in ELIGIBLE and leaf.device.type == NAME
            return is_eligible and not (leaf.dtype is torch.float32 and leaf is mask)

        dtype = narrow if self._policy == "narrow" else torch.float32
        if self._policy == "fit":
            casts = any(overflows(own, args[0].dtype) for own in args[1:])
        else:
            casts = self._policy != "promote" or len({own.dtype for own in tree_leaves(args) if is_operand(own)}) > 1
        with torch._C._ExcludeDispatchKeyGuard(_KEY):
            if casts:
                args, kwargs = tree_map(lambda leaf: leaf.to(dtype) if is_operand(leaf) else leaf, (args, kwargs))
            return self._overload(*args, **kwargs)
