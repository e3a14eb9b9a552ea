"""Engines on which small tensors reach the tensor cores, real ones or emulated, and each tile in turn."""

from dataclasses import replace
from pathlib import Path

import pytest

from tensorwire_engine.backends.opencl import skeleton
from tensorwire_engine.backends.opencl import tensor_cores as cores
from tensorwire_engine.backends.opencl.tiles import DEFAULT_TABLE
from tensorwire_engine.backends.opencl.tuning import tuning_for
from tests.engine.harness import poisoned_engine

_EMULATION = Path(__file__).with_name("emulated_cores.cl").read_text("utf-8")


def has_cores():
    return bool(_own_tuning().cores)


def engine_with(monkeypatch, loop, tile=None, **changes):
    """`tile` picks one by its place in the table, and wraps around."""
    own = _own_tuning()
    if loop == "mma" and not own.cores:
        _emulate(monkeypatch)
    elif loop not in (*own.cores, "portable"):
        pytest.skip(f"the device has no {loop}")
    timings = list(DEFAULT_TABLE[loop].items())
    tiles = DEFAULT_TABLE | own.tiles | ({} if tile is None else {loop: dict([timings[tile % len(timings)]])})
    engine = poisoned_engine("opencl", purpose=f"{loop} {tile} {changes}")
    chosen = {"tuned_from": 0, "compute_units": 132, "cores": () if loop == "portable" else (loop,), "tiles": tiles}
    engine.device.tuning = replace(own, **chosen | changes)
    return engine


def kernels(outputs):
    return [launch.kernel for launch in outputs.primitive.launches]


def _own_tuning():
    return tuning_for(poisoned_engine("opencl").device.driver_device)


def _emulate(monkeypatch):
    real_file, real_macros = skeleton.kernel_file, cores.Cores.macros

    def macros(self):
        return real_macros(self) | {"LEFT_TYPE": self.left, "RIGHT_TYPE": self.right, "ITEM_BYTES": self.left.itemsize}

    monkeypatch.setattr(skeleton, "kernel_file", lambda name: _EMULATION if name == "tensor_cores" else real_file(name))
    monkeypatch.setattr(cores.Cores, "macros", macros)
