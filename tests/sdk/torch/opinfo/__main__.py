"""Runs PyTorch's operator database through `tensorwire.torch`, and fails if a sample is wrong or crashes."""

import argparse
import functools
import gc
import logging
import multiprocessing
import os
import random
import re
import sys
import time
import warnings
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch._export import utils as export_utils

import tensorwire as tw
from tensorwire.torch._device.registration import register

from . import STARTED
from .samples import MODES, OPERATORS, applies
from .verdicts import Verdict, check

_FAULTS = ("wrong", "crashed")


def _options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--route", choices=["device", "export"], default="device", help="twt.device or twt.load")
    parser.add_argument("--engine", default="cpu")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--ops", default=".*", help="a regular expression that matches the whole name")
    parser.add_argument("--modes", default=",".join(MODES), help="dtypes, gradients, bad inputs and mixed dtypes")
    parser.add_argument("--samples", type=int, default=1000, help="the most for one operator in one mode")
    parser.add_argument("--slice", type=int, help="runs this many pairs of an operator and a mode, chosen by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--symbolic", action="store_true", help="exports with symbolic sizes, which is slower")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stops after this time")
    parser.add_argument("--timeout", type=float, default=600, help="seconds after which a pair counts as crashed")
    parser.add_argument("--report", type=Path, help="a file for totals, faults and refusals, rewritten as the run goes")
    return parser.parse_args()


def _serve(connection, options):
    with tw.connect(engine=options.engine) as session:
        while True:
            connection.send(check(session, *connection.recv(), options))


class _Worker:
    """A process, so that a sample that crashes or hangs takes only its own operator along."""

    def __init__(self, options):
        self.connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, options), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, task):
        self.task, self.began = task, time.monotonic()
        self.connection.send(task)

    def stop(self):
        self._process.kill()
        self._process.join(1)
        return self._process.exitcode


def _run(tasks, options):
    """Yields each task that finishes in time, with its verdicts."""
    pending, busy, end = tasks[::-1], [], STARTED + options.seconds

    def assign(worker=None):
        if pending:
            busy.append(worker or _Worker(options))
            busy[-1].begin(pending.pop())
        elif worker:
            worker.stop()

    for _ in range(options.jobs):
        assign()
    while busy and time.monotonic() < end:
        ready = wait([worker.connection for worker in busy], 1)
        for worker in [
            own for own in busy if own.connection in ready or time.monotonic() > own.began + options.timeout
        ]:
            busy.remove(worker)
            task = worker.task
            try:
                if worker.connection not in ready:
                    raise TimeoutError
                verdicts = worker.connection.recv()
                assign(worker)
            except (EOFError, OSError) as error:
                verdicts = [Verdict("crashed", "", f"{type(error).__name__}, exit code {worker.stop()}")]
                assign()
            yield task, verdicts
    for worker in busy:
        worker.stop()


def _faults(results):
    for (name, mode), verdicts in sorted(results.items()):
        if faults := [own for own in verdicts if own.kind in _FAULTS]:
            yield f"{name} {mode}: {len(faults)} of {len(verdicts)}"
            yield from (f"    {own.kind} {own.sample}: {own.detail}" for own in [*faults[:-1][:2], faults[-1]])


def _refusals(results):
    by_reason = defaultdict(lambda: defaultdict(list))
    for (name, mode), verdicts in sorted(results.items()):
        reasons = (f"{own.kind}: {own.detail}" for own in verdicts if own.kind in ("refused", "local"))
        for reason in {re.sub(r"\[.*?\]|-?\b\d+\b", "_", own) for own in reasons}:
            by_reason[reason][name].append(mode)
    for reason, modes in sorted(by_reason.items()):
        yield f"{reason}: " + " ".join(f"{name}({','.join(own)})" for name, own in list(modes.items())[:8])


def _totals(results, tasks):
    for mode in MODES:
        if counts := Counter(own.kind for task, verdicts in results.items() if task[1] == mode for own in verdicts):
            yield f"{mode}: " + ", ".join(f"{counts[kind]} {kind}" for kind in ("right", "local", "refused", *_FAULTS))
    kinds = defaultdict(set)
    for (name, mode), verdicts in results.items():
        kinds[name].update(own.kind for own in verdicts if mode not in ("errors", "mixed"))
    served = sum(own == {"right"} for own in kinds.values())
    yield f"the server computes every sample of {served} operators, of {len(kinds)}"
    yield f"PyTorch {torch.__version__}: ran {len(results)} of {len(tasks)} pairs of an operator and a mode"


def main():
    options = _options()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    names = [name for name in OPERATORS if re.fullmatch(options.ops, name)]
    random.Random(options.seed).shuffle(names)
    tasks = [(name, mode) for mode in options.modes.split(",") for name in names if applies(OPERATORS[name], mode)]
    if options.slice:
        tasks = random.Random(options.seed).sample(tasks, min(options.slice, len(tasks)))
    # Each export would search the whole dispatcher for operators again, which is a third of a small one's time.
    export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)
    export_utils._is_preservable_cia_op = functools.cache(export_utils._is_preservable_cia_op)
    torch.export.export(torch.nn.ReLU(), (torch.zeros(1),)).run_decompositions()  # the workers inherit its imports
    if options.route == "device":
        register()
    gc.freeze()  # or each full collection walks all of PyTorch's objects
    results, reported = {}, 0

    def report():
        if options.report:
            lines = [*_totals(results, tasks), *_faults(results), *_refusals(results), ""]
            options.report.write_text("\n".join(lines))

    for task, verdicts in _run(tasks, options):
        results[task] = verdicts
        for line in _faults({task: verdicts}):
            print(line, flush=True)
        if time.monotonic() > reported + 5:
            report()
            reported = time.monotonic()
    report()
    gc.unfreeze()
    print("\n".join(_totals(results, tasks)))
    return any(_faults(results)) or not results


sys.exit(main())
