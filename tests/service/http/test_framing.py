"""The binary form, and bodies that are not what their headers say."""

import gzip
import itertools
import math
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorwire_engine.core.dtypes import DType

from ..helpers import JSON_LENGTH, NPY, RAW, answer_on, framed, linear, npy, ok, refused, tensor, unframed

COMPUTE = "/v1/compute?engine=cpu"
BODY, HEADERS = framed({"inputs": [{"name": "x", "dims": [2]}], "fetch": ["x"]}, np.float32([1, 2]))


@st.composite
def inputs(draw):
    """An input's entry, the bytes that follow the JSON for it, and the bytes that it is in memory."""
    dims = draw(st.lists(st.integers(0, 5), max_size=3))
    if draw(st.integers(0, 3)) == 0:
        values = [draw(st.integers(0, 255)) for _ in range(math.prod(dims))]
        return {"dims": dims, "dtype": "u8", "data": values}, b"", bytes(values)
    entry, padded = {"dims": dims, "dtype": draw(st.sampled_from(DType))}, dims
    if dims and draw(st.booleans()):
        entry["format"], padded = "Abc"[: len(dims)] + "4a", [-(-dims[0] // 4) * 4, *dims[1:]]
    size = math.prod(padded) * entry["dtype"].itemsize
    raw = np.random.default_rng(draw(st.integers(0, 99))).bytes(size)
    return entry, raw, raw


def send_in_pieces(client, method, path, headers, body, cuts, is_chunked):
    framing = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": len(body)}
    with client.start(method, path, headers | framing) as connection:
        for start, end in itertools.pairwise(sorted({0, len(body), *(cut % len(body) for cut in cuts)})):
            connection.sendall(b"%x\r\n%s\r\n" % (end - start, body[start:end]) if is_chunked else body[start:end])
            time.sleep(0.001)  # so that the server sees this piece alone
        connection.sendall(b"0\r\n\r\n" if is_chunked else b"")
        return answer_on(connection)


CUTS = st.lists(st.integers(-200, 200), max_size=8)


@settings(max_examples=80)
@given(st.lists(inputs(), max_size=4), CUTS, st.booleans())
def test_tensors_come_back_whole_however_the_body_is_cut(client, engine_name, drawn, cuts, is_chunked):
    entries = [{"name": f"t{index}", **entry} for index, (entry, _, _) in enumerate(drawn)]
    request = {"inputs": entries, "fetch": [entry["name"] for entry in reversed(entries)]}
    body, headers = framed(request, *(sent for _, sent, _ in drawn))
    answer = send_in_pieces(client, "POST", f"/v1/compute?engine={engine_name}", headers, body, cuts, is_chunked)
    assert [raw for _, raw in unframed(answer)] == [stored for _, _, stored in reversed(drawn)]


@settings(max_examples=30)
@given(CUTS, st.booleans(), st.sampled_from([{}, {"Content-Type": NPY}]))
def test_a_npy_file_is_converted_however_it_is_cut(client, cpu_session, cuts, is_chunked, headers):
    values = np.arange(15, dtype=">f8").reshape(3, 5)
    ok(send_in_pieces(client, "PUT", f"{cpu_session.path}/tensors/x", headers, npy(values), [3, *cuts], is_chunked))
    assert cpu_session.get("x").tolist() == values.tolist()


def test_large_and_small_tensors_in_one_request(client, engine_name):
    large, small = np.arange(5_000_003, dtype=np.float32), np.float32([1, 2, 3])
    request = {
        "inputs": [
            {"name": "a", "dims": [3]},
            {"name": "b", "dims": large.shape},
            tensor("c", [4]),
            {"name": "d", "dims": [3]},
        ],
        "ops": [linear("b", "b", -1)],
        "fetch": ["d", "b", "c", {"name": "a", "dtype": "u8"}],
    }
    body, headers = framed(request, small, large, -small)
    outputs = unframed(client.post(f"/v1/compute?engine={engine_name}", content=body, headers=headers))
    expected = [-small, 0 - large, np.float32([4]), np.uint8([1, 2, 3])]
    assert all(
        np.array_equal(np.frombuffer(raw, want.dtype), want) for (_, raw), want in zip(outputs, expected, strict=True)
    )
    assert outputs[3][0] == {"name": "a", "dims": [3], "dtype": "u8", "format": "a", "size_bytes": 3}


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("body", [BODY[:-1], BODY[:-8], BODY[:10], BODY + b"\n"], ids=["short", "bare", "cut", "long"])
def test_missing_and_trailing_bytes(client, body, is_chunked):
    answer = client.post(COMPUTE, content=iter([body]) if is_chunked else body, headers=HEADERS)
    refused(answer, 400, "malformed_request", "the body")


@pytest.mark.parametrize("header", [JSON_LENGTH, "Tensorwire-Sequence"])
@pytest.mark.parametrize("value", [b"", b"-1", b"1.0", b"1_0", b"\xb2", b"9" * 5000])
def test_headers_that_are_no_numbers(client, cpu_session, header, value):
    answer = client.post(cpu_session.execute_path, content=BODY, headers=HEADERS | {header: value})
    refused(answer, 400, "malformed_request", header)


def test_the_binary_form_needs_the_length_of_its_json(client):
    headers = {"Content-Type": HEADERS["Content-Type"]}
    refused(client.post(COMPUTE, content=BODY, headers=headers), 400, "malformed_request", JSON_LENGTH)
    headers = {"Content-Type": RAW, JSON_LENGTH: HEADERS[JSON_LENGTH]}
    assert ok(client.post(COMPUTE, content=BODY, headers=headers))["outputs"][0]["data"] == [1, 2]


def test_foreign_types_and_encodings(client):
    refused(client.post(COMPUTE, content="<a/>", headers={"Content-Type": "text/xml"}), 415, "unsupported_media_type")
    answer = client.post(COMPUTE, content=gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"})
    refused(answer, 415, "unsupported_media_type", "gzip")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_request_for_http2_is_answered_in_http1(client, is_chunked):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    for size in (1, 2**18):
        values = np.arange(size, dtype=np.float32).tobytes()
        body, framing = framed({"inputs": [{"name": "x", "dims": [size]}], "fetch": ["x"]}, values)
        answer = client.post(COMPUTE, content=iter([body]) if is_chunked else body, headers=headers | framing)
        assert unframed(answer)[0][1] == values
    with client.start("POST", "/v1/sessions", headers | {"Content-Length": 17}, b'{"engine": "tpu"}') as connection:
        refused(answer_on(connection), 404, "engine_not_found", "tpu")


@pytest.mark.parametrize("length", ["abc", "-1", "9" * 30])
def test_a_content_length_that_is_not_http(client, length):
    with client.start("POST", COMPUTE, {"Content-Length": length}) as connection:
        refused(answer_on(connection), 400, "malformed_request", "Content-Length")


def test_a_client_that_sends_everything_before_it_reads_gets_its_refusal(cpu_session):
    refused(cpu_session.send("x", bytes(2**26), RAW, dims="3"), 400, "malformed_request", "needs 12")


def test_a_refused_body_is_drained_only_for_a_while(client, monkeypatch):
    monkeypatch.setattr("tensorwire_service.api.gate.DRAIN_SECONDS", 0.05)
    with client.start("POST", COMPUTE, {"Content-Length": 2**50}) as connection:
        refused(answer_on(connection), 413, "limit_exceeded", "--max-body-bytes")
        assert connection.recv(1) == b""


def test_a_client_that_asks_first_is_not_told_to_send_a_refused_body(client):
    with client.start("POST", COMPUTE, {"Content-Length": 2**50, "Expect": "100-continue"}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
