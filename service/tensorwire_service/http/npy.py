"""Streams NumPy's `.npy` files into and out of tensors."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from tensorwire_engine.core.conversion import convert_input
from tensorwire_engine.core.dtypes import FLOAT8S, DType, nearest_dtype
from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest, brief
from tensorwire_engine.core.layout import MAX_RANK, Dims, Tag, row_major
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.transfers import Download, Piece, Upload

from ..threads import offload
from .body import Body
from .inputs import allocate

MAGIC = npy_format.MAGIC_PREFIX

_LONGEST_HEADER = 10_000
_PIECE_BYTES = 2**20
_HEADER = "the .npy header"
_VALUES = "the .npy file's values"


class Header(NamedTuple):
    dims: Dims
    is_fortran: bool
    dtype: np.dtype[Any]

    def desc(self, dtype: DType | None) -> MemoryDesc:
        """A tensor with the file's dims and order, of `dtype` or else of the dtype nearest to the file's."""
        nearest = nearest_dtype(self.dtype)  # also refuses objects, which are never unpickled
        order = row_major(len(self.dims)).order
        return MemoryDesc(self.dims, dtype or nearest, Tag(order[::-1] if self.is_fortran else order))


async def read_header(body: Body) -> Header:
    if not await body.starts_with(MAGIC):
        raise MalformedRequest("the body is no .npy file: it does not begin as those of numpy.save do")
    major, minor = (await body.read(npy_format.MAGIC_LEN, _HEADER))[-2:]
    if (major, minor) not in ((1, 0), (2, 0), (3, 0)):
        raise MalformedRequest(f"the .npy file has version {major}.{minor}; 1.0, 2.0 and 3.0 can be read")
    prefix = await body.read(2 if major == 1 else 4, _HEADER)
    if (length := int.from_bytes(prefix, "little")) > _LONGEST_HEADER:
        raise MalformedRequest(f"{_HEADER} claims {length:,} bytes, but may have {_LONGEST_HEADER:,}")
    text = await body.read(length, _HEADER)
    # Version 3 differs from 2 only in the encoding of field names, and arrays with fields are refused.
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    try:
        header = Header(*parse(io.BytesIO(prefix + text)))
    except Exception:  # NumPy parses it as a Python literal, which can fail in many ways
        raise MalformedRequest(f"{_HEADER} cannot be read: {brief(text.strip())}") from None
    if len(header.dims) > MAX_RANK:
        raise InvalidArguments(f"the .npy file has rank {len(header.dims)}, but a tensor has at most {MAX_RANK}")
    return header


async def receive(body: Body, session: Session, header: Header, desc: MemoryDesc) -> Upload:
    """Reads the values into a tensor of the file's layout, converting them to its dtype."""
    session.engine.check_size(desc)
    size = math.prod(header.dims) * header.dtype.itemsize
    body.expect(size, f"{_VALUES}, {list(header.dims)} {header.dtype.name}")
    upload = await allocate(session, desc)
    if header.dtype == desc.dtype.numpy:
        await body.fill(upload, _VALUES)
    else:
        for offset in range(0, size, _PIECE_BYTES):
            piece = await body.read(min(_PIECE_BYTES, size - offset), _VALUES)
            await offload(partial(_convert, piece, header.dtype, upload))
    await body.end(_VALUES)
    return upload


def _convert(piece: bytes, dtype: np.dtype[Any], upload: Upload) -> None:
    upload.fill(convert_input(np.frombuffer(piece, dtype), upload.tensor.desc.dtype).view(np.uint8))


def in_logical_order(descs: list[MemoryDesc]) -> list[MemoryDesc]:
    return [MemoryDesc(desc.dims, desc.dtype) for desc in descs]


def is_widened(dtype: DType) -> bool:
    """Whether `.npy` cannot hold the dtype, which is then written as f32."""
    return dtype in (DType.BF16, *FLOAT8S)


def encode(download: Download) -> tuple[int, Iterator[Piece]]:
    """The size in bytes of a row-major tensor's `.npy` file, and its content in pieces."""
    dims, dtype = download.desc.dims, download.desc.dtype
    written = (DType.F32 if is_widened(dtype) else dtype).numpy
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, {"descr": written.str, "fortran_order": False, "shape": dims})

    def pieces() -> Iterator[Piece]:
        yield header.getvalue()
        for piece in download.pieces():
            yield np.frombuffer(piece, dtype.numpy).astype(written).tobytes() if is_widened(dtype) else piece

    return header.tell() + math.prod(dims) * written.itemsize, pieces()
