"""What a call costs beyond the device's own time, how well steps overlap with the network, and the largest batch.

python -m benchmarks.calls latency
python -m benchmarks.calls latency infer-resnet18-1 train-bert-8x64 train-bert-8x64+20ms
python -m benchmarks.calls batch

`latency` prepares its workloads at once, a process for each, and then times them one at a time beside eager PyTorch.
A workload that ends in `+20ms` goes through a proxy that adds that round trip. `batch` needs the whole card.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch

import tensorwire as tw
import tensorwire.torch as twt
from tensorwire.torch._calls import Call

from .delay import delayed
from .overheads import server
from .workload_models import Setup, Workload, parse
from .workloads import _ALLOWED_ERROR, _LEARNING_RATE, Turns, _expected, _local_step

LATENCY = ["infer-resnet50-1", "infer-bert-1x128", "train-bert-32x128", "train-bert-32x128+20ms"]
BATCH = ["train-gpt2-2x1024"]

_FORK = multiprocessing.get_context("fork")
_COLUMNS = {
    "sent": "Input sent, result read",
    "eager": "Eager PyTorch",
    "resident": "Input resident, result read",
    "device": "Device alone",
    "beyond": "Resident, beyond the device",
    "loop": "Input sent, losses read at the end",
    "client": "Client's CPU time, input sent",
}
_CALLS_IN_ONE_REQUEST = 20

_turns: Turns


class Remote:
    """A workload on a server."""

    def __init__(self, workload: Workload, setup: Setup, session: tw.Session, learning_rate: float) -> None:
        model, options = setup.model, {"dtype": workload.dtype, "progress": False}
        self.session = session
        if workload.trains:
            self.inputs = setup.inputs, setup.target
            optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
            trainer = twt.Trainer(session, model, setup.loss, optimizer, *self.inputs, **options)
            self.call, self._prepare = trainer.step, trainer._prepare_step
        else:
            self.inputs = (setup.inputs,)
            self.call = twt.load(session, model, setup.inputs, outputs=setup.logits, **options)
            self._prepare = self.call._prepare
        session._before_close.clear()  # nobody needs the trained weights

    def read(self, *inputs: Any) -> Any:
        result = self.call(*inputs)
        return result.item() if not result.ndim else result.numpy()

    def loop_seconds(self, steps: int) -> float:
        self.session.wait()
        start = time.perf_counter()
        torch.stack([self.call(*self.inputs) for _ in range(steps)])
        self.session.wait()
        return (time.perf_counter() - start) / steps

    def device_seconds(self, resident: list[tw.Tensor]) -> float:
        """The time that one more call adds to a request with many."""
        queue = self._prepare(Call(resident, {}))[-1]

        def request_seconds(calls: int) -> float:
            for _ in range(calls):
                queue()
            start = time.perf_counter()
            self.session.wait()
            return time.perf_counter() - start

        with mock.patch("tensorwire.torch._uploaded._fetches", return_value=False):  # a fetch would end the request
            one, many = (min(request_seconds(calls) for _ in range(3)) for calls in (1, 1 + _CALLS_IN_ONE_REQUEST))
        return (many - one) / _CALLS_IN_ONE_REQUEST


@contextmanager
def _session(engine: str, round_trip_seconds: float = 0) -> Iterator[tw.Session]:
    with (
        server() as (direct, _),
        delayed(direct, round_trip_seconds) if round_trip_seconds else nullcontext(direct) as url,
        tw.connect(url, engine=engine) as session,
    ):
        yield session


def _median(step: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 3):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def _mean_cpu_seconds(step: Callable[[], object], repeats: int) -> float:
    """A mean, since some systems count a thread's time in ticks of 10 ms."""
    start = time.thread_time()
    for _ in range(repeats):
        step()
    return (time.thread_time() - start) / repeats


def _check(results: torch.Tensor, expected: torch.Tensor, allowed: float = _ALLOWED_ERROR) -> None:
    if not (error := (results - expected).abs().max() / expected.abs().max()) < allowed:
        raise ValueError(f"the result is off by {error:.1e}")


def _time(name: str, options: argparse.Namespace) -> dict[str, float]:
    workload_name, _, delay = name.removesuffix("ms").partition("+")
    workload, start = parse(workload_name), time.perf_counter()
    setup = workload.set_up()
    repeats = options.repeats if workload.trains else 10 * options.repeats
    expected = _expected(workload, setup)
    torch.backends.cudnn.benchmark = True
    eager = _local_step(workload, setup, workload.dtype)
    eager()
    print(f"{name}: PyTorch is ready after {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    with _session(options.engine, float(delay or 0) / 1e3) as session, torch.set_grad_enabled(workload.trains):
        remote = Remote(workload, setup, session, _LEARNING_RATE)
        _check(torch.stack([remote.call(*remote.inputs) for _ in expected]), expected)
        print(f"{name}: checked after {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
        if delay:
            with _turns.own():
                remote.loop_seconds(10)  # opens the connections
                return {"loop": remote.loop_seconds(5 * repeats)}
        resident = [session.upload(own) for own in remote.inputs]
        remote.read(*resident)
        with _turns.own():
            sent = partial(remote.read, *remote.inputs)
            seconds = {"sent": _median(sent, repeats), "client": _mean_cpu_seconds(sent, repeats)}
            seconds |= {"resident": _median(partial(remote.read, *resident), repeats)}
            seconds |= {"device": remote.device_seconds(resident), "eager": _median(eager, options.repeats)}
            if workload.trains:
                seconds["loop"] = remote.loop_seconds(2 * repeats)
        return seconds | {"beyond": seconds["resident"] - seconds["device"]}


def _time_or_fail(name: str, options: argparse.Namespace) -> dict[str, float]:
    """A workload that fails still meets the others at the barrier."""
    try:
        seconds = _time(name, options)
    except Exception as error:
        print(f"FAILED: {name}: {error!r}", flush=True)
        _turns.wait_for_all()
        return {}
    cells = (f"{seconds[column] * 1e3:.2f}" if column in seconds else "" for column in _COLUMNS)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return seconds


def _join(turns: Turns) -> None:
    global _turns
    _turns = turns
    torch.set_num_threads(1)


def latency(options: argparse.Namespace) -> None:
    names = options.workloads or LATENCY
    print(f"| ms | {' | '.join(_COLUMNS.values())} |\n|---|{'--:|' * len(_COLUMNS)}", flush=True)
    with ProcessPoolExecutor(len(names), _FORK, _join, (Turns(len(names)),)) as pool:
        rows = dict(zip(names, pool.map(partial(_time_or_fail, options=options), names), strict=True))
    print()
    for name, row in rows.items():
        if "eager" in row:
            print(f"{name}: {row['eager'] / row['sent']:.2f}× the speed of eager PyTorch")
        elif "loop" in row and "loop" in (direct := rows.get(name.partition("+")[0], {})):
            print(f"{name}: {direct['loop'] / row['loop']:.2f}× its speed on loopback")
    if not all(rows.values()):
        raise SystemExit("a workload failed")


def _largest(fits: Callable[[int], bool], guess: int, most: int, share: float) -> int:
    """The largest size up to `most` that fits, to within `share` of `guess`."""
    low, high, size, step = 0, most + 1, min(guess, most), max(1, round(guess * share))
    resolution = step
    while high - low > (resolution if low else 1):
        low, high = (size, high) if fits(size) else (low, size)
        size = min(low + step, most) if high > most else max(high - step, 1) if not low else (low + high) // 2
        step *= 2
    return low


def _repeated(setup: Setup, size: int) -> Setup:
    """A batch of copies of the first row, whose loss is the same for any size but for dropout."""
    return setup._replace(inputs=setup.inputs[[0] * size], target=setup.target[[0] * size])


def _largest_eager(workload: Workload, most: int) -> tuple[int, float]:
    """The batch size, and the loss."""
    setup, device = workload.set_up(), "cuda" if torch.cuda.is_available() else "cpu"
    model, losses = setup.model.to(device), []
    optimizer = torch.optim.AdamW(model.parameters(), 0, fused=True)

    def fits(size: int) -> bool:
        batch = _repeated(setup, size)
        optimizer.zero_grad()
        torch.cuda.empty_cache()
        try:
            with torch.autocast(device, torch.bfloat16):
                loss = setup.loss(model(batch.inputs.to(device)), batch.target.to(device))
            loss.backward()
            optimizer.step()
        except torch.OutOfMemoryError:
            return False
        losses.append(loss.item())
        return True

    if device == "cpu":
        return _largest(fits, most, most, 0), losses[-1]
    peaks = [fits(size) and torch.cuda.max_memory_allocated() for size in (2, 8, 16)]
    guess = 16 + 8 * (torch.cuda.mem_get_info()[1] - peaks[2]) // (peaks[2] - peaks[1])
    return _largest(fits, guess, most, 0.02), losses[-1]


def batch(options: argparse.Namespace) -> None:
    for workload in map(parse, options.workloads or BATCH):
        with ProcessPoolExecutor(1, _FORK) as pool:  # whose end gives the card's memory back
            peer = pool.submit(_largest_eager, workload, options.most)
            setup = workload.set_up()
            eager, loss = peer.result()
        print(f"{workload.model}: eager PyTorch trains a batch of {eager}", flush=True)
        with _session(options.engine) as session:
            fits = partial(_fits, Remote(workload, setup, session, 0), setup, loss)
            print(f"{workload.model}: tensorwire trains a batch of {_largest(fits, eager, options.most, 0.25)}")


def _fits(remote: Remote, setup: Setup, expected: float, size: int) -> bool:
    data, start = _repeated(setup, size), time.perf_counter()
    try:
        loss = remote.read(data.inputs, data.target)
    except (tw.OutOfMemory, tw.LimitExceeded) as error:
        print(f"  {size} is refused: {error}", flush=True)
        return False
    _check(torch.tensor(loss), torch.tensor(expected), 1e-2)
    print(f"  {size} trains, and took {time.perf_counter() - start:.1f} s with its build", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["latency", "batch"])
    parser.add_argument("workloads", nargs="*", metavar="train|infer-MODEL-SHAPE[+20ms]")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--repeats", type=int, default=20, help="Of a training step. Inference takes ten times more.")
    parser.add_argument("--most", type=int, default=1024, help="The largest batch to try.")
    options = parser.parse_args()
    (latency if options.part == "latency" else batch)(options)


if __name__ == "__main__":
    main()
