"""Times primitives beside PyTorch on the same GPU, in one run, after checking them against float64.

python -m benchmarks.primitives
python -m benchmarks.primitives matmul attention
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from tensorwire_engine.compiler.device import Queue
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.engine import Engine

from .cases import DTYPES, LAYOUTS, Case, cases
from .products import attentions, convolutions, direct_products, matmuls
from .resident import Resident, Stored, download, upload

SUITES = ("memory", "matmul", "convolution", "direct", "attention")

# A bf16 result is one rounding from the exact one.
_RELATIVE_ERROR = {torch.float32: 2e-5, torch.bfloat16: 2**-8 + 2e-5}
_BATCH_SECONDS = 0.004
_ONE_REFERENCE_AT_A_TIME = threading.Lock()  # one may take tens of gigabytes


def seconds(step: Callable[[], object], wait: Callable[[], object]) -> float:
    """The time of one step: the median of seven batches, each queued whole and then awaited."""

    def batch(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        wait()
        return (time.perf_counter() - start) / repeats

    batch(1)
    repeats = max(round(_BATCH_SECONDS / batch(2)), 2)
    return statistics.median(batch(repeats) for _ in range(7))


def faults(case: Case, queue: Queue, tensors: dict[str, Stored]) -> list[str]:
    with _ONE_REFERENCE_AT_A_TIME, torch.backends.cudnn.flags(enabled=True, benchmark=False):
        inputs = {name: value.double() for name, value in case.inputs.items()}
        if case.reference:
            dst = download(queue, tensors["dst"], inputs["diff_dst"].device)
            reference = case.reference(inputs | {"dst": dst.double()})
        else:
            reference = case.peers[0](inputs)()
        return [
            fault
            for name, expected in reference.items()
            for fault in _faults(case, name, expected, download(queue, tensors[name], expected.device))
        ]


def _faults(case: Case, name: str, expected: torch.Tensor, got: torch.Tensor) -> Iterator[str]:
    error, relative = got.double() - expected, _RELATIVE_ERROR[got.dtype]
    typical = expected.square().mean(-1, keepdim=True).maximum(expected.square().mean()).sqrt()
    allowed = relative * expected.abs() + case.absolute_error * typical
    if wrong := int((~(error.abs() <= allowed)).sum()):  # NaN is wrong too
        yield f"{wrong} of {expected.numel()} elements of {name} are wrong"
    elif not error.norm() <= 2 * relative * expected.norm():
        yield f"{name} is off by {error.norm() / expected.norm():.1e} of its norm"


class Race:
    def __init__(self, engine: Engine, on_gpu: bool) -> None:
        self._engine = engine
        self._wait_for_peer = torch.cuda.synchronize if on_gpu else lambda: None
        self.wrong = 0

    def table(self, title: str, given: Iterable[Case]) -> None:
        """Cases are built and checked side by side, and then timed one by one."""
        print(f"\n| {title} | tensorwire, µs | PyTorch, µs | Speed | GB/s |\n|---|--:|--:|--:|--:|")
        own_times, peer_times, counts = [], [], []
        with ThreadPoolExecutor(8) as pool:
            prepared = list(pool.map(self._prepared, given))
        with self._engine.device.queue() as queue:
            for case, resident, found in prepared:
                if found:
                    self.wrong += 1
                    print(f"WRONG: {case.name}: {'; '.join(found)}")
                own = seconds(partial(resident, queue), queue.finish)
                peer = min(seconds(peer(case.inputs), self._wait_for_peer) for peer in case.peers)
                name = case.name + f", {case.count} times" * (case.count > 1)
                rate = f"{case.passes * case.inputs['src'].nbytes / own / 1e9:,.0f}" if case.passes else ""
                print(f"| {name} | {own * 1e6:,.0f} | {peer * 1e6:,.0f} | {peer / own:.2f}× | {rate} |", flush=True)
                own_times.append(own), peer_times.append(peer), counts.append(case.count)
        speeds = [peer / own for own, peer in zip(own_times, peer_times, strict=True)]
        own, peer = (statistics.fmean(times, counts) * sum(counts) * 1e3 for times in (own_times, peer_times))
        print(f"\nGeometric mean {statistics.geometric_mean(speeds):.2f}×, lowest {min(speeds):.2f}×;", end=" ")
        print(f"by total time {own:.2f} / {peer:.2f} ms, {peer / own:.2f}×.", flush=True)

    def _prepared(self, case: Case) -> tuple[Case, Resident, list[str]]:
        with self._engine.device.queue() as queue:
            tensors = {name: upload(self._engine, queue, value) for name, value in case.inputs.items()}
            for descriptor in (*case.before, case.descriptor):
                resident = Resident(self._engine, descriptor, tensors)
                resident(queue)
                queue.finish()
            return case, resident, faults(case, queue, tensors)


def tables(suite: str, device: str, scale: int) -> Iterator[tuple[str, Iterable[Case]]]:
    if suite == "memory":
        dims = (max(64 // scale, 1), 256, 56, 56)
        for dtype, layout in itertools.product(DTYPES, LAYOUTS):
            yield f"{dims}, {dtype}, {layout}", cases(dims, dtype, layout, device)
    elif suite == "matmul":
        yield from ((f"matmul, {dtype}", matmuls(device, dtype, scale)) for dtype in DTYPES)
    elif suite == "convolution":
        props = ("forward_inference", "backward_data", "backward_weights")
        yield from ((f"ResNet-50's convolutions, bf16, {prop}", convolutions(device, prop, scale)) for prop in props)
    elif suite == "direct":
        yield "direct products, bf16", direct_products(device, scale)
    else:
        props = ("forward_inference", "backward")
        yield from ((f"attention, bf16, {prop}", attentions(device, prop, scale)) for prop in props)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="|".join(SUITES))
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--without-wgmma", action="store_true", help="On Hopper, run what earlier generations do.")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")

    engines = Engines()
    engine = engines.get(options.engine)
    info = next(entry for entry in engines.describe() if entry["id"] == engine.id)
    on_gpu = info["device_type"] == "gpu"
    if options.without_wgmma:
        engine.device.tuning = replace(engine.device.tuning, cores=("mma",))
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # like for like: whole f32 products

    print(f"{info['name']} ({info.get('driver', engine.id)}), PyTorch {torch.__version__}")
    race = Race(engine, on_gpu)
    for suite in options.suites or SUITES:
        for title, given in tables(suite, "cuda" if on_gpu else "cpu", scale=1 if on_gpu else 64):
            race.table(title, given)
            torch.cuda.empty_cache()
    if race.wrong:
        raise SystemExit(f"{race.wrong} results are wrong")


if __name__ == "__main__":
    main()
