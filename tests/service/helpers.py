"""Plain HTTP, without the SDK: these tests are about what is on the wire."""

import contextlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import time
from http.client import HTTPResponse

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

BINARY = "application/x-tensorwire"
NPY = "application/x-npy"
RAW = "application/octet-stream"
JSON_LENGTH = "Inference-Header-Content-Length"


class Client(httpx.Client):
    def __init__(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=url, headers=headers, timeout=120, trust_env=False, verify=False)

    def session(self, engine="cpu", **options):
        return Session(self, ok(self.post("/v1/sessions", json={"engine": engine, **options}), 201)["id"])

    def compute(self, engine="cpu", **request):
        return self.post("/v1/compute", params={"engine": engine}, json=request)

    def metric(self, name):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def used_bytes(self):
        return self.metric("tensorwire_memory_used_bytes")

    def start(self, method, path, headers=(), body=b""):
        """Sends a request as far as `body`, on a socket of its own."""
        connection = socket.create_connection((self.base_url.host, self.base_url.port), timeout=20)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        headers = {"Host": "localhost", "Authorization": self.headers.get("Authorization", ""), **dict(headers)}
        lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode("latin-1") + body)
        return connection


class Session:
    def __init__(self, client, id):
        self.client = client
        self.id = id
        self.path = f"/v1/sessions/{id}"
        self.execute_path = f"{self.path}/streams/default/execute"

    def __call__(self, method, path="", **options):
        return self.client.request(method, self.path + path, **options)

    def execute(self, stream="default", sequence=None, deadline=None, **request):
        stated = {"Tensorwire-Sequence": sequence, "Tensorwire-Deadline": deadline}
        headers = {name: str(value) for name, value in stated.items() if value is not None}
        return self("POST", f"/streams/{stream}/execute", json=request, headers=headers)

    def send(self, name, content, media_type, **query):
        headers = {"Content-Type": media_type} if media_type else {}
        return self("PUT", f"/tensors/{name}", content=content, headers=headers, params=query)

    def put(self, name, values, **query):
        return ok(self.send(name, npy(values), NPY, **query))

    def fetch(self, name, media_type, **query):
        return self("GET", f"/tensors/{name}", headers={"Accept": media_type}, params=query)

    def get(self, name, **query):
        response = self.fetch(name, NPY, **query)
        assert response.status_code == 200, response.text
        return np.load(io.BytesIO(response.content))

    def names(self):
        return {tensor["name"] for tensor in ok(self("GET", "/tensors"))["tensors"]}


def npy(values, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(values, np.float32) if isinstance(values, list) else values, version)
    return file.getvalue()


def framed(request, *tensors):
    """The body and headers of the binary form."""
    text = json.dumps(request).encode()
    headers = {"Content-Type": BINARY, "Accept": BINARY, JSON_LENGTH: str(len(text))}
    return b"".join([text, *map(bytes, tensors)]), headers


def unframed(response):
    """Each output of an answer in the binary form, with its bytes."""
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"] == BINARY
    body = io.BytesIO(response.content)
    outputs = json.loads(body.read(int(response.headers[JSON_LENGTH])))["outputs"]
    pairs = [(output, body.read(output["size_bytes"])) for output in outputs]
    assert [len(raw) for _, raw in pairs] == [output["size_bytes"] for output in outputs]
    assert not body.read()
    return pairs


def answer_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def ok(response, status=None):
    assert response.status_code == status if status else response.is_success, response.text
    return response.json() if response.content else None


def data(response):
    return [output["data"] for output in ok(response, 200)["outputs"]]


def refused(response, status, code, *words):
    assert response.headers["Content-Type"] == "application/problem+json", response.text
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code), problem
    assert all(word in problem["detail"] for word in words), problem
    return problem


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


@contextlib.contextmanager
def served(*options, prelude="", stderr=None):
    """`tensorwire serve` in a process of its own, which runs `prelude` first. Yields it, with its `url`."""
    script = f"{prelude}\nfrom tensorwire._cli import main; main()"
    command = [sys.executable, "-c", script, "serve", *map(str, options)]
    environment = os.environ | {"OCL_ICD_VENDORS": "/nonexistent", "OCL_ICD_FILENAMES": ""}  # it starts sooner
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=environment) as process:
        try:
            process.url = re.search(r"http://\S+", process.stdout.readline())[0]
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def served_as_peers(count, *options):
    """Yields servers in processes of their own, each of which lists them all as its peers."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:  # it never listens, so a server can share its port, but no other test is given that
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        ports = [own.getsockname()[1] for own in holders]
        peers = [word for port in ports for word in ("--peer", f"127.0.0.1:{port}")]
        yield [stack.enter_context(served("--port", port, "--no-state-dir", *peers, *options)) for port in ports]


def tensor(name, values, **desc):
    return {"name": name, "data": values, **desc}


def linear(src, dst, alpha=1, beta=0):
    primitive = {"kind": "eltwise", "algorithm": "linear", "alpha": alpha, "beta": beta}
    return {"primitive": primitive, "args": {"src": src, "dst": dst}}


def loss(src, labels, dst):
    return {"primitive": {"kind": "cross_entropy"}, "args": {"src": src, "labels": labels, "dst": dst}}


FAILING = {
    "inputs": [tensor("logits", [[1, 2]]), tensor("labels", [7], dtype="s64")],
    "ops": [loss("logits", "labels", "loss")],
}
"""A request that is accepted and then fails."""
