"""No optimizer loses its state to another, or to a new client. The reference is Adam in NumPy."""

import numpy as np
import pytest

import tensorwire as tw

START = np.array([1.0, -2.0])
GRADIENTS = np.random.default_rng(0).normal(size=(8, 2))


def expected(turns):
    """The weights after the optimizers named in `turns` have each taken their steps."""
    w, states = START.copy(), {}
    for turn, gradient in zip(turns, GRADIENTS, strict=False):
        first, second, count = states.get(turn, (0, 0, 0))
        first, second, count = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2, count + 1
        states[turn] = first, second, count
        w -= 0.1 * first / (1 - 0.9**count) / (np.sqrt(second / (1 - 0.999**count)) + 1e-8)
    return pytest.approx(w, rel=1e-5)


def train(steps, turns, start=0):
    for turn, gradient in zip(turns, GRADIENTS[start:], strict=False):
        steps[turn](gradient)


def adams(w, names, **options):
    return {name: tw.optim.Adam(w, 0.1, **options).step for name in names}


@pytest.fixture
def rejoin(connect):
    """Trains in a session that is kept, leaves it, and joins it again."""

    def rejoin(turns):
        with connect(keep=True) as first:
            train(adams(first.upload(START, name="w"), sorted(set(turns))), turns)
        return connect(session=first.id, keep=False)

    return rejoin


@pytest.mark.parametrize("turns", ["aaaaaa", "ababab", "abcbca"])
def test_a_rejoined_session_goes_on(rejoin, turns):
    w = rejoin(turns[:3]).tensor("w")
    train(adams(w, sorted(set(turns))), turns[3:], start=3)
    assert w.numpy() == expected(turns)


def test_an_older_optimizer_that_has_not_stepped_since_outlasts_a_rejoin(connect):
    with connect(keep=True) as first:
        steps = adams(w := first.upload(START, name="w"), "a")
        train(steps, "aa")
        train(steps := steps | adams(w, "b"), "b", start=2)
    w = connect(session=first.id, keep=False).tensor("w")
    train(adams(w, "ab"), "ab", start=3)
    assert w.numpy() == expected("aabab")


def test_making_the_optimizer_twice_before_a_step_loses_nothing(rejoin):
    w = rejoin("aaa").tensor("w")
    adams(w, "a")
    train(adams(w, "a"), "aa", start=3)
    assert w.numpy() == expected("aaaaa")


def test_a_rejoined_session_starts_anew_when_told_or_with_new_weights(rejoin):
    session = rejoin("aaa")
    w = session.tensor("w")
    train(adams(w, "b", resume=False), "bb", start=3)
    assert w.numpy() == expected("aaabb")

    session = rejoin("aaa")
    session.tensors()
    train(adams(w := session.upload(START, name="w"), "b"), "bb")
    assert w.numpy() == expected("bb")


def test_state_that_may_not_belong_is_neither_taken_nor_zeroed(rejoin):
    session = rejoin("aaa")
    w = session.tensor("w")
    with pytest.raises(tw.InvalidArguments, match="only a part of this optimizer's state"):
        tw.optim.Adam(w, amsgrad=True)
    w *= 1
    with pytest.raises(tw.InvalidArguments, match="before 'w' was changed"):
        tw.optim.Adam(w)
    train(adams(w, "a", resume=True), "a", start=3)
    assert w.numpy() == expected("aaaa")


@pytest.mark.parametrize("compiles", [False, True])
def test_a_second_optimizer_leaves_the_first_its_state(session, compiles):
    w, prepared = session.upload(START, name="w"), session.compile if compiles else lambda step: step
    steps = {"a": prepared(tw.optim.Adam(w, 0.1).step)}
    train(steps, "aa")
    steps["b"] = prepared(tw.optim.Adam(w, 0.1).step)
    train(steps, "babba", start=2)
    assert w.numpy() == expected("aababba")


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_checkpoint_holds_both(connect, tmp_path, loads_first):
    session, path = connect(), tmp_path / "run.safetensors"
    steps = adams(w := session.upload(START, name="w"), "a")
    train(steps, "aa")
    steps |= adams(w, "b")
    train(steps, "b", start=2)
    session.save(path)

    session = connect()
    if loads_first:
        steps = adams(w := session.load(path)["w"], "ab", resume=True)
    else:
        steps = adams(w := session.upload(START, name="w"), "ab")
        session.load(path)
    train(steps, "abab", start=3)
    assert w.numpy() == expected("aababab")


def test_an_optimizer_that_is_replaced_leaves_nothing_behind(session, usage):
    w, counts = session.upload(START, name="w"), []
    for _ in range(4):
        optimizer = tw.optim.Adam(w, 0.1)
        optimizer.step(GRADIENTS[0])
        session.wait(), session.wait()
        counts.append(usage(session.id)["tensors"])
    assert counts[1] == counts[-1]
    assert session.tensors().keys() == {"w", "w.exp_avg", "w.exp_avg_sq", "w.step"}


def test_state_does_not_overwrite_a_parameter(session):
    with pytest.raises(tw.InvalidArguments, match=r"needs the name 'w\.step'"):
        tw.optim.Adam([session.upload(1.0, name="w"), session.upload(1.0, name="w.step")])


def test_f64_weights_have_f64_state_and_an_f64_rate(session):
    w = session.upload(START, dtype="f64")
    step = session.compile(tw.optim.Adam(w, 0.1).step)
    for gradient in GRADIENTS[:3]:
        step(session.upload(gradient, dtype="f64"))
    np.testing.assert_allclose(w.numpy(), expected("aaa").expected, rtol=1e-13)
    clipped, _ = tw.optim.clip_by_global_norm(session.upload([3.0], dtype="f64"), 0.1)
    np.testing.assert_allclose(clipped.numpy(), 3 * 0.1 / (3 + 1e-6), rtol=1e-13)
    tw.optim.SGD(w := session.upload([0.0], dtype="f64")).step(w + 1, learning_rate=0.1)
    assert w.item() == -0.1
