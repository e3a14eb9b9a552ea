"""Requests and answers in JSON, as people and their tools write it."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.wire.json_values import from_data, to_data

from ..helpers import JSON_LENGTH, data, linear, ok, refused, tensor

EXAMPLE = {
    "inputs": [{"name": "x", "dims": [2, 2], "data": [[-1, 2], [3, -4]]}],
    "ops": [{"primitive": {"kind": "eltwise", "algorithm": "relu", "alpha": 0.1}, "args": {"src": "x", "dst": "y"}}],
    "fetch": ["y"],
    "free": ["x"],
}
ANSWER = {"outputs": [{"name": "y", "dims": [2, 2], "dtype": "f32", "format": "ab", "data": [[-0.1, 2], [3, -0.4]]}]}
COMPUTE = "/v1/compute?engine=cpu"


def test_the_example(client, engine_name):
    assert ok(client.compute(engine_name, **EXAMPLE)) == ANSWER


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("media_type", [None, "application/x-www-form-urlencoded", "Application/JSON; charset=utf-8"])
def test_as_editors_save_it_and_curl_sends_it(client, encoding, media_type):
    headers = {"Content-Type": media_type} if media_type else {}
    assert ok(client.post(COMPUTE, content=json.dumps(EXAMPLE).encode(encoding), headers=headers)) == ANSWER


@pytest.mark.parametrize(
    ("sent", "desc", "answered"),
    [
        ([2**63 - 1, -(2**63), 2**53 + 1], {"dtype": "s64"}, [2**63 - 1, -(2**63), 2**53 + 1]),
        ([2**53 + 1, 2.0, 1e3], {"dtype": "s64"}, [2**53 + 1, 2, 1000]),
        ([127, -128.0], {"dtype": "s8"}, [127, -128]),
        (["NaN", "Infinity", "-Infinity", 1e-45], {}, ["NaN", "Infinity", "-Infinity", 1e-45]),
        ([0.1, 2048, 1 / 3], {"dtype": "bf16"}, [0.1, 2048, 0.334]),
        ([0.1, 1700000001.5, 1e300, 5e-324], {"dtype": "f64"}, [0.1, 1700000001.5, 1e300, 5e-324]),
        ([0.1, 65504], {"dtype": "float16"}, [0.1, 65504]),
        ([True, False, 1, 0.0], {"dtype": "bool"}, [True, False, True, False]),
        ([1, 2, 3, 4], {"dims": [2, 2], "format": "ba"}, [[1, 2], [3, 4]]),
        ([[1, 2, 3]], {"format": "aB8b"}, [[1, 2, 3]]),
        (7, {}, 7),
        (7, {"dims": [1]}, [7]),
        ([[], []], {"dims": [2, 0, 3]}, [[], []]),
        (None, {"dims": [0, 3]}, []),
    ],
)
def test_values(client, sent, desc, answered):
    assert data(client.compute(inputs=[tensor("x", sent, **desc)], fetch=["x"])) == [answered]


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_floating])
def test_every_printed_float_reads_back_as_its_own_bits(dtype):
    random = np.random.default_rng(0).integers(2**32, size=2**16)
    hard = 0x15AE43FD  # its shortest digits round to a neighbour by way of f64
    wide = np.append(random, hard) if dtype.itemsize == 4 else random.astype("u8") << 32 | random[::-1].astype("u8")
    bits = wide if dtype.itemsize >= 4 else np.arange(256**dtype.itemsize)
    values = bits.astype(f"u{dtype.itemsize}").view(dtype.numpy)
    back = from_data(json.loads(json.dumps(to_data(values), allow_nan=False)), None, dtype)
    with np.errstate(invalid="ignore"):
        is_number = ~np.isnan(values)
    assert back[is_number].tobytes() == values[is_number].tobytes()
    assert np.isnan(back[~is_number]).all()


def test_large_json_in_both_directions(client, engine_name):
    values = list(range(300_000))
    ops = [linear("x", "x", -1)] + [linear("small", "small", beta=1)] * 300
    answer = client.compute(
        engine_name, inputs=[tensor("x", values), tensor("small", 0)], ops=ops, fetch=["x", "small"]
    )
    assert data(answer) == [[-value for value in values], 300]


@pytest.mark.parametrize(
    ("sent", "desc", "words"),
    [
        ([[1, 2], [3]], {}, "ragged: data[0] is a list of 2, but data[1] is a list of 1"),
        ([[1, 2], [3, [4]]], {}, "data[1][1] is a list of 1"),
        ([[1, "2"]], {}, "data[0][1] needs a number"),
        ([[0], [0.6]], {"dtype": "s64"}, "data[1][0]: s64 cannot hold 0.6"),
        (300, {"dtype": "u8"}, "data: u8 cannot hold 300: it holds the whole numbers from 0 to 255"),
        ([-1], {"dtype": "u8"}, "u8 cannot hold -1"),
        ([2**31], {"dtype": "s32"}, "s32 cannot hold 2147483648"),
        ([2**63], {"dtype": "s64"}, "s64 cannot hold 9223372036854775808"),
        ([2.0**53], {"dtype": "s64"}, "may have lost digits"),
        (["NaN"], {"dtype": "s8"}, "s8 cannot hold"),
        (["-Infinity"], {"dtype": "s64"}, "s64 cannot hold"),
        ([True, 2], {"dtype": "bool"}, "bool cannot hold 2"),
        ([0.25], {"dtype": "bool"}, "bool cannot hold 0.25"),
        (["NaN", 1e39], {}, "data[1]: f32 cannot hold 1e+39"),
        (["Infinity", 10**400], {}, "data[1]: f32 cannot hold 1000"),
        ([65520], {"dtype": "f16"}, "its largest finite value is 65504"),
        (["Infinity"], {"dtype": "f8_e4m3"}, "f8_e4m3 cannot hold"),
        ([1, None], {}, "got None"),
        ([True], {}, "for the dtype bool"),
        ({"0": 1}, {}, "needs a number"),
        ([1, 2, 3], {"dims": [2, 2]}, "need 4 values, got 3"),
        ([[1, 2, 3], [4, 5, 6]], {"dims": [3, 2]}, "nested as [2, 3]"),
        (None, {"dims": [2]}, "data is required"),
        (json.loads("[" * 13 + "]" * 13), {}, "more than 12 deep"),
        ([], {"dims": [2**59, 2**59, 0]}, "2^59"),
    ],
)
def test_bad_data_is_refused_by_name(client, sent, desc, words):
    refused(client.compute(inputs=[tensor("x", sent, **desc)]), 422, "invalid_arguments", "inputs[0]", words)


def test_a_literal_that_overflows_is_not_taken_for_infinity(client):
    text = '{"inputs": [{"name": "x", "data": [Infinity, -Infinity, %s]}], "fetch": ["x"]}'
    assert data(client.post(COMPUTE, content=text % "NaN")) == [["Infinity", "-Infinity", "NaN"]]
    refused(client.post(COMPUTE, content=text % "-1e999"), 422, "invalid_arguments", "data[2]: the number is too large")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "line 1"),
        (b'{"fetch": [],}', "column"),
        (b"\xff\xfa\x00\x80\x81", "cannot be read"),
        (b'{"ops": [], "ops": []}', "'ops' more than once"),
        (b"9" * 5000, "digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("path", [COMPUTE, "/v1/primitives?engine=cpu"])
def test_unreadable_json(client, path, text, words):
    refused(client.post(path, content=text), 400, "malformed_request", words)


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ([], "a request is an object"),
        ({"input": []}, "input: unknown field"),
        ({"wait": False}, "needs a session"),
        ({"wait": False, "fetch": ["x"]}, "no fetch"),
        ({"inputs": [tensor("x", 1), tensor("x", 2)]}, "2 times"),
        ({"inputs": [{"name": "x", "dims": [math.nan]}]}, "inputs[0].dims[0]"),
        ({"inputs": [tensor("\ud800", 1)]}, "inputs[0].name"),
        ({"ops": [{"primitive": {"kind": "\ud800"}, "args": {}}]}, "ops[0].primitive"),
    ],
)
def test_invalid_requests(client, request_, words):
    refused(client.post(COMPUTE, content=json.dumps(request_)), 422, "invalid_arguments", words)


def test_an_error_names_its_op_argument_rule_and_values(client):
    prelu = {"primitive": {"kind": "prelu"}, "args": {"src": "x", "weights": "w", "dst": "y"}}
    answer = client.compute(inputs=[tensor("x", [[1, 2]]), tensor("w", [[1, 2, 3]])], ops=[linear("x", "x"), prelu])
    detail = "ops[1].args.weights: prelu needs dims that broadcast to [1, 2], got [1, 3]"
    assert answer.json() == {
        "status": 422,
        "code": "invalid_arguments",
        "detail": detail,
        "op": 1,
        "argument": "weights",
    }


def test_nesting_at_any_depth_is_a_client_error(client):
    for depth in (*range(50, 70), 1000, 100_000):
        text = '{"ops": [{"args": {}, "primitive": {"kind": "softmax", "axis": %s}}]}' % ("[" * depth + "]" * depth)
        assert client.post(COMPUTE, content=text).status_code == (422 if depth <= 60 else 413)


ODD_VALUES = [None, True, -1, 0, 2**59, 10**400, 0.5, math.nan, math.inf, "", "any", "\ud800", "\0", "x", "bf16"]
ODD_KEYS = ["\ud800", "", "self", "kind", "dims", "format", "strides", "dst", "post_ops", "data"]
ODD = st.recursive(
    st.sampled_from(ODD_VALUES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(ODD_KEYS), inner, max_size=2),
    max_leaves=4,
)


def _damaged(value, draw):
    if not isinstance(value, dict | list) or not value or not draw(st.integers(0, 9)):
        return draw(ODD)
    if isinstance(value, list):
        return [_damaged(value[0], draw), *value[1:]]
    key = draw(st.sampled_from([*value] * 4 + [draw(st.sampled_from(ODD_KEYS))]))
    return value | {key: _damaged(value.get(key), draw)}


@settings(max_examples=400)
@given(st.data(), st.booleans())
def test_damaged_requests_never_fail_the_server(client, drawn, is_binary):
    request = _damaged(EXAMPLE | {"fetch": [{"name": "y", "dtype": "f16", "format": "ba"}]}, drawn.draw)
    text = json.dumps(request)
    response = client.post(COMPUTE, content=text, headers={JSON_LENGTH: str(len(text))} if is_binary else {})
    assert response.status_code < 500, response.text
    json.dumps(response.json(), ensure_ascii=False, allow_nan=False).encode()
