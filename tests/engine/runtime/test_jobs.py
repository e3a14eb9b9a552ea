"""Faults in the middle of a request."""

import numpy as np
import pytest

from tensorwire_engine.core.errors import IndexOutOfRange, OutOfMemory
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.pool import Account
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.wire.request import parse_request


def test_an_update_that_faults_keeps_the_value_before_it(engine_name):
    """The ops after it would reuse the memory of that value, which this same request made."""
    session = Session(Engines().get(engine_name))
    state = ("weights", "exp_avg", "exp_avg_sq")
    inputs = {name: np.float32([0]) for name in state} | {"diff_weights": np.float32([2])}
    inputs |= {"learning_rate": np.float32([0.5]), "good": np.int64([1]), "bad": np.int64([0])}
    uploads = [session.upload(MemoryDesc([1], values.dtype)) for values in inputs.values()]
    for upload, values in zip(uploads, inputs.values(), strict=True):
        upload.fill(values.view(np.uint8))

    same = {name: name for name in (*state, "diff_weights", "learning_rate")}
    ops = [{"primitive": {"kind": "adamw"}, "args": same | {"step": step}} for step in ("good", "bad")]
    ops += [{"primitive": {"kind": "reorder"}, "args": {"src": "diff_weights", "dst": f"copy{i}"}} for i in range(4)]
    with pytest.raises(IndexOutOfRange, match=r"ops\[1\]"):
        session.run(parse_request({"inputs": [{"name": name} for name in inputs], "ops": ops}), uploads)

    after_one_step = [out.read().view(np.float32)[0] for out in session.run(parse_request({"fetch": state})).outputs]
    assert after_one_step == pytest.approx([-0.5, 0.2, 0.004], rel=1e-4)


def test_a_block_that_the_device_cannot_allocate_at_once_is_refused():
    engine = Engines().get("cpu")
    engine.device.largest_allocation = 4096
    with pytest.raises(OutOfMemory, match="4,096 at once"):
        engine.pool.take(4097, Account())
