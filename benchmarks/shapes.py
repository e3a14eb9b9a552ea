"""What a sequence length costs the first time that it is seen, through HTTP on loopback.

python -m benchmarks.shapes infer train    # BERT-base in bf16, beside eager PyTorch on the same GPU
python -m benchmarks.shapes minilm         # the CPU engine, beside ONNX Runtime

Lengths are random, from 16 to 256, and nothing is padded to a bucket. Weights are random. Each side's first call, which
exports the model and compiles most kernels, is reported apart. The driver keeps compiled kernels on disk: set
CUDA_CACHE_DISABLE=1 to count their compilation again.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tensorwire as tw

from .overheads import server

_SHORTEST, _LONGEST = 16, 256
_BATCH = 32
_LEARNING_RATE = 1e-5
_CHECKED_STEPS = 4
_BF16_ERROR, _F32_ERROR = 5e-2, 1e-4  # of the largest output

Batch = dict[str, Any]
Step = Callable[[Batch], Any]
"""Gives its result on the host."""


class Timing(NamedTuple):
    first: float
    new: list[float]
    """The seconds of each later call at a length that had not been seen."""
    repeated: list[float]
    results: list[np.ndarray]

    @property
    def total(self) -> float:
        """Of all calls but the first."""
        return sum(self.new) + sum(self.repeated)


def _batches(count: int, rows: int, words: int) -> list[Batch]:
    """As a tokenizer pads them: to the longest row."""
    random, batches = np.random.default_rng(0), []
    for length in random.integers(_SHORTEST, _LONGEST + 1, count):
        ends = np.append(length, random.integers(1, length + 1, rows - 1))
        mask = (np.arange(length) < ends[:, None]).astype(np.int64)
        batches.append({"input_ids": random.integers(words, size=mask.shape) * mask, "attention_mask": mask})
    return batches


def _time(prepare: Callable[[], Step], batches: Sequence[Batch]) -> Timing:
    start, seen = time.perf_counter(), set()
    step, seconds, results = prepare(), {False: [], True: []}, []
    for batch in batches:
        results.append(np.asarray(step(batch)))
        start, before, shape = time.perf_counter(), start, batch["input_ids"].shape
        seconds[shape in seen].append(start - before)
        seen.add(shape)
    return Timing(seconds[False][0], seconds[False][1:], seconds[True], results)


def _check(what: str, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], allowed: float) -> None:
    difference = np.max([np.abs(own - other).max() for own, other in zip(ours, theirs, strict=True)])
    if not (error := difference / max(np.abs(other).max() for other in theirs)) < allowed:
        raise SystemExit(f"{what} is off by {error:.1e}")


def _report(what: str, ours: Timing, peer: str, theirs: Timing) -> None:
    print(f"\n| {what} | First call, s | New length, ms: median / mean / most | Repeated, ms | All the rest, s |")
    print("|---|--:|--:|--:|--:|")
    for name, own in (("tensorwire", ours), (peer, theirs)):
        new = " / ".join(f"{of(own.new) * 1e3:.0f}" for of in (statistics.median, statistics.mean, max))
        print(f"| {name} | {own.first:.1f} | {new} | {statistics.mean(own.repeated) * 1e3:.1f} | {own.total:.1f} |")
    counts = f"{len(ours.new)} new lengths and {len(ours.repeated)} repeated ones"
    print(f"\n{counts}: {theirs.total / ours.total:.2f}× the speed of {peer}.", flush=True)


def _bert(options: argparse.Namespace) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=options.layers))


def _tensors(batches: Sequence[Batch]) -> list[Batch]:
    import torch

    return [{name: torch.from_numpy(array) for name, array in batch.items()} for batch in batches]


def infer(options: argparse.Namespace) -> None:
    import torch

    import tensorwire.torch as twt

    model, device = _bert(options).eval(), "cuda" if torch.cuda.is_available() else "cpu"
    batches = _tensors(_batches(options.lengths, 1, model.config.vocab_size)) * 2

    def eager(dtype: torch.dtype) -> Step:
        local = copy.deepcopy(model).to(device, dtype)
        return lambda batch: local(**{name: own.to(device) for name, own in batch.items()}).logits.float().cpu()

    def remote() -> Step:
        loaded = twt.load(session, model, batches[0], outputs="logits", dtype=torch.bfloat16, progress=False)
        return lambda batch: loaded(**batch)

    with torch.no_grad():
        expected, theirs = (_time(partial(eager, dtype), batches) for dtype in (torch.float32, torch.bfloat16))
        with server() as (url, _), tw.connect(url, engine=options.engine) as session:
            ours = _time(remote, batches)
    _check("inference", ours.results, expected.results, _BF16_ERROR)
    _report("BERT-base inference, batch 1", ours, "eager PyTorch", theirs)


def train(options: argparse.Namespace) -> None:
    import torch

    import tensorwire.torch as twt

    model, device = _bert(options).train(), "cuda" if torch.cuda.is_available() else "cpu"
    batches = _tensors(_batches(options.batches, options.rows, model.config.vocab_size))
    for batch in batches:
        batch["labels"] = torch.randint(2, (options.rows,))

    def eager() -> Step:
        local = copy.deepcopy(model).to(device)
        optimizer = torch.optim.AdamW(local.parameters(), _LEARNING_RATE, fused=True)

        def step(batch: Batch) -> float:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = local(**{name: own.to(device) for name, own in batch.items()}).loss
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    def remote() -> Step:
        optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE)
        trainer = twt.Trainer(session, model, None, optimizer, batches[0], dtype=torch.bfloat16, progress=False)
        return lambda batch: float(trainer.step(**batch))

    theirs = _time(eager, batches)
    with server() as (url, _), tw.connect(url, engine=options.engine) as session:
        ours = _time(remote, batches)
    # The two sides draw different dropout masks, so the losses agree only roughly.
    _check("training", ours.results[:_CHECKED_STEPS], theirs.results[:_CHECKED_STEPS], 2 * _BF16_ERROR)
    _report(f"BERT-base training, batch {options.rows}", ours, "eager PyTorch", theirs)


def minilm(options: argparse.Namespace) -> None:
    import onnx
    import onnxruntime

    from tensorwire_engine.core.machine import usable_cores

    from .encoder import Encoder

    batches, settings = _batches(options.lengths, 1, Encoder.words) * 2, onnxruntime.SessionOptions()
    settings.intra_op_num_threads = usable_cores()

    def peer() -> Step:
        local = onnxruntime.InferenceSession(path, settings)
        return lambda batch: local.run(None, batch)[0]

    def remote() -> Step:
        model = session.load_onnx(path)
        return lambda batch: next(iter(model(batch).values())).numpy()

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(Encoder().model(), path := Path(folder) / "minilm.onnx")
        theirs = _time(peer, batches)
        with server() as (url, _), tw.connect(url, engine="cpu") as session:
            ours = _time(remote, batches)
    _check("MiniLM", ours.results, theirs.results, _F32_ERROR)
    _report("MiniLM on the CPU, batch 1", ours, "ONNX Runtime", theirs)


def main() -> None:
    parts = {own.__name__: own for own in (infer, train, minilm)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--lengths", type=int, default=100, help="to draw for inference; each is run twice")
    parser.add_argument("--batches", type=int, default=2000, help="to train on")
    parser.add_argument("--rows", type=int, default=_BATCH, help="in a batch for training")
    parser.add_argument("--layers", type=int, default=12, help="of BERT")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
