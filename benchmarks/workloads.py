"""Whole models through HTTP on loopback, beside eager PyTorch and `torch.compile` on the same GPU.

python -m benchmarks.workloads
python -m benchmarks.workloads train-bert-32x128 infer-resnext50_32x4d-64 --without-compile

Each side prepares all the workloads at once, a process for each, and then times them one at a time. All 14 need about
100 GB of device memory; on a smaller card, name fewer.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import torch

import tensorwire as tw
import tensorwire.torch as twt

from .overheads import server
from .workload_models import WORKLOADS, Setup, Workload, parse

_FORK = multiprocessing.get_context("fork")  # so that PyTorch and the models' code are imported once
_LEARNING_RATE = 1e-5
_CHECKED_STEPS = 4
_DRAWS, _MANY_LABELS = 8, 1024
_ALLOWED_ERROR = 5e-2  # of the largest logit or loss, after dozens of layers in bf16, and with other dropout masks

Step = Callable[[], torch.Tensor]
"""Gives the logits or the loss, on the host."""


class Result(NamedTuple):
    seconds: dict[str, float]
    first_seconds: float
    """From the model on the host to its first result, with nothing cached."""
    device_bytes: float


class Turns:
    """Lets forked processes use the card one at a time, once all of them are prepared."""

    def __init__(self, count: int) -> None:
        self._all_prepared, self._card, self._has_waited = _FORK.Barrier(count), _FORK.Lock(), False

    def wait_for_all(self) -> None:
        if not self._has_waited:
            self._has_waited = True
            self._all_prepared.wait()

    @contextmanager
    def own(self) -> Iterator[None]:
        self.wait_for_all()
        with self._card:
            yield


_turns: Turns


def _median_seconds(step: Step, repeats: int) -> float:
    times = []
    for _ in range(repeats + 5):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[5:])


def _local_step(workload: Workload, setup: Setup, dtype: torch.dtype | None, compiles: bool = False) -> Step:
    """Training is under autocast, with fused AdamW. Inference has its weights in `dtype`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stored = torch.float32 if workload.trains or dtype is None else dtype
    model = copy.deepcopy(setup.model).to(device, stored, memory_format=torch.channels_last)
    is_image = setup.inputs.is_floating_point()
    x = setup.inputs.to(device, stored, memory_format=torch.channels_last) if is_image else setup.inputs.to(device)
    target = setup.target.to(device)

    def forward(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=workload.trains and dtype is not None):
            return setup.loss(model(x), target) if workload.trains else setup.logits(model(x))

    run = torch.compile(forward, mode="reduce-overhead") if compiles else forward

    @torch.no_grad()
    def infer() -> torch.Tensor:
        return run(x.copy_(setup.inputs) if workload.shape[0] == 1 else x).cpu()

    def train() -> torch.Tensor:
        optimizer.zero_grad()
        loss = run(x)
        loss.backward()
        optimizer.step()
        return loss.detach().cpu()

    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    return train if workload.trains else infer


def _remote_step(workload: Workload, setup: Setup, session: tw.Session) -> Step:
    model, options = setup.model, {"dtype": workload.dtype, "progress": False}
    if workload.trains:
        optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE)
        trainer = twt.Trainer(session, model, setup.loss, optimizer, setup.inputs, setup.target, **options)
        batch = session.upload(setup.inputs), session.upload(setup.target)
        return lambda: torch.tensor(float(trainer.step(*batch)))
    remote = twt.load(session, model, setup.inputs, outputs=setup.logits, **options)
    if workload.shape[0] == 1:
        return torch.no_grad()(lambda: remote(setup.inputs))
    x = session.upload(setup.inputs)
    return lambda: torch.from_numpy(remote(x).numpy())


def _allow_tf32(is_allowed: bool) -> None:
    torch.set_float32_matmul_precision("high" if is_allowed else "highest")
    torch.backends.cudnn.allow_tf32 = is_allowed


def _expected(workload: Workload, setup: Setup) -> torch.Tensor:
    """PyTorch's first result in f32, and for training its next losses in the workload's own precision.

    In bf16, an untrained ResNet-50's loss falls half as fast as in f32, under autocast too. With dropout these are the
    means of several runs, since the loss of a batch of 32 varies by several percent from one mask to the next.
    """

    def run() -> torch.Tensor:
        results = [_local_step(workload, setup, None)()]
        if workload.trains:
            step = _local_step(workload, setup, workload.dtype)
            results += [step() for _ in range(_CHECKED_STEPS)][1:]
        return torch.stack(results)

    _allow_tf32(False)
    is_noisy = workload.trains and setup.target.numel() < _MANY_LABELS and setup.has_dropout
    return torch.stack([run() for _ in range(_DRAWS if is_noisy else 1)]).mean(0)


def _time_ours(workload: Workload, options: argparse.Namespace) -> Result:
    setup = workload.set_up()
    expected = _expected(workload, setup)
    torch.cuda.empty_cache()

    _allow_tf32(workload.dtype is None)
    with server() as (url, _), tw.connect(url, engine=options.engine) as session:
        start = time.perf_counter()
        step = _remote_step(workload, setup, session)
        results = [step()]
        first_seconds = time.perf_counter() - start
        results += [step() for _ in expected[1:]]
        error = (torch.stack(results) - expected).abs().max() / expected.abs().max()
        with _turns.own():
            seconds = _median_seconds(step, options.repeats)
        if not error < _ALLOWED_ERROR:
            raise ValueError(f"it is off by {error:.1e}")
        return Result({"ours": seconds}, first_seconds, _pool_bytes(url))


def _time_peers(workload: Workload, options: argparse.Namespace) -> Result:
    setup, steps, first_seconds = workload.set_up(), {}, float("nan")
    _allow_tf32(workload.dtype is None)
    torch.backends.cudnn.benchmark = True
    eager = _local_step(workload, setup, workload.dtype)
    eager()
    device_bytes = _reserved_bytes(eager)
    del eager
    torch.cuda.empty_cache()
    if options.compile:
        start = time.perf_counter()
        steps["compiled"] = _local_step(workload, setup, workload.dtype, compiles=True)
        steps["compiled"]()
        first_seconds = time.perf_counter() - start
        torch.cuda.empty_cache()
    with _turns.own():
        steps["eager"] = _local_step(workload, setup, workload.dtype)
        seconds = {name: _median_seconds(steps.pop(name), options.repeats) for name in list(steps)}
        torch.compiler.reset()
        torch.cuda.empty_cache()
    return Result(seconds, first_seconds, device_bytes)


def _pool_bytes(url: str) -> float:
    """All that the engine holds of the device's memory, in use or not."""
    names = ("tensorwire_memory_used_bytes", "tensorwire_memory_idle_bytes")
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(names))


def _reserved_bytes(step: Step) -> float:
    """All that PyTorch holds of the device's memory for a step, in use or not."""
    if not torch.cuda.is_available():
        return float("nan")
    torch.cuda.empty_cache()  # of what cuDNN's trials took
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_reserved()


def _join(turns: Turns) -> None:
    global _turns
    _turns = turns
    torch.set_num_threads(1)


def _guarded(side: Callable[..., Result], workload: Workload, options: argparse.Namespace) -> Result | None:
    """A workload that fails still meets the others at the barrier."""
    try:
        return side(workload, options)
    except Exception as error:
        print(f"FAILED: {workload.name} in {side.__name__}: {error!r}", flush=True)
        _turns.wait_for_all()
        return None


def _side_by_side(side: Callable[..., Result], workloads: list[Workload], options: argparse.Namespace) -> list:
    count = len(workloads)
    with ProcessPoolExecutor(count, _FORK, _join, (Turns(count),)) as pool:
        return list(pool.map(_guarded, [side] * count, workloads, [options] * count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=parse, metavar="train|infer-MODEL-SHAPE[-tf32]")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--without-compile", dest="compile", action="store_false", help="Eager is the only peer.")
    options = parser.parse_args()
    workloads = options.workloads or WORKLOADS

    ours = _side_by_side(_time_ours, workloads, options)
    for workload, own in zip(workloads, ours, strict=True):
        print(workload.name, own, flush=True)
    peers, speeds = _side_by_side(_time_peers, workloads, options), []
    print("\n| Workload | Ours, ms | Compiled | Eager | Speed | First result, s: ours / compiled | GB: ours / eager |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for workload, own, peer in zip(workloads, ours, peers, strict=True):
        if own and peer:
            seconds = {"compiled": float("nan")} | own.seconds | peer.seconds
            speeds.append(min(peer.seconds.values()) / seconds["ours"])
            times = " | ".join(f"{seconds[name] * 1e3:.2f}" for name in ("ours", "compiled", "eager"))
            first = f"{own.first_seconds:.0f} / {peer.first_seconds:.0f}"
            memory = f"{own.device_bytes / 1e9:.1f} / {peer.device_bytes / 1e9:.1f}"
            print(f"| {workload.name} | {times} | {speeds[-1]:.2f}× | {first} | {memory} |")
    print(f"\nGeometric mean {statistics.geometric_mean(speeds):.2f}×, lowest {min(speeds):.2f}×.")
    if len(speeds) < len(workloads):
        raise SystemExit(f"{len(workloads) - len(speeds)} workloads failed")


if __name__ == "__main__":
    main()
