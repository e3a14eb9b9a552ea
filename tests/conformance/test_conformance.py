"""Sends the cases to a server, and compares its answers with oneDNN's. See README.md."""

import functools
import json
import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tensorwire_service.server import EmbeddedServer
from tests.service.helpers import Client, framed, unframed

FOLDER = Path(__file__).with_name("cases")
CASES = [
    {**json.loads(line), "file": index.stem}
    for index in sorted(FOLDER.glob("*.jsonl"))
    for line in index.read_text().splitlines()
]
ENGINES = ["numpy", "cpu", pytest.param("opencl", marks=[pytest.mark.opencl, pytest.mark.slow])]
DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "s64": np.int64,
    "s32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
}


@functools.lru_cache(1)
def arrays(file):
    with np.load(FOLDER / f"{file}.npz") as archive:
        return dict(archive)


@pytest.fixture(scope="module")
def client():
    with EmbeddedServer() as server, Client(server.url, server.token) as client:
        yield client


def test_no_case_is_missing():
    assert len(CASES) == 735


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.parametrize("engine_name", ENGINES)
def test_case(client, engine_name, case):
    inputs, expected = (arrays(case["file"])[f"{case['key']}.{side}"].tobytes() for side in ("in", "out"))
    body, headers = framed(case["request"], inputs)
    answer = unframed(client.post("/v1/compute", params={"engine": engine_name}, content=body, headers=headers))
    for want, (got, raw) in zip(case["outputs"], answer, strict=True):
        assert all(got[key] == want[key] for key in ("name", "dims", "dtype", "size_bytes")), (got, want)
        compare(want, expected[: len(raw)], raw)
        expected = expected[len(raw) :]


def compare(want, want_bytes, got_bytes):
    dtype, offsets = np.dtype(DTYPES[want["dtype"]]), element_offsets(want)
    with np.errstate(invalid="ignore"):
        got, expected = (np.frombuffer(raw, dtype)[offsets].astype(float) for raw in (got_bytes, want_bytes))
    np.testing.assert_allclose(got, expected, want["rtol"], want["atol"], equal_nan=False, err_msg=want["name"])
    inexact = np.count_nonzero(got != expected)
    assert inexact <= want.get("max_inexact", inexact), f"{want['name']} is not rounded once, to nearest even"
    padding = np.delete(np.frombuffer(got_bytes, f"u{dtype.itemsize}"), offsets.ravel())
    assert not padding.any(), f"the padding of {want['name']} is not zero"


def element_offsets(desc):
    """Where each element lies, as an array of the tensor's shape. On purpose it shares no code with the engine."""
    dims = desc["dims"]
    offsets = np.zeros(dims, np.int64)
    if offsets.size == 0:
        return offsets
    index = list(np.indices(dims, sparse=True))
    if "strides" in desc:
        return offsets + sum(i * stride for i, stride in zip(index, desc["strides"], strict=True))
    tokens = [(ord(letter.lower()) - ord("a"), n) for n, letter in re.findall(r"(\d*)([A-Za-z])", desc["format"])]
    stride = 1
    for axis, block in reversed(tokens):
        extent = int(block) if block else -(-dims[axis] // math.prod(int(n) for a, n in tokens if n and a == axis))
        index[axis], digit = np.divmod(index[axis], extent)
        offsets += digit * stride
        stride *= extent
    return offsets
