"""Concurrent clients of a MiniLM-sized model, each sending one text of ragged length after another.

The batched model is a Triton repository with `dynamic_batching` and no padding settings. The target on a GPU is 3,000
requests a second, with a 99th percentile under 25 ms, for 16 to 64 clients. The server's event loop is one thread, so
its CPU time for a request bounds the rate. Each client is a process, whose CPU time is listed too.

python -m benchmarks.serving --engine gpu
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import json
import multiprocessing
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx
import numpy as np
import psutil

from .encoder import Encoder
from .overheads import server

PADDED_LENGTHS = (16, 24, 32, 48, 64, 96, 128)
SHORTEST = 8
TEXTS = 64
CHECKED_TEXTS = 8  # against float64; the others against their first answers, which are unbatched
INPUTS = ("input_ids", "attention_mask")
JSON_LENGTH = "inference-header-content-length"
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}
COLUMNS = (
    "Batching", "Protocol", "Clients", "Requests a second", "Median", "99th percentile", "Mean batch",
    "A batch runs for", "Server's CPU a request", "Its event loop's", "Client's", "Error",
)  # fmt: skip

Ask = Callable[[int], np.ndarray]
"""Sends the text of this number, and gives its answer."""


class Row(NamedTuple):
    model: str
    protocol: str
    clients: int


class Server(NamedTuple):
    url: str
    grpc_address: str
    pid: int
    headers: dict[str, str]


class Tally(NamedTuple):
    latencies: list[float]
    answers: dict[int, np.ndarray]
    """The last one for each text."""
    cpu_seconds: float


def texts() -> list[np.ndarray]:
    random = np.random.default_rng(0)
    sizes = random.integers(SHORTEST, PADDED_LENGTHS[-1] + 1, TEXTS)
    return [random.integers(Encoder.words, size=size) for size in sizes]


def by_rest(where: Server, model: str) -> Ask:
    """On a plain socket, since an HTTP library would take as much time as the server."""

    def request(ids: np.ndarray) -> bytes:
        described = {"shape": [1, len(ids)], "datatype": "INT64", "parameters": {"binary_data_size": ids.nbytes}}
        inputs = [{"name": name, **described} for name in INPUTS]
        text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        body = text + ids.tobytes() + np.ones_like(ids).tobytes()
        headers = where.headers | {"host": url.netloc, "content-length": len(body), JSON_LENGTH: len(text)}
        lines = [f"POST /v2/models/{model}/infer HTTP/1.1", *(f"{name}: {own}" for name, own in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + body

    url = urlsplit(where.url)
    connection, requests = socket.create_connection((url.hostname, url.port)), list(map(request, texts()))
    received = connection.makefile("rb")

    def ask(index: int) -> np.ndarray:
        connection.sendall(requests[index])
        status = received.readline()
        assert status, "the server has closed the connection"
        headers = dict(line.decode().split(": ", 1) for line in iter(received.readline, b"\r\n"))
        body = received.read(int(headers["content-length"]))
        assert b" 200 " in status, body
        return np.frombuffer(body, np.float32, offset=int(headers[JSON_LENGTH]))

    return ask


def by_grpc(where: Server, model: str) -> Ask:
    import grpc

    from tensorwire_service.rpc.schema import CLASSES

    def request(ids: np.ndarray) -> bytes:
        inputs = [{"name": name, "shape": [1, len(ids)], "datatype": "INT64"} for name in INPUTS]
        raw = [ids.tobytes(), np.ones_like(ids).tobytes()]
        return CLASSES["InferRequest"](model_name=model, inputs=inputs, raw_input_contents=raw).SerializeToString()

    channel = grpc.insecure_channel(where.grpc_address, [("grpc.enable_http_proxy", 0)])
    method, parse = "/inference.GRPCInferenceService/ModelInfer", CLASSES["InferResponse"].FromString
    infer = partial(channel.unary_unary(method, response_deserializer=parse), metadata=[*where.headers.items()])
    requests = list(map(request, texts()))
    return lambda index: np.frombuffer(infer(requests[index]).raw_output_contents[0], np.float32)


PROTOCOLS = {"REST": by_rest, "gRPC": by_grpc}


def client(where: Server, row: Row, start: float, end: float, seed: int) -> Tally:
    """Sends one request after another until `end`, and counts those that end after `start`."""
    ask, latencies, answers = PROTOCOLS[row.protocol](where, row.model), [], {}
    began = time.process_time()
    for index in itertools.cycle(np.random.default_rng(seed).integers(TEXTS, size=4096).tolist()):
        if (sent := time.time()) >= end:
            break
        answers[index] = ask(index)
        if start <= (received := time.time()) < end:
            latencies.append(received - sent)
    return Tally(latencies, answers, time.process_time() - began)


def write_models(folder: Path, encoder: Encoder, options: argparse.Namespace) -> None:
    """Every shape is compiled before the clock starts."""
    (folder / "off.onnx").write_bytes(encoder.model().SerializeToString())
    (folder / "on/1").mkdir(parents=True)
    (folder / "on/1/model.onnx").hardlink_to(folder / "off.onnx")
    precision = "" if options.dtype == "f32" else f'compute_dtype = "{options.dtype}"\n'
    common = f'engine = "{options.engine}"\n{precision}'
    padding = f'[padding]\naxis = "sequence"\nlengths = {list(PADDED_LENGTHS)}'
    (folder / "off.toml").write_text(f"{common}warm_up = true\n{padding}")
    (folder / "on/config.toml").write_text(common)
    lines = [f"max_batch_size: {options.max_batch_size}", "dynamic_batching {}"]
    sizes = {min(2**power, options.max_batch_size) for power in range(options.max_batch_size.bit_length() + 1)}
    for rows, length in itertools.product(sizes, PADDED_LENGTHS):
        inputs = " ".join(f'inputs {{ key: "{name}" value {{ dims: {length} }} }}' for name in INPUTS)
        lines.append(f"model_warmup {{ batch_size: {rows} {inputs} }}")
    (folder / "on/config.pbtxt").write_text("\n".join(lines))


def largest_error(tallies: list[Tally], expected: dict[int, np.ndarray]) -> float:
    """Relative to each answer's largest element. The first answer for a text that has none becomes its expected one."""
    errors = []
    for index, answer in (pair for tally in tallies for pair in tally.answers.items()):
        wanted = expected.setdefault(index, answer).ravel()
        errors.append(np.abs(answer - wanted).max() / np.abs(wanted).max())
    return float(np.max(errors))


def work_so_far(where: Server, model: str) -> np.ndarray:
    """The model's rows, its batches and their seconds in the engine, and the CPU seconds of the server and its loop."""
    response = httpx.get(f"{where.url}/v2/models/{model}/stats", headers=where.headers, trust_env=False)
    (counts,) = response.raise_for_status().json()["model_stats"]
    running = sum(own["compute_infer"]["ns"] for own in counts["batch_stats"]) / 1e9
    process = psutil.Process(where.pid)
    cpu_seconds = sum(process.cpu_times()[:2]), sum(process.threads()[0][1:])
    return np.array([counts["inference_count"], counts["execution_count"], running, *cpu_seconds])


def measure(
    pool: Executor, where: Server, row: Row, expected: dict[int, np.ndarray], options: argparse.Namespace
) -> None:
    before, start = work_so_far(where, row.model), time.time() + max(options.seconds / 3, 2)
    tallies = list(pool.map(partial(client, where, row, start, start + options.seconds), range(row.clients)))
    error = largest_error(tallies, expected)
    assert error < TOLERANCES[options.dtype], f"in {row}, an answer is off by {error:.1e}"
    requests, batches, running, *cpu_seconds = work_so_far(where, row.model) - before
    milliseconds = np.concatenate([tally.latencies for tally in tallies]) * 1e3
    figures = [
        f"{len(milliseconds) / options.seconds:,.0f}",
        *(f"{own:.1f} ms" for own in np.percentile(milliseconds, [50, 99])),
        f"{requests / batches:.1f}",
        f"{running / batches * 1e3:.1f} ms",
        *(f"{own / requests * 1e6:,.0f} µs" for own in (*cpu_seconds, sum(tally.cpu_seconds for tally in tallies))),
        f"{error:.0e}",
    ]
    print("| " + " | ".join(map(str, (*row, *figures))) + " |", flush=True)


def get_ready(protocols: list[str], everyone: Barrier) -> None:
    if "gRPC" in protocols:
        for module in ("grpc", "tensorwire_service.rpc.schema"):
            importlib.import_module(module)
    everyone.wait()


def started_clients(options: argparse.Namespace) -> Executor:
    """A process for each client. All have done their imports, so none starts late or takes a core from the server."""
    context, count = multiprocessing.get_context("spawn"), max(options.clients)
    pool = ProcessPoolExecutor(count, context, get_ready, (options.protocols, context.Barrier(count)))
    list(pool.map(int, range(count)))
    return pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--dtype", default="f32", choices=TOLERANCES)
    parser.add_argument("--clients", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--protocols", nargs="+", default=list(PROTOCOLS), choices=PROTOCOLS)
    parser.add_argument("--max-batch-size", type=int, default=32)
    parser.add_argument("--layers", type=int, default=Encoder.layers, help="0 leaves little but the server's own work")
    parser.add_argument("--seconds", type=float, default=3, help="measured, for each row")
    options = parser.parse_args()
    rows = [Row("on", *own) for own in itertools.product(options.protocols, options.clients)]
    encoder = Encoder(layers=options.layers)
    token = os.environ["TENSORWIRE_TOKEN"] = secrets.token_urlsafe()
    with socket.create_server(("127.0.0.1", 0)) as free:
        grpc_port = free.getsockname()[1]
    grpc_options = ["--grpc-port", str(grpc_port)] * ("gRPC" in options.protocols)
    with tempfile.TemporaryDirectory() as folder, started_clients(options) as pool:
        write_models(Path(folder), encoder, options)
        loading = time.perf_counter()
        with server("--models", folder, *grpc_options) as (url, pid):
            print(f"The server loaded and built its models in {time.perf_counter() - loading:.1f} s.\n")
            where = Server(url, f"127.0.0.1:{grpc_port}", pid, {"authorization": f"Bearer {token}"})
            expected = dict(enumerate(map(encoder.reference, texts()[:CHECKED_TEXTS])))
            print(f"| {' | '.join(COLUMNS)} |\n|---|---|" + "--:|" * (len(COLUMNS) - 2))
            for row in (rows[0]._replace(model="off"), *rows):
                measure(pool, where, row, expected, options)


if __name__ == "__main__":
    main()
