"""Appends to a paged key-value cache, in NumPy."""

from __future__ import annotations

import numpy as np

from ...compiler.device import Buffers, Launch, PythonLaunch, Queue
from ...compiler.sort_scan import Append
from .tiling import TILE_ELEMENTS

_FEW_TOKENS = 8  # a loop over so few is faster than indexing by arrays


def compile_append(job: Append) -> Launch:
    pages, _, heads, page_size, width = job.after.dims
    step = max(TILE_ELEMENTS // (heads * width), 1)  # bounds the temporaries
    # Every tensor is read as unsigned, so a negative slot is too large.
    layouts = [
        (view.buffer, view.dims, np.dtype(f"u{size}"), view.offset * size, [own * size for own in view.strides])
        for view in job
        for size in [view.dtype.itemsize]
    ]

    def run(_: Queue, buffers: Buffers) -> None:
        key, value, slots, before, after = (
            np.ndarray(dims, dtype, buffers[buffer], offset, strides)
            for buffer, dims, dtype, offset, strides in layouts
        )
        if not np.may_share_memory(before, after):
            after[...] = before
        if len(slots) <= _FEW_TOKENS:
            for token, slot in enumerate(slots.tolist()):
                if slot < pages * page_size:
                    pair = after[slot // page_size, :, :, slot % page_size]
                    pair[0], pair[1] = key[token], value[token]
            return
        for start in range(0, len(slots), step):
            tokens = start + (slots[start : start + step] < pages * page_size).nonzero()[0]
            page, place = divmod(slots[tokens], page_size)
            after[page, 0, :, place], after[page, 1, :, place] = key[tokens], value[tokens]

    return PythonLaunch("append", run, [view.buffer for view in job])
