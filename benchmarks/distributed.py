"""Data-parallel training over two servers on this machine, beside Gloo's own all-reduce of the same bytes.

python -m benchmarks.distributed --engine gpu                   # both servers share the card
python -m benchmarks.distributed --engine cpu --workload train-resnet18-8-tf32 --steps 5

A workload is named as for `benchmarks.workloads`. Its batch size is that of each device.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist

import tensorwire as tw
import tensorwire.torch as twt

from .overheads import server
from .workload_models import Setup, Workload, parse

_MEMBERS = 2
_BUCKETS = [(1, 2, None), (25, 1, None), (25, 20, None), (25, 20, "bf16")]
"""Each one's MiB in f32, the number of its tensors, and the dtype in which it travels, if another."""
_ROUNDS, _REPEATS = 7, 8
_ALLOWED_ERROR = 5e-2  # of the loss, in bf16


@contextmanager
def _sessions(engine: str) -> Iterator[list[tw.Session]]:
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(_MEMBERS)]
    threads = max(multiprocessing.cpu_count() // _MEMBERS, 1)
    options = "--peer", ",".join(f"127.0.0.1:{port}" for port in ports), "--cpu-threads", str(threads)
    with ExitStack() as stack:
        urls = [stack.enter_context(server("--port", str(port), *options))[0] for port in ports]
        yield [stack.enter_context(tw.connect(url, engine=engine)) for url in urls]


def _seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def _our_all_reduce(
    sessions: Sequence[tw.Session], elements: int, tensors: int, wire_dtype: str | None = None
) -> Callable[[], float]:
    """Gives a function that times one all-reduce, with its copies. Each of a request's sums waits for the last."""
    suffixes = ["", *(f"_{index}" for index in range(1, tensors))]

    def repeated(values: list[tw.Tensor]) -> list[tw.Tensor]:
        for _ in range(_REPEATS):
            sources = {f"src{suffix}": own for suffix, own in zip(suffixes, values, strict=True)}
            results = tw.ops.run(tw.AllReduce(members=_MEMBERS, wire_dtype=wire_dtype), **sources)
            values = [results[f"dst{suffix}"] for suffix in suffixes]
        return values

    calls = [
        (session.compile(repeated), [session.upload(np.ones(elements // tensors)) for _ in suffixes])
        for session in sessions
    ]

    def run() -> tw.Tensor:
        results = [function(values) for function, values in calls]
        for finish in tw.Session.flush, tw.Session.wait:
            for session in sessions:
                finish(session)
        return results[0][-1]

    assert (run().numpy() == _MEMBERS**_REPEATS).all()
    return lambda: _seconds(run) / _REPEATS


def _gloos_all_reduce(rank: int, folder: str, elements: int, is_bf16: bool, device: str) -> list[float]:
    """Times it in place, and with the copies into and out of a bucket that `DistributedDataParallel` makes."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=_MEMBERS)
    values = torch.zeros(elements, device=device)
    bucket = torch.zeros_like(values, dtype=torch.bfloat16 if is_bf16 else torch.float32)

    def in_place() -> None:
        dist.all_reduce(bucket)
        bucket[0].item()

    def with_copies() -> None:
        dist.all_reduce(bucket.copy_(values))
        values.copy_(bucket)[0].item()

    with_copies()
    return [_seconds(work, _REPEATS) for work in (in_place, with_copies)]


def compare_buckets(sessions: Sequence[tw.Session]) -> None:
    """Gloo's tensor is on the same kind of device, so on a GPU its time includes the copies too."""
    device = "cuda" if sessions[0].engine.startswith("opencl") and torch.cuda.is_available() else "cpu"
    print(f"| Bucket | Ours, ms | Gloo in place on {device} | With copies | Speed over each |")
    print("|---|--:|--:|--:|--:|")
    tw.form_group(sessions)
    with ExitStack() as stack:
        folder, spawn = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("spawn")
        peers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(_MEMBERS)]
        for mebibytes, tensors, wire_dtype in _BUCKETS:
            elements = mebibytes * 2**18
            time_ours, rounds = _our_all_reduce(sessions, elements, tensors, wire_dtype), []
            for _ in range(_ROUNDS):
                ours, arguments = time_ours(), (folder, elements, bool(wire_dtype), device)
                ends = [peer.submit(_gloos_all_reduce, rank, *arguments) for rank, peer in enumerate(peers)]
                rounds.append([ours, *np.max([end.result() for end in ends], axis=0)])
            ours, in_place, with_copies = np.median(rounds, axis=0) * 1e3
            bucket = f"{mebibytes} MiB in {tensors} tensor{'s' * (tensors > 1)}{', as bf16' * bool(wire_dtype)}"
            speeds = f"{in_place / ours:.2f}×, {with_copies / ours:.2f}×"
            print(f"| {bucket} | {ours:.1f} | {in_place:.1f} | {with_copies:.1f} | {speeds} |", flush=True)


def _trainer(
    sessions: tw.Session | Sequence[tw.Session], workload: Workload, setup: Setup
) -> Callable[[], torch.Tensor]:
    """Gives a function that queues a step. Every device gets the same rows, so all trainers' losses must agree."""
    copies = len(sessions) if isinstance(sessions, Sequence) else 1
    model, batch = copy.deepcopy(setup.model), [torch.cat([own] * copies) for own in (setup.inputs, setup.target)]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    trainer = twt.Trainer(sessions, model, setup.loss, optimizer, *batch, dtype=workload.dtype, progress=False)
    return lambda: trainer.step(*batch)


def _step_seconds(trainers: Sequence[Callable[[], torch.Tensor]], steps: int) -> float:
    def run() -> None:
        for loss in [step() for _ in range(steps) for step in trainers]:
            loss.item()

    return min(_seconds(run) for _ in range(2)) / steps


def _share_after_first_bucket(session: tw.Session, step: Callable[[], torch.Tensor]) -> float:
    """How much of the kernels' time lies between sending the first bucket of gradients and receiving it."""
    with session.profile() as profile:
        step().item()
    steps = max((timing.get("steps", []) for timing in profile.timings), key=len)
    buckets = [
        index for index, own in enumerate(steps) if own["kind"] == "all_reduce" and "src []" not in own["shapes"]
    ]
    seconds = [0 if own["kind"] in ("all_reduce", "group_broadcast") else own["device_seconds"] for own in steps]
    return sum(seconds[buckets[0] : buckets[len(buckets) // 2]]) / sum(seconds)


def compare_steps(sessions: Sequence[tw.Session], workload: Workload, steps: int) -> None:
    setup = workload.set_up()
    for module in setup.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    elements = sum(own.numel() for own in setup.model.parameters())
    apart, together = [_trainer(own, workload, setup) for own in sessions], _trainer(sessions, workload, setup)
    error = max(abs(together().item() / apart[0]().item() - 1) for _ in range(steps))
    assert error < _ALLOWED_ERROR, f"the losses differ by {error:.2g}"
    apart[1]().item()

    alone, side_by_side, in_group = (_step_seconds(own, steps) for own in (apart[:1], apart, [together]))
    window = _share_after_first_bucket(sessions[0], together)
    time_bucket = _our_all_reduce(sessions, 25 * 2**18, 20)
    exchange = statistics.median(time_bucket() for _ in range(_ROUNDS)) * elements / (25 * 2**18)
    print(f"\n| {workload.name}, {elements * 4 / 2**20:.0f} MiB of gradients | |\n|---|--:|")
    print(f"| Largest relative difference from one device's loss, over {steps} steps | {error:.1e} |")
    print(f"| A step on one device, ms | {alone * 1e3:.1f} |")
    print(f"| Two such steps side by side, ms | {side_by_side * 1e3:.1f} |")
    print(f"| A step of the group, ms | {in_group * 1e3:.1f} |")
    print(f"| The gradients' all-reduce alone, ms | {exchange * 1e3:.1f} |")
    print(f"| Share of that which the step hides | {np.clip(1 - (in_group - side_by_side) / exchange, 0, 1):.0%} |")
    print(f"| Share of the kernels' time during which buckets travel | {window:.0%} |")
    predict(alone, window, exchange)


def predict(step: float, window: float, exchange: float) -> None:
    """In a ring of n members, each sends 2 (n − 1) / n times its bytes. Each is taken to have a link of its own."""
    counts = 2, 4, 8, 16
    print("\n| Predicted speed over one device |", " | ".join(f"{own} devices" for own in counts), "|")
    print("|---|" + "--:|" * len(counts))
    for micro_batches in 1, 8, 64, 512:
        work = step * micro_batches
        exposed = (max(exchange * 2 * (own - 1) / own - window * step, 0) for own in counts)
        cells = (f"{own * work / (work + seconds):.1f}×" for own, seconds in zip(counts, exposed, strict=True))
        print(f"| {micro_batches} micro-batch{'es' * (micro_batches > 1)} a step |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--workload", type=parse, default="train-bert-32x128")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    with _sessions(options.engine) as sessions:
        compare_buckets(sessions)
        compare_steps(sessions, options.workload, options.steps)


if __name__ == "__main__":
    main()
