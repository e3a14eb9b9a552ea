"""One tensor at a time, in each form."""

import ml_dtypes
import numpy as np
import pytest

from ..helpers import NPY, RAW, eventually, npy, ok, refused

JSON = "application/json"
VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_put_list_get_and_delete(session):
    described = {"name": "x", "dims": [2, 3, 4], "dtype": "bf16", "format": "aBc8b"}
    assert ok(session.send("x", npy(VALUES), NPY), 201)["format"] == "abc"
    assert ok(session.send("x", npy(VALUES), NPY, dtype="bf16", format="nCw8c"), 200) == described | {"size_bytes": 128}
    assert ok(session("GET", "/tensors")) == {"tensors": [described | {"size_bytes": 128}]}
    assert ok(session("GET", "/tensors/x")) == described | {"data": VALUES.tolist()}
    ok(session("DELETE", "/tensors/x"), 204)
    for method in ("GET", "DELETE"):
        refused(session(method, "/tensors/x"), 404, "tensor_not_found", "'x'")


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (VALUES, "f32"),
        (VALUES.T, "f32"),
        (VALUES.astype(">f4"), "f32"),
        (VALUES.astype(">f8").T, "f32"),
        (VALUES.astype("f2"), "f16"),
        (VALUES.astype(">i2"), "s32"),
        (VALUES.T > 5, "bool"),
        (np.array([[2**63 - 1, -(2**63)], [2**53 + 1, 0]]).T, "s64"),
        (np.array(2.5), "f32"),
        (np.empty((0, 3)), "f32"),
        (np.empty((2**40, 0), np.uint8), "u8"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.dtype.str}{value.shape}",
)
def test_npy_files_keep_their_values(session, values, dtype):
    stored = session.put("x", values)
    assert (stored["dtype"], stored["format"]) == (dtype, "abc"[: values.ndim])
    got = session.get("x")
    assert got.shape == values.shape
    assert got.tobytes() == values.astype(got.dtype).tobytes()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(cpu_session, version):
    ok(cpu_session.send("x", npy(VALUES, version), NPY))
    assert cpu_session.get("x").tolist() == VALUES.tolist()


@pytest.mark.parametrize("sent", ["<f4", ">f8"])
def test_tensors_of_many_pieces(session, sent):
    values = np.arange(9_000_001, dtype=np.float32)
    session.put("x", values.astype(sent))
    assert session.fetch("x", RAW).content == values.tobytes()
    assert np.array_equal(session.get("x", dtype="bf16"), values.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_bytes_are_as_in_memory_and_files_in_logical_order(session):
    physical = VALUES.transpose(0, 2, 1).tobytes()
    ok(session.send("x", physical, RAW, dims="2,3,4", format="nwc"))
    assert session.get("x").tolist() == VALUES.tolist()
    assert session.fetch("x", RAW).content == physical
    assert session.fetch("x", RAW, format="abc", dtype="u8").content == bytes(range(24))
    session.put("gaps", [[1, 2], [3, 4]], strides="3,1", dtype="u8")
    assert session.fetch("gaps", RAW).content == bytes([1, 2, 0, 3, 4, 0])
    ok(session.send("scalar", b"\7", RAW, dims="", dtype="uint8"))
    assert ok(session("GET", "/tensors/scalar"))["data"] == 7


def test_a_json_answer_can_be_put_back(cpu_session):
    ok(cpu_session("PUT", "/tensors/x", json=[1, 2, 3, 4], params={"dims": "2,2", "dtype": "s8", "format": "ba"}))
    answer = ok(cpu_session("GET", "/tensors/x"))
    assert answer["data"] == [[1, 2], [3, 4]]
    ok(cpu_session("PUT", "/tensors/y", json=answer))
    assert cpu_session.fetch("y", RAW).content == bytes([1, 3, 2, 4])
    refused(cpu_session("PUT", "/tensors/y?dtype=f32", json=answer), 422, "invalid_arguments", "dtype")


@pytest.mark.parametrize("media_type", [None, "application/x-www-form-urlencoded"])
def test_an_unstated_type_is_taken_where_it_is_plain(cpu_session, media_type):
    for content in (b"[1, 2]", npy([1, 2])):
        assert ok(cpu_session.send("x", content, media_type))["dims"] == [2]
    refused(cpu_session.send("x", b"1234", media_type, dims="1"), 415, "unsupported_media_type", "Content-Type")


def _file(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header


def _claiming(shape, descr="<f4"):
    return _file(repr({"descr": descr, "fortran_order": False, "shape": shape}).encode())


@pytest.mark.parametrize(
    ("content", "media_type", "query", "status", "words"),
    [
        (npy(VALUES.astype(ml_dtypes.bfloat16)), NPY, {"dtype": "bf16"}, 422, "bf16"),
        (npy(np.array([{}], object)), NPY, {}, 422, "object"),
        (npy(VALUES.astype(complex)), NPY, {}, 422, "complex"),
        (npy(np.array(["a"])), NPY, {}, 422, "real numbers"),
        (npy(np.zeros((1,) * 13)), NPY, {}, 422, "rank 13"),
        (npy([1, 0.6]), NPY, {"dtype": "s64"}, 422, "s64 cannot hold 0.6"),
        (npy([300]), NPY, {"dtype": "u8"}, 422, "u8 cannot hold 300"),
        (npy(np.array([2**63], np.uint64)), NPY, {}, 422, "s64 cannot hold"),
        (npy(np.array([1e300], ">f8")), NPY, {}, 422, "f32 cannot hold 1e+300"),
        (npy(VALUES), NPY, {"dims": "24"}, 422, "(2, 3, 4)"),
        (npy(VALUES), NPY, {"format": "nchw"}, 422, "4 axes"),
        (npy(VALUES), NPY, {"strides": f"{2**50},4,1"}, 413, "max-tensor-bytes"),
        (npy(VALUES)[:-1], NPY, {}, 400, "95 bytes"),
        (npy(VALUES) + b"!", NPY, {}, 400, "97 bytes"),
        (npy(VALUES)[:40], NPY, {}, 400, "header"),
        (b"PK\3\4", NPY, {}, 400, "no .npy file"),
        (b"\x93NUMPY\4\0", NPY, {}, 400, "version 4.0"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", NPY, {}, 400, "4,294,967,295"),
        (_file(b"{'descr': (" * 400), NPY, {}, 400, "cannot be read"),
        (_claiming((-1,)), NPY, {}, 422, "negative"),
        (_claiming((2**40,)), NPY, {}, 413, "max-tensor-bytes"),
        (_claiming((2**70, 0)), NPY, {}, 422, "2^59"),
        (bytes(8), RAW, {}, 422, "dims"),
        (bytes(8), RAW, {"dims": "3"}, 400, "needs 12"),
        (bytes(8), RAW, {"dims": "2x1"}, 422, "dims[0]"),
        (bytes(8), RAW, {"dims": "-2"}, 422, "dims[0]"),
        (bytes(8), RAW, {"dims": "2", "dtype": "f128"}, 422, "f128"),
        (bytes(8), RAW, {"dims": "2", "format": "any"}, 422, "any"),
        (bytes(8), RAW, {"dims": "2", "type": "s32"}, 422, "'type'"),
        (bytes(8), RAW, {"dims": "2", "dtype": ["s32", "f32"]}, 422, "'dtype'"),
        (b'{"dims": [2], "data": null}', JSON, {}, 422, "data is required"),
        (b"1,2", "text/csv", {}, 415, "text/csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_uploads_are_refused_and_change_nothing(cpu_session, content, media_type, query, status, words):
    cpu_session.put("x", [5])
    codes = {400: "malformed_request", 413: "limit_exceeded", 415: "unsupported_media_type", 422: "invalid_arguments"}
    refused(cpu_session.send("x", content, media_type, **query), status, codes[status], words)
    assert cpu_session.get("x").tolist() == [5]


@pytest.mark.parametrize("name", ["-x", "__metadata__", "a" * 256, "é", "a%20b", "%ff"])
def test_bad_names(cpu_session, name):
    refused(cpu_session.send(name, npy([1]), NPY), 422, "invalid_arguments", "a name is")


def test_a_reorder_that_does_not_fit_leaves_the_old_tensor(client_of):
    session = client_of(memory_limit="3MiB").session()
    session.put("x", [5])
    refused(session.send("x", npy(np.zeros((512, 1024), np.float32)), NPY, format="ba"), 507, "out_of_memory")
    assert session.get("x").tolist() == [5]


@pytest.mark.parametrize(
    ("accept", "answered"),
    [("*/*", JSON), (f"*/*, {NPY}", NPY), (f"{NPY};q=0.5, {RAW}", RAW), (f"text/html, {JSON};q=x, */*;q=.8", NPY)],
)
def test_accept_chooses_the_form(cpu_session, accept, answered):
    cpu_session.put("x", [1])
    assert cpu_session.fetch("x", accept).headers["Content-Type"] == answered
    refused(cpu_session.fetch("x", "text/csv"), 415, "unsupported_media_type", "Accept")


def test_a_download_that_is_abandoned_lets_go_of_its_tensor(client, session):
    session.put("x", np.zeros(2**23, np.float32))
    with client.start("GET", f"{session.path}/tensors/x", {"Accept": NPY}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        ok(session("DELETE", "/tensors/x"), 204)
        assert client.used_bytes() == 2**25
    eventually(lambda: client.used_bytes() == 0)
