"""A program whose intermediates are more than the device allocates at once."""

import pytest

from tensorwire_engine.core.errors import OutOfMemory
from tensorwire_engine.engines import Engines

from .test_bound_calls import Model, contents, engine_of, run, state_of

ROWS = 512
ACTIVATION_BYTES = ROWS * 16 * 4


def limited(engine_name, largest_allocation):
    engine = Engines().get(engine_name)
    engine.device.largest_allocation = largest_allocation
    return Model(engine, layers=8)


def test_the_scratchpad_is_cut_into_segments(engine_name):
    largest = 5 * ACTIVATION_BYTES // 2
    results = []
    for model in (Model(engine_of(engine_name), layers=8), limited(engine_name, largest)):
        session = model.session()
        losses = [contents(model.step(session, ROWS, bound)) for bound in (False, "bind", True)]
        results.append((losses, state_of(model, session)))
        assert session.stream("default").scratchpad_bytes > 3 * largest
        session.close()
    assert results[0] == results[1]


def test_an_intermediate_that_fits_no_segment_is_refused():
    model = limited("cpu", 3 * ACTIVATION_BYTES // 2)
    wide = {"dims": [2 * ROWS, 16]}
    ops = [
        {"primitive": {"kind": "fill", "value": 1, "dst": wide}, "args": {"dst": "wide"}},
        {
            "primitive": {"kind": "reduction", "algorithm": "sum", "dst": {"dims": [1, 1]}},
            "args": {"src": "wide", "dst": "y"},
        },
    ]
    program = {"kind": "program", "inputs": [], "outputs": ["y"], "ops": ops, "fuse": False}
    with pytest.raises(OutOfMemory, match="at once"):
        run(model.session(), {"ops": [{"primitive": program, "args": {"y": "y"}}]})
