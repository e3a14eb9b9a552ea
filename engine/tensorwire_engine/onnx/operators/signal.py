"""Fourier transforms, as matrix products. A last axis of 2 holds a complex number, and one of 1 a real number."""

from __future__ import annotations

import math

import numpy as np

from ...core.dtypes import Array
from ...core.errors import InvalidArguments, LimitExceeded
from ...programs import functions as F
from ..structure import ELEMENT_TYPES
from ..values import Value, known
from .elementwise import rounded_once
from .registry import operator
from .shapes import counting

_LONGEST_PRODUCT = 512
"""A longer transform is split into two, as Cooley and Tukey do, unless its length is prime."""
_LARGEST_TABLE = 2**22  # an input may choose the length, and the tables take the host's memory


def _check_table(rows: int, columns: int) -> None:
    if rows * columns > _LARGEST_TABLE:
        rule = f"it needs a table of {rows:,} × {columns:,} numbers, and may have {_LARGEST_TABLE:,}"
        raise LimitExceeded(rule, limit=_LARGEST_TABLE)


def _roots(rows: int, columns: int, length: int, sign: int) -> Array:
    """exp(sign · 2πi · row · column / length).

    sin π is left at 10⁻¹⁶. Models take a phase as atan(imaginary / real), which an exact 0 could turn into NaN.
    """
    _check_table(rows, columns)
    turns = np.outer(np.arange(rows), np.arange(columns)) % length
    return np.asarray(np.exp(sign * 2j * np.pi * turns / length))


def _transformed(x: Value, bins: int, sign: int) -> Value:
    """The first `bins` frequencies of `[..., length, 1 or 2]`."""
    *batch, length, parts = x.dims
    if length > _LONGEST_PRODUCT:
        _check_table(length, 1)
        if (rows := max(n for n in range(1, math.isqrt(length) + 1) if not length % n)) > 1:
            return F.slice_axis(_in_two_steps(x, rows, sign), -2, 0, bins)
    roots = _roots(length, bins, length, sign)
    table = np.stack([roots, 1j * roots][:parts], 1).view(np.float64).reshape(length * parts, 2 * bins)
    return F.reshape(F.matmul(F.flatten(x, -2), known(table, x.dtype)), [*batch, bins, 2])


def _in_two_steps(x: Value, rows: int, sign: int) -> Value:
    *batch, length, parts = x.dims
    columns = length // rows
    y = _transformed(F.swapaxes(F.reshape(x, [*batch, rows, columns, parts]), -3, -2), rows, sign)
    roots = _roots(columns, rows, length, sign)[..., None]
    y = F.add(
        F.multiply(y, known(roots.real, x.dtype)), F.multiply(F.flip(y, -1), known(roots.imag * [-1, 1], x.dtype))
    )
    y = _transformed(F.swapaxes(y, -3, -2), columns, sign)
    return F.reshape(F.swapaxes(y, -3, -2), [*batch, length, 2])


def _of_length(x: Value, length: int) -> Value:
    return x if x.dims[-2] == length else F.pad(x, [(0, length - x.dims[-2]), 0])


@operator("DFT")
@rounded_once
def _dft(x: Value, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int) -> Value:
    axis = F.axis_of(x, -2 if axis is None else axis)
    if x.dims[-1] not in (1, 2) or axis == len(x.dims) - 1:
        raise InvalidArguments(f"it needs a last axis of 1 or 2, and transforms another; got dims {list(x.dims)}")
    x, is_to_real = F.swapaxes(x, axis, -2), inverse and onesided
    length = length or (2 * x.dims[-2] - 2 if is_to_real else x.dims[-2])
    if is_to_real:  # each frequency stands for its conjugate too, and the result is the real part
        frequencies = counting(length // 2 + 1)
        counts = F.where(F.equal(F.remainder(F.multiply(frequencies, 2), length), 0), 1, 2)
        x = F.multiply(_of_length(x, length // 2 + 1), F.unsqueeze(counts, 1))
    y = _transformed(_of_length(x, length), length // 2 + 1 if onesided and not inverse else length, 2 * inverse - 1)
    y = F.slice_axis(y, -1, 0, 1) if is_to_real else y
    return F.swapaxes(F.divide(y, length) if inverse else y, axis, -2)


@operator("STFT")
@rounded_once
def _stft(x: Value, step: int, window: Value | None = None, length: int | None = None, *, onesided: int) -> Value:
    x = x if len(x.dims) == 3 else F.unsqueeze(x, 2)  # PyTorch exports a real signal without the last axis
    length = length or (window.dims[0] if window else x.dims[1])
    if length > x.dims[1] or step < 1:
        raise InvalidArguments(f"frames of {length}, {step} apart, do not fit a signal of {x.dims[1]} samples")
    starts = counting((x.dims[1] - length) // step + 1, 0, step)
    frames = F.gather(x, F.add(F.unsqueeze(starts, 1), counting(length)), 1)
    frames = F.multiply(frames, F.unsqueeze(window, 1)) if window else frames
    return _transformed(frames, length // 2 + 1 if onesided else length, -1)


@operator("MelWeightMatrix")
def _mel_weight_matrix(bands: int, length: int, rate: int, low: float, high: float, *, output_datatype: int) -> Value:
    """A triangle for each band. Their corners are evenly spaced in mels, and rounded down to whole bins."""
    _check_table(length // 2 + 1, bands)
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, np.maximum(peak - left, 1), np.maximum(right - peak, 1))
    return known(np.maximum(1 - abs(bins - peak) / slopes, 0), ELEMENT_TYPES[output_datatype])
