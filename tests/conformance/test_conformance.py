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


def traits(case):
    """Its operations, the fields and post-ops that they use, and the dtypes that it reads and writes."""
    for primitive in (op["primitive"] for op in case["request"]["ops"]):
        yield primitive["kind"], primitive.get("prop"), primitive.get("algorithm")
        yield from ((primitive["kind"], field) for field in primitive)
        yield from (("post-op", post_op["kind"]) for post_op in primitive.get("post_ops", ()))
    yield from (("input", desc["dtype"]) for desc in case["request"]["inputs"])
    yield from (("output", desc["dtype"]) for desc in case["outputs"])


def engines_and_cases():
    """OpenCL compiles a kernel for most cases, so there a case is `exhaustive` unless it is the first with a trait."""
    yield from (
        pytest.param(engine, case, id=f"{engine}-{case['id']}") for engine in ("numpy", "cpu") for case in CASES
    )
    seen = set()
    for case in CASES:
        repeats = [pytest.mark.exhaustive] if seen.issuperset(traits(case)) else []
        seen.update(traits(case))
        marks = [pytest.mark.opencl, pytest.mark.slow, *repeats]
        yield pytest.param("opencl", case, id=f"opencl-{case['id']}", marks=marks)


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


@pytest.mark.parametrize(("engine_name", "case"), list(engines_and_cases()))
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
