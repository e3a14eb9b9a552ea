"""What a program costs beside its arithmetic: launches, scratchpad, host time, and allocations in a training loop.

python -m benchmarks.programs --engine gpu
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import httpx
import numpy as np
import torch

import tensorwire as tw
from tensorwire_engine.compiler.primitive import Primitive
from tensorwire_service.server import EmbeddedServer

from .resnet import ResNet50, inference_program

_RELATIVE_ERROR = {None: 1e-4, "bf16": 5e-2}


def median_seconds(step, repeats: int) -> float:
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def enqueue_seconds(step, repeats: int) -> float:
    """The host's time in a primitive's launch loop, which on a GPU returns before the device is done."""
    times, execute = [], Primitive.execute

    def timed(*arguments) -> None:
        start = time.perf_counter()
        execute(*arguments)
        times.append(time.perf_counter() - start)

    with mock.patch.object(Primitive, "execute", timed):
        for _ in range(repeats):
            step()
    return statistics.median(times)


def inference(session: tw.Session, http: httpx.Client, batches: list[int], repeats: int) -> Iterator[list[str]]:
    device = "cuda" if torch.cuda.is_available() and session.engine != "cpu" else "cpu"
    model = ResNet50().eval()
    tensors = {name: session.upload(value) for name, value in model.state_dict().items()}
    for batch in batches:
        images = torch.randn(batch, 3, 224, 224)
        expected = model.to(device, torch.float64)(images.to(device, torch.float64)).cpu().numpy()
        resident, local = session.upload(images), images.to(device, memory_format=torch.channels_last)
        model.to(device, torch.float32, memory_format=torch.channels_last)
        for dtype in (None, "bf16"):
            start = time.perf_counter()
            program = session.primitive(inference_program(model, batch, compute_dtype=dtype))
            built = time.perf_counter() - start
            arguments = {name: tensor for name, tensor in tensors.items() if name in program.args}

            def ours(program=program, arguments=arguments, images=resident):
                return program(images=images, **arguments).logits.numpy()

            def peer(dtype=dtype, images=local):
                with torch.autocast(device, torch.bfloat16, enabled=bool(dtype)):
                    return model(images).float().cpu()

            error = np.abs(ours() - expected).max() / np.abs(expected).max()
            if not error < _RELATIVE_ERROR[dtype]:
                raise SystemExit(f"ResNet-50 at batch {batch} is off by {error:.1e}")
            plan = http.get(f"/v1/primitives/{program.id}").json()["plan"]
            own, other = median_seconds(ours, repeats), median_seconds(peer, repeats)
            yield [
                f"{batch}, {dtype or 'f32'}",
                f"{built:.1f} s",
                str(plan["launches"]),
                f"{program.scratchpad_bytes / 1e6:.1f} MB, {program.scratchpad_bytes / plan['live_bytes']:.2f}×",
                f"{enqueue_seconds(ours, repeats) / plan['launches'] * 1e6:,.1f} µs",
                f"{own * 1e3:.2f} / {other * 1e3:.2f} ms, {other / own:.2f}×",
            ]


def allocations(http: httpx.Client) -> int:
    lines = http.get("/metrics").text.splitlines()
    return sum(int(float(line.split()[-1])) for line in lines if line.startswith("tensorwire_memory_allocations_total"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False

    with (
        EmbeddedServer() as server,
        tw.connect(server.url, token=server.token, engine=options.engine) as session,
        httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {server.token}"}, trust_env=False) as http,
    ):
        print("| ResNet-50, batch | Build | Launches | Scratchpad, over the live peak | Host time a launch |", end="")
        print(" Through HTTP / eager PyTorch |\n|---|--:|--:|--:|--:|--:|")
        for row in inference(session, http, options.batches, options.repeats):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
