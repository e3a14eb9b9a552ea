"""No input gives a 500, a crash or a hang, or leaves memory in use. `TENSORWIRE_FUZZ=long` tries far more."""

import io
import json
import os
from collections import Counter, defaultdict
from random import Random

import numpy as np
import pytest
import safetensors.numpy

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.programs.kinds import KINDS
from tensorwire_service.api.openapi import examples_of

from .helpers import JSON_LENGTH, NPY, RAW, framed, linear, npy, ok, tensor
from .mutations import NUMBERS, format_tag, mutated_bytes, mutated_json, with_sizes_replaced

IS_LONG = os.environ.get("TENSORWIRE_FUZZ") == "long"
LIMITS = {"memory_limit": "256MiB", "max_cpu_work": 2**31, "max_json_bytes": "1MiB", "max_recurrent_steps": 64}
"""So that whatever is accepted is also quick."""
HANG_SECONDS = 60
COMPUTE = "/v1/compute?engine=cpu"


@pytest.fixture(params=range(100 if IS_LONG else 1))
def random(request):
    return Random(request.param)


@pytest.fixture
def client(client_of, caplog):
    """Checks every answer. A test that had all of its input refused, or none, would have shown little."""

    def check(answer):
        answer.read()
        outcomes[answer.is_success] += 1
        assert answer.status_code < 500 or answer.status_code == 507, (answer.request.content[:2000], caplog.text)
        if not answer.is_success:
            assert answer.json()["status"] == answer.status_code and len(answer.content) < 4000

    outcomes = Counter()
    client = client_of(**LIMITS)
    client.timeout, client.event_hooks = HANG_SECONDS, {"response": [check]}
    yield client
    assert min(outcomes[True], outcomes[False]) > outcomes.total() / 50, outcomes


def test_fuzz_the_binary_form(client, random):
    inputs = [{"name": "x", "dims": [2, 3], "format": "aB4b"}, tensor("y", [1]), {"name": "z", "dims": [2]}]
    request = {"inputs": inputs, "ops": [linear("x", "x")], "fetch": ["x", {"name": "z", "dtype": "s8"}]}
    whole, headers = framed(request, bytes(40))
    for _ in range(200):
        text, values, slip = whole[:-40], random.randbytes(40), 0
        match random.randrange(4):
            case 0:
                slip = random.choice(NUMBERS)
            case 1:
                values = mutated_bytes(random, values)
            case _:
                text = mutated_bytes(random, text)
        pieces = [text, values]
        content = iter(pieces) if random.random() < 0.3 else b"".join(pieces)
        client.post(COMPUTE, content=content, headers=headers | {JSON_LENGTH: str(len(text) + slip)})


def test_fuzz_format_tags_and_strides(client, random):
    for _ in range(150):
        dims = [random.choice([0, 1, 2, 3, 3, 5, 5]) for _ in range(random.randrange(5))]
        layout = {"format": format_tag(random, len(dims))}
        if random.random() < 0.2:
            layout = {"strides": [random.choice(NUMBERS) for _ in dims]}
        values = np.arange(np.prod(dims, dtype=int)).reshape(dims).tolist()
        fetch = ["x", {"name": "x", "format": "abcd"[: len(dims)] or None}]
        answer = client.compute(inputs=[tensor("x", values, dims=dims, **layout)], fetch=fetch)
        assert not answer.is_success or [output["data"] for output in ok(answer)["outputs"]] == [values] * 2, layout


@pytest.fixture(scope="module")
def examples():
    """Each kind's request and descriptor, and the values that each key has in any of them."""
    spares = defaultdict(list)

    def gather(fields):
        for key, value in fields.items():
            spares[key].append(value)
        return fields

    pairs = [examples_of(kind) for kind in KINDS]
    json.loads(json.dumps([descriptor for _, descriptor in pairs]), object_hook=gather)
    spares["dtype"] += map(str, DType)
    spares["format"] += ["any", "ba", "acdb", "aB4b", "aBcd8b", "A2a"]
    spares["prop"] += ["forward_training", "backward", "backward_data", "backward_weights"]
    spares["post_ops"] += [[{"kind": "sum"}], [{"kind": "eltwise", "algorithm": "tanh"}], [{"kind": "prelu"}]]
    return pairs, dict(spares)


def test_fuzz_descriptors_and_run_those_that_build(client, random, examples):
    pairs, spares = examples
    for _, descriptor in pairs * 10:
        if random.random() < 0.4:
            descriptor = descriptor | {"prop": random.choice(spares["prop"][-4:])}
        if random.random() < 0.3:
            descriptor = with_sizes_replaced(random, descriptor)
        else:
            descriptor = mutated_json(random, descriptor, spares)
        answer = client.post("/v1/primitives?engine=cpu", content=json.dumps(descriptor))
        if answer.is_success and sum(arg["size_bytes"] for arg in ok(answer)["args"].values()) < 2**20:
            run_on_any_bytes(client, random, ok(answer))


def run_on_any_bytes(client, random, primitive):
    inputs, values = [], []
    for name, argument in primitive["args"].items():
        role, size = argument.pop("role"), argument.pop("size_bytes")
        if role != "output":
            inputs.append({"name": name, **argument})
            values.append(random.choice([bytes, random.randbytes])(size))
    names = list(primitive["args"])
    op = {"primitive": primitive["id"], "args": dict(zip(names, names, strict=True))}
    content, headers = framed({"inputs": inputs, "ops": [op], "fetch": names}, *values)
    client.post(COMPUTE, content=content, headers=headers)


def test_fuzz_requests(client, random, examples):
    pairs, spares = examples
    session = client.session()
    for request, _ in pairs * 4:
        if random.random() < 0.3:
            inputs = [entry["name"] for entry in request["inputs"]]
            program = {"kind": "program", "inputs": inputs, "ops": request["ops"], "outputs": request["fetch"]}
            program |= {"prop": "forward_training", "wrt": inputs[:1]} if random.random() < 0.5 else {}
            request = request | {"ops": [request["ops"][0] | {"primitive": program}], "profile": True}
        field = random.choice(["ops", "ops", "ops", "inputs", "fetch"])
        request = request | {field: mutated_json(random, request[field], spares)}
        client.post(session.execute_path, content=json.dumps(request))


def test_fuzz_npy_headers(client, random):
    session = client.session()
    for _ in range(200):
        array = np.arange(6).astype(random.choice(["<f4", ">f8", "i2", "u8", "?"])).reshape(2, 3)
        header, newline, values = npy(random.choice([array, array.T]), (1, 0))[10:].partition(b"\n")
        if random.random() < 0.3:  # well formed, and often true of the values
            descr = random.choice("<>|") + random.choice("fiiuubcO") + str(array.itemsize)
            shape = random.choice([(6,), (3, 2), (1, 6, 1), (random.choice(NUMBERS), 3)])
            header = b"%a" % {"descr": descr, "fortran_order": random.random() < 0.5, "shape": shape} + newline
        else:
            header = mutated_bytes(random, header.strip()) + newline
        file = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + values
        if random.random() < 0.3:
            file = mutated_bytes(random, npy(array, random.choice([(1, 0), (2, 0), (3, 0)])), within=128)
        if session.send("x", file, random.choice([NPY, None])).is_success and file.startswith(b"\x93"):
            stored = session.get("x")
            assert np.array_equal(stored, np.load(io.BytesIO(file)).astype(stored.dtype), equal_nan=True), file


def test_fuzz_safetensors_headers(client, random):
    session = client.session()
    tensors = {"w": np.ones((2, 3), np.float32), "b": np.arange(2.0), "empty": np.ones((0, 2), np.int16)}
    whole = safetensors.numpy.save(tensors, {"epoch": "1"})
    end = 8 + int.from_bytes(whole[:8], "little")
    spares = {"dtype": ["F32", "F64", "U64", "BF16", "BOOL", "C64", "F4"], "tensorwire.version": ["1", "2"]}
    for _ in range(200):
        header = mutated_bytes(random, whole[8:end])
        if random.random() < 0.6:
            header = json.dumps(mutated_json(random, json.loads(whole[8:end]), spares)).encode()
        file = len(header).to_bytes(8, "little") + header + whole[end:]
        if random.random() < 0.15:
            file = mutated_bytes(random, whole)
        if session("PUT", "/checkpoint", content=file, headers={"Content-Type": RAW}).is_success:
            session("GET", "/checkpoint").raise_for_status()
