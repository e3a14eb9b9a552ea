"""Times whole models on the CPU engine, through HTTP to another process, beside ONNX Runtime in this one.

python -m benchmarks.cpu_models
"""

from __future__ import annotations

import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

import tensorwire as tw
from tensorwire_engine.core.dtypes import Array

from .cpu_runs import figures, heading, race, row, timing_options
from .encoder import Encoder
from .overheads import server
from .resnet import ResNet50

_ERROR = 1e-4  # of the largest output


def models(folder: Path) -> Iterator[tuple[str, Path, dict[str, Array]]]:
    """Both have random weights."""
    random, resnet, minilm = np.random.default_rng(0), folder / "resnet.onnx", folder / "minilm.onnx"
    with warnings.catch_warnings(action="ignore"):  # the newer exporter needs another package
        example, batched = (torch.zeros(1, 3, 224, 224),), {"images": {0: "batch"}}
        torch.onnx.export(
            ResNet50().eval(), example, resnet, input_names=["images"], dynamic_axes=batched, dynamo=False
        )
    onnx.save(Encoder().model(), minilm)
    for batch in (1, 8):
        yield f"ResNet-50, batch {batch}", resnet, {"images": random.standard_normal((batch, 3, 224, 224), np.float32)}
    for batch in (1, 8):
        ids = random.integers(Encoder.words, size=(batch, 128))
        yield f"MiniLM, {batch} × 128 tokens", minilm, {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def processor_seconds(server_pid: int) -> float:
    """Of this process and the server together. This is how Linux numbers the clock of a process."""
    return time.process_time() + time.clock_gettime(~server_pid << 3 | 2)


def main() -> None:
    options = timing_options(__doc__, repeats=9).parse_args()
    options.threads = 1 if options.cpu_time else options.threads
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    torch.manual_seed(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        server("--cpu-threads", str(options.threads)) as (url, pid),
        tw.connect(url, engine="cpu") as session,
    ):
        clock = partial(processor_seconds, pid) if options.cpu_time else time.perf_counter
        heading("f32 inference", f"Our ms / ONNX Runtime {onnxruntime.__version__}'s, speed")
        for name, path, inputs in models(Path(folder)):
            model, peer = session.load_onnx(path), onnxruntime.InferenceSession(path, settings)

            def ours(model=model, inputs=inputs) -> Array:
                return next(iter(model(inputs).values())).numpy()

            def theirs(peer=peer, inputs=inputs) -> Array:
                return peer.run(None, inputs)[0]

            expected = theirs()
            if not (error := np.abs(ours() - expected).max() / np.abs(expected).max()) < _ERROR:
                raise SystemExit(f"{name} is off by {error:.1e}")
            row(name, figures(*race([ours, theirs], options.repeats, clock)))


if __name__ == "__main__":
    main()
