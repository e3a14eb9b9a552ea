"""Times training steps on the CPU engine, through HTTP to another process, beside eager PyTorch in this one.

python -m benchmarks.cpu_training
"""

from __future__ import annotations

import copy
import time
from functools import partial

import torch

import tensorwire as tw
import tensorwire.torch as twt

from .cpu_models import processor_seconds
from .cpu_runs import figures, heading, race, row, timing_options
from .overheads import server
from .workload_models import Setup, parse

_STEPS = {"ResNet-18": "train-resnet18-8", "DistilBERT": "train-distilbert-8x128"}
_LEARNING_RATE = 1e-5
_ALLOWED_ERROR = 0.1  # of the loss, with other dropout masks


def eager_step(setup: Setup, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> float:
    optimizer.zero_grad()
    loss = setup.loss(model(setup.inputs), setup.target)
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> None:
    options = timing_options(__doc__, repeats=3).parse_args()
    options.threads = 1 if options.cpu_time else options.threads
    torch.set_num_threads(options.threads)
    with server("--cpu-threads", str(options.threads)) as (url, pid), tw.connect(url, engine="cpu") as session:
        clock = partial(processor_seconds, pid) if options.cpu_time else time.perf_counter
        heading("A step in f32 with AdamW, at batch 8", f"Our ms / PyTorch {torch.__version__}'s, speed")
        for name, workload in _STEPS.items():
            setup = parse(workload).set_up()
            local = copy.deepcopy(setup.model).to(memory_format=torch.channels_last)
            theirs = partial(
                eager_step, setup, local, torch.optim.AdamW(local.parameters(), _LEARNING_RATE, fused=True)
            )
            optimizer = torch.optim.AdamW(setup.model.parameters(), _LEARNING_RATE)
            trainer = twt.Trainer(
                session, setup.model, setup.loss, optimizer, setup.inputs, setup.target, progress=False
            )

            def ours(trainer=trainer, setup=setup) -> float:
                return float(trainer.step(setup.inputs, setup.target))

            if not abs((loss := ours()) / (expected := theirs()) - 1) < _ALLOWED_ERROR:
                raise SystemExit(f"{name} has the loss {loss}, and PyTorch {expected}")
            row(name, figures(*race([ours, theirs], options.repeats, clock)))


if __name__ == "__main__":
    main()
