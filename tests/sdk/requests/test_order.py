"""Whatever the streams, names, drops and limits, results are those of the order of the calls."""

import random

import pytest

import tensorwire as tw
from tests.sdk.counting import PLUS_ONE

ONE = {"dims": [1]}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sample(every=2)
def test_random_calls_agree_with_plain_python(limited, seed):
    draw, session = random.Random(seed), limited(max_ops=5, max_inputs=3)
    streams = [None, session.stream("a"), session.stream("b")]
    plus_one, sgd = session.primitive(PLUS_ONE), session.primitive(tw.SGD(weights=ONE))
    named, held = {}, []  # a value is a list of one, which the handles of a tensor share

    def pick():
        if named and (not held or draw.random() < 0.2):
            name = draw.choice(list(named))
            return session.tensor(name), named[name]
        return draw.choice(held)

    def write(make, value):
        name = draw.choice([None, None, "x", "y"])
        cell = named.setdefault(name, [0]) if name else [0]
        cell[0], tensor = value, make(name)
        if not name or draw.random() < 0.2:
            held.append((tensor, cell))

    def step():
        stream = draw.choice(streams)
        action = draw.choice(["upload"] * 3 + ["op", "op", "in place", "update", "drop", "drop", "flush", "read"])
        if action == "upload" or not (named or held):
            value = draw.randrange(1000)
            return write(lambda name: session.upload([float(value)], name=name, stream=stream), value)
        tensor, cell = pick()
        if action == "op":
            write(lambda name: plus_one(stream, src=tensor, dst=name).dst, cell[0] + 1)
        elif action == "in place":
            plus_one(stream, src=tensor, dst=tensor)
            cell[0] += 1
        elif action == "update":
            sgd(stream, weights=tensor, diff_weights=3, learning_rate=1)
            cell[0] -= 3
        elif action == "drop":
            del held[: draw.randrange(4)]
        elif action == "flush":
            (stream or session).flush()
        else:
            assert tensor.numpy() == cell
        return None

    for _ in range(100):
        for _ in range(10):
            step()
        assert [value.tolist() for value in session.fetch(*(tensor for tensor, _ in held))] == [c for _, c in held]
