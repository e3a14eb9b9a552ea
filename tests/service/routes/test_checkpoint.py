"""The checkpoint routes, against the safetensors library."""

import json
import socket

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load, save

from tensorwire_engine.runtime.session import Session

from ..helpers import FAILING, RAW, answer_on, eventually, linear, ok, refused

X = np.arange(2 * 5 * 3 * 2, dtype=np.float32).reshape(2, 5, 3, 2)
ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def file_of(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def put(session, content):
    return session("PUT", "/checkpoint", content=content)


def saved(response):
    assert response.status_code == 200, response.text
    return load(response.content)


@pytest.mark.parametrize("layout", [{}, {"format": "nhwc"}, {"format": "nChw8c"}, {"strides": "80,1,20,6"}])
def test_a_file_is_in_logical_order_and_a_tensor_keeps_its_layout(session, layout):
    before = session.put("x", X, **layout)
    assert_array_equal(saved(session("GET", "/checkpoint"))["x"], X, strict=True)
    assert ok(put(session, save({"x": -X}, {"step": "3"}))) == {"tensors": [before], "metadata": {"step": "3"}}
    assert_array_equal(session.get("x"), -X)
    assert ok(put(session, save({"x": X[:1]})))["tensors"][0]["format"] == "abcd"


def test_tensors_of_many_pieces_and_of_none(session):
    wide = np.random.default_rng(0).normal(size=(700, 500))
    tensors = {"wide": wide, "plain": wide.astype("f4"), "empty": np.empty((0, 3), "f4"), "scalar": np.array(7)}
    session.put("wide", np.zeros(wide.shape, "f4"), format="ba")
    ok(put(session, save(tensors)))
    got = saved(session("GET", "/checkpoint"))
    assert got.keys() == tensors.keys()
    for name, values in (tensors | {"wide": wide.astype("f4")}).items():
        assert_array_equal(got[name], values, strict=True)


def test_names_are_chosen(cpu_session):
    assert saved(cpu_session("GET", "/checkpoint")) == {}
    for name in ("a", "b", "c", "_tw.temporary"):
        cpu_session.put(name, [ord(name[0])])
    assert saved(cpu_session("GET", "/checkpoint")).keys() == {"a", "b", "c"}
    assert saved(cpu_session("GET", "/checkpoint?names=a,c")) == {"a": 97, "c": 99}
    assert saved(cpu_session("GET", "/checkpoint?names=")) == {}
    assert saved(cpu_session("POST", "/checkpoint", json={"tensors": {"é/1": "b", "a": "b"}})) == {"é/1": 98, "a": 98}
    refused(cpu_session("GET", "/checkpoint?names=a,d"), 404, "tensor_not_found", "'d'")
    refused(cpu_session("GET", "/checkpoint?names=a,,b"), 422, "invalid_arguments", "a name")
    for wrong in ({"tensors": {"__metadata__": "a"}}, {"metadata": {"step": 1}}, {"names": ["a"]}, []):
        refused(cpu_session("POST", "/checkpoint", json=wrong), 422, "invalid_arguments")


def test_a_name_that_comes_while_all_are_listed_is_saved(cpu_session, monkeypatch):
    cpu_session.put("a", [1])
    cpu_session.put("late", [2])
    listings, tensors = [lambda session: {"a": session.desc("a")}], Session.tensors
    monkeypatch.setattr(Session, "tensors", lambda session: (listings.pop() if listings else tensors)(session))
    assert saved(cpu_session("GET", "/checkpoint")) == {"a": 1, "late": 2}


def test_an_invalid_tensor_is_not_saved(cpu_session):
    refused(cpu_session.execute(**FAILING), 422, "index_out_of_range")
    refused(cpu_session("GET", "/checkpoint"), 409, "tensor_invalid", "'loss'")


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"", 400, "ends in the middle"),
        (b"PK\3\4" + bytes(60), 400, "torch.save"),
        (b"some text, and no tensors", 400, "no safetensors file"),
        (file_of({"x": ENTRY})[:20], 400, "ends in the middle"),
        (file_of({"x": ENTRY})[:-1], 400, "needs 8"),
        (file_of({"x": ENTRY}) + b"!", 400, "needs 8"),
        (file_of(b"{nonsense"), 400, "cannot be read"),
        (file_of(b"[" * 5000), 400, "cannot be read"),
        (file_of(b'{"x": 1, "x": 2}'), 400, "'x' more than once"),
        (file_of(b'{"__metadata__": {"epoch": "\\ud800"}}'), 400, "surrogates"),
        (file_of([]), 400, "no object"),
        (file_of({"x": ENTRY, "y": ENTRY}), 400, "starts 'y' at 0"),
        (file_of({"x": ENTRY | {"data_offsets": [4, 12]}}, bytes(12)), 400, "starts 'x' at 4"),
        (file_of({"x": ENTRY | {"shape": [3]}}), 400, "agree for 'x'"),
        (file_of({"x": ENTRY | {"shape": [-1, -2]}}), 400, "agree for 'x'"),
        (file_of({"x": ENTRY, "__metadata__": {"step": 1}}), 400, "strings"),
        (file_of({"x": ENTRY, "__metadata__": {"tensorwire.version": "3"}}), 422, "newer tensorwire"),
        (file_of({"x": ENTRY, "__metadata__": {"tensorwire.version": "2"}}), 400, "does not match its checksum"),
        (file_of({"x": ENTRY | {"dtype": "C64", "shape": [1]}}), 422, "'x' is 'C64'"),
        (file_of({"x": ENTRY | {"shape": [2] + [1] * 12}}), 422, "'x' has rank 13"),
        (file_of({"a/b": ENTRY}), 422, "'a/b'"),
        (save({"x": np.zeros(2), "y": np.array([2**63], "u8")}), 422, "'y': s64 cannot hold 9223372036854775808"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_changes_nothing(cpu_session, content, status, words):
    cpu_session.put("x", [1, 2])
    refused(put(cpu_session, content), status, "malformed_request" if status == 400 else "invalid_arguments", words)
    assert cpu_session.names() == {"x"}
    assert cpu_session.get("x").tolist() == [1, 2]


def test_an_upload_that_breaks_off_changes_nothing(client, cpu_session):
    cpu_session.put("a", [1])
    used, content = client.used_bytes(), save({"a": X, "b": X})
    with client.start("PUT", f"{cpu_session.path}/checkpoint", {"Content-Length": len(content)}, content[:-1]):
        eventually(lambda: client.used_bytes() > used)
    refused(put(cpu_session, iter([content[:-1]])), 400, "malformed_request", "tensor 'b'")
    assert saved(cpu_session("GET", "/checkpoint")) == {"a": 1}


def test_limits_refuse_before_the_values_arrive(client_of):
    client = client_of(memory_limit=2**20, max_tensor_bytes=2**19, max_tensors=3, max_json_bytes=1000)
    session = client.session()
    for sizes, *problem in [
        ([2**20], 413, "limit_exceeded", "tensor-bytes"),
        ([1] * 4, 413, "limit_exceeded", "max-tensors"),
        ([2**19] * 3, 507, "out_of_memory"),
    ]:
        content = save({f"t{index}": np.zeros(size, "u1") for index, size in enumerate(sizes)})
        headers = {"Content-Length": len(content), "Content-Type": RAW}
        with client.start("PUT", f"{session.path}/checkpoint", headers, content[: -sum(sizes)]) as connection:
            refused(answer_on(connection), *problem)
    refused(put(session, file_of(b" " * 1001)), 413, "limit_exceeded", "json-bytes")
    assert not session.names()


def test_a_full_session_can_be_saved(client_of):
    session = client_of(memory_limit=3 * 2**19).session()
    values = np.arange(2**18, dtype="f4").reshape(512, 512)
    ok(session.send("x", values.tobytes(), RAW, dims="512,512", format="ba"))
    assert_array_equal(saved(session("GET", "/checkpoint"))["x"], values.T)


def test_a_slow_download_shows_one_moment(client, cpu_session):
    for name in "ab":
        cpu_session.put(name, np.ones(2**22, "f4"))
    with client.start("GET", f"{cpu_session.path}/checkpoint") as connection:
        connection.recv(1, socket.MSG_PEEK)
        ok(cpu_session.execute(ops=[linear(name, name, beta=1) for name in "ab"]))
        assert all((values == 1).all() for values in saved(answer_on(connection)).values())
