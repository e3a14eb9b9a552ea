"""Times real ONNX files on the CPU engine, through the embedded server, beside ONNX Runtime.

python -m benchmarks.onnx_models [--cpu-time] [NAME...]

The first run downloads about 900 MB from Hugging Face, and exports the other models with PyTorch.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime

import tensorwire as tw
from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.machine import usable_cores
from tensorwire_service.server import EmbeddedServer

from .cpu_runs import Clock, figures, heading, race, row
from .onnx_files import SAMPLES, distilgpt2, error_of

_DECODER = "distilgpt2"
_PROMPT, _TOKENS = 100, 60


def generate(step: Callable[[list[Any]], list[Any]], clock: Clock) -> Iterator[tuple[Array, float]]:
    """The logits and the seconds of each step of distilgpt2. The first step is the prompt."""
    ids, past = (
        np.random.default_rng(0).integers(50_000, size=(1, _PROMPT)),
        [np.zeros((1, 12, 0, 64), np.float32)] * 12,
    )
    for length in range(_PROMPT, _PROMPT + _TOKENS + 1):
        start = clock()
        logits, *past = step([ids, np.ones((1, length), np.int64), *past])
        logits = np.asarray(logits)
        yield logits, clock() - start
        ids = logits[:, -1:].argmax(-1)


def decoder_seconds(model: Any, peer: onnxruntime.InferenceSession, clock: Clock) -> tuple[float, float, float]:
    """Our first token's, and each side's median for a token."""
    ours = list(generate(lambda inputs: list(model(*inputs).values()), clock))
    theirs = list(generate(lambda inputs: peer.run(None, dict(zip(model.inputs, inputs, strict=True))), clock))
    check(_DECODER, [logits for logits, _ in ours], [logits for logits, _ in theirs], 1e-4)
    own, other = (statistics.median(seconds for _, seconds in steps[1:]) for steps in (ours, theirs))
    return ours[1][1], own, other


def check(name: str, ours: list[Array], theirs: list[Array], tolerance: float) -> None:
    if not (error := error_of(ours, theirs)) < tolerance:
        raise SystemExit(f"{name} is off by {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {', '.join([*SAMPLES, _DECODER])}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread, and processor time")
    options = parser.parse_args()
    if unknown := set(options.names) - {*SAMPLES, _DECODER}:
        parser.error(f"there is no model {min(unknown)}")
    threads, clock = (1, time.process_time) if options.cpu_time else (options.threads, time.perf_counter)
    settings, speeds = onnxruntime.SessionOptions(), []
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    os.environ["TENSORWIRE_CPU_THREADS"] = str(threads)
    with EmbeddedServer() as server, tw.connect(server.url, token=server.token, engine="cpu") as session:
        heading("Model", f"Our ms / ONNX Runtime {onnxruntime.__version__}'s, speed", "Our first call, s")
        for name in options.names or [*SAMPLES, _DECODER]:
            path, inputs, tolerance = (distilgpt2(), {}, 0) if name == _DECODER else SAMPLES[name]()
            model, peer = session.load_onnx(path), onnxruntime.InferenceSession(path, settings)

            def ours(model=model, inputs=inputs) -> list[Array]:
                return list(session.fetch(*model(inputs).values()))

            def theirs(peer=peer, inputs=inputs) -> list[Array]:
                return peer.run(None, inputs)

            if name == _DECODER:
                first, own, other = decoder_seconds(model, peer, clock)
            else:
                start, outputs, first = clock(), ours(), clock()
                check(name, outputs, theirs(), tolerance)
                first, (own, other) = first - start, race([ours, theirs], options.repeats, clock)
            row(name, figures(own, other), f"{first:.1f}")
            speeds.append(other / own)
    row("Geometric mean", f"{statistics.geometric_mean(speeds):.2f}×", "")


if __name__ == "__main__":
    main()
