"""Makes a read of stale values raise, for the few reads that skip `__torch_function__`, like `torch.tensor(weight)`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial

import torch

from ._aliases import Span

_STALE = (
    "this tensor's newest values are on a tensorwire server, and PyTorch does not announce this kind of read: "
    "read weight.detach() in place of weight"
)
_CAN_UNBLOCK_STORAGE = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")  # not in PyTorch 2.11


def block_reads(storage: torch.UntypedStorage, span: Span, tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Blocks the `tensors`, which overlap `span` of the storage. Returns the function that unblocks them.

    Blocking the storage also stops aliases that nobody has seen being made. If the storage has other users, or could
    not be unblocked again, the tensors are pointed at blocked, empty storages in the meantime. A tensor that
    reaches beyond the span is left alone, since another span's block and this one could be undone in the wrong order.
    """
    if _CAN_UNBLOCK_STORAGE and span == (0, storage.nbytes()):
        _block(storage)
        return lambda: torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    originals = []
    for tensor in filter(lambda own: span.contains(Span.of(own)), tensors):
        with torch.inference_mode(tensor.is_inference()):
            originals.append((weakref.ref(tensor), tensor.data))
            empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            tensor.data = empty
        _block(empty.untyped_storage().resize_(0))
    return partial(_restore, originals)


def _block(storage: torch.UntypedStorage) -> None:
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _STALE)


def _restore(originals: Iterable[tuple[Callable[[], torch.Tensor | None], torch.Tensor]]) -> None:
    for reference, data in originals:
        if (tensor := reference()) is not None:
            with torch.inference_mode(data.is_inference()):
                tensor.data = data
