"""A program may spell each distinct descriptor once, and the server resolves each once."""

import json

import numpy as np
import pytest

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.programs import resolve
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.programs.workbench import Workbench, op, program

X = {"dims": [2, 3], "dtype": "f32", "format": "ab"}


def layers(count):
    ops = [op("eltwise", f"src=x{i} dst=x{i + 1}", algorithm="tanh") for i in range(count)]
    return program({"x0": X}, ops, [f"x{count}"], wrt=["x0"])


def training_step(count, short=False):
    model, args = layers(count), f"x0=x0 workspace=w x{count}=y"
    forward = op(args=args, **model, prop="forward_training")
    backward = op(args=f"x0=x0 workspace=w diff_x{count}=y diff_x0=gradient", **model, prop="backward")
    if short:
        backward["primitive"] = {"backward_of": 0}
    return program({"x0": X}, [forward, backward], ["gradient"])


def test_the_short_spelling_is_the_same_program():
    operation = resolve_json(training_step(5))
    short = json.loads(json.dumps(resolve_json(training_step(5, short=True)).descriptor._to_short_json()))
    assert short["ops"][1]["primitive"] == {"backward_of": 0}
    assert [len(own["primitives"]) for own in (short, *short["primitives"])] == [1, 1]
    assert resolve_json(short).key == operation.key
    bench = Workbench(x0=np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3))
    y, slope = bench["x0"].astype(np.float64), 1
    for _ in range(5):
        y = np.tanh(y)
        slope = slope * (1 - y * y)
    np.testing.assert_allclose(bench.run(short)["gradient"], y * slope, rtol=1e-5)


def test_more_layers_cost_no_more_checks(monkeypatch):
    shorts = [resolve_json(training_step(count, short=True)).descriptor._to_short_json() for count in (200, 400)]
    checked, check, counts = [], resolve.check_arguments, []
    monkeypatch.setattr(resolve, "check_arguments", lambda *args, **named: checked.append(check(*args, **named)))
    for short in shorts:
        checked.clear()
        resolve_json(short)
        counts.append(len(checked))
    assert counts[0] == counts[1] <= 6


def test_keys_are_those_that_saved_sessions_hold():
    forward = resolve_json(layers(2) | {"prop": "forward_training"})
    assert (forward.key[:16], forward.workspace_key[:16]) == ("3eca696eab04b909", "dd2a76ddeabc146e")


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([(1, "x", "y")], r"ops\[0\].*has 1 primitives, got 1"),
        ([(-1, "x", "y")], "has 1 primitives, got -1"),
        ([(True, "x", "y")], "needs a descriptor"),
        ([({"backward_of": 0}, "x", "y")], "needs the index of an earlier op"),
        ([(0, "x", "y"), (0, "y", "z"), (0, "z", "z")], r"ops\[2\].*assigned twice"),
        ([(0, "x", "y"), (0, "nowhere", "z")], "no earlier op writes it"),
        ([(0, "x", "y"), (0, "other", "z")], "needs a tensor of"),
    ],
)
def test_a_wrong_op_is_refused_although_its_descriptor_is_known(ops, message):
    listed = [{"primitive": index, "args": {"src": src, "dst": dst}} for index, src, dst in ops]
    relu = {"kind": "eltwise", "algorithm": "relu", "src": X}
    with pytest.raises(InvalidArguments, match=message):
        resolve_json(program({"x": X, "other": {"dims": [5]}}, listed, ["y"], primitives=[relu]))
