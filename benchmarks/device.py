"""A plain training loop on the PyTorch device, beside `twt.Trainer` and local eager PyTorch.

python -m benchmarks.device
python -m benchmarks.device train-distilbert-2x16 --engine cpu --steps 5

Every side trains under bf16 autocast with AdamW, on a batch that is on its device already, and reads only the last
loss. The device and eager PyTorch run the same loop, with fused AdamW unless `--foreach` asks for PyTorch's default.
Each side has a process of its own, since PyTorch has one accelerator in a process.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

import tensorwire as tw
import tensorwire.torch as twt
from tensorwire.torch._device.tape import RECORDER

from .overheads import server
from .workload_models import Setup, parse

_SIDES = ("local eager", "Trainer", "device", "device, compiled")
_LEARNING_RATE = 1e-5
_WARM_UP_STEPS = 6
_ALLOWED_ERROR = 0.1  # of the first loss, in bf16 and with other dropout masks

Step = Callable[[], Any]
"""Starts a step, and gives its loss."""


class Result(NamedTuple):
    first_loss: float
    warm_up_seconds: float
    seconds: float
    client_seconds: float
    """The CPU time of the loop's thread."""
    operators: int


def _plain_loop(setup: Setup, device: torch.device, compiles: bool, foreach: bool) -> Step:
    is_local = device.type != "tensorwire"
    layout = {"memory_format": torch.channels_last} if is_local and setup.inputs.ndim == 4 else {}
    model, x, target = setup.model.to(device, **layout), setup.inputs.to(device, **layout), setup.target.to(device)
    forward = torch.compile(model, backend="tensorwire") if compiles else model
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=None if foreach else True)

    def step() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            loss = setup.loss(forward(x), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@contextmanager
def _side(side: str, setup: Setup, options: argparse.Namespace) -> Iterator[Step]:
    if side == "local eager":
        yield _plain_loop(setup, torch.device("cuda" if torch.cuda.is_available() else "cpu"), False, options.foreach)
        return
    with server() as (url, _), tw.connect(url, engine=options.engine) as session:
        if side == "Trainer":
            optimizer = torch.optim.AdamW(setup.model.parameters(), _LEARNING_RATE)
            examples = setup.inputs, setup.target
            trainer = twt.Trainer(session, setup.model, setup.loss, optimizer, *examples, dtype=torch.bfloat16)
            batch = [session.upload(own) for own in examples]
            yield lambda: trainer.step(*batch)
        else:
            yield _plain_loop(setup, twt.device(session), side != "device", options.foreach)


def _measure(side: str, name: str, options: argparse.Namespace) -> Result:
    def run(count: int) -> float:
        for _ in range(count):
            loss = step()
        return float(loss)

    setup, start = parse(name).set_up(), time.perf_counter()
    with _side(side, setup, options) as step:
        first_loss = run(1)
        with patch.object(RECORDER, "record", wraps=RECORDER.record) as record:
            run(1)
            operators = record.call_count
            record.reset_mock()
        run(_WARM_UP_STEPS)
        warm, clock = time.perf_counter(), time.thread_time()
        run(options.steps)
        seconds, client_seconds = time.perf_counter() - warm, time.thread_time() - clock
    return Result(first_loss, warm - start, seconds / options.steps, client_seconds / options.steps, operators)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["train-resnet50-64", "train-bert-32x128"])
    parser.add_argument("--engine", default="gpu")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--foreach", action="store_true")
    options = parser.parse_args()
    print("| Workload | Side | Step, ms | Speed: × eager | × Trainer | Client, ms | Operators | Warm-up, s |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in options.workloads:
        results = {}
        for side in _SIDES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                results[side] = process.submit(_measure, side, name, options).result()
        eager, trainer = results["local eager"], results["Trainer"]
        for side, own in results.items():
            if not abs(own.first_loss / eager.first_loss - 1) < _ALLOWED_ERROR:
                raise ValueError(f"{name}, {side}: the first loss is {own.first_loss}, not {eager.first_loss}")
            speeds = " | ".join(f"{peer.seconds / own.seconds:.2f}×" for peer in (eager, trainer))
            client = f"{own.client_seconds * 1e3:.1f} | {own.operators or ''} | {own.warm_up_seconds:.0f}"
            print(f"| {name} | {side} | {own.seconds * 1e3:.1f} | {speeds} | {client} |", flush=True)


if __name__ == "__main__":
    main()
