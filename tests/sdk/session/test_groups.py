"""Collectives among sessions of the shared server, against NumPy."""

import time

import ml_dtypes
import numpy as np
import pytest

import tensorwire as tw
from tensorwire import ops
from tensorwire_engine.compiler.collective import CollectiveLaunch
from tensorwire_engine.runtime.group import Group

SHAPES = [(5, 3, 2), (), (0, 4), (7,)]


@pytest.fixture
def group(connect):
    def group(size, engines=("cpu",), **options):
        sessions = [connect(engine=engines[rank % len(engines)]) for rank in range(size)]
        tw.form_group(sessions, **options)
        return sessions

    return group


def collective(descriptor, tensors):
    endings = ["", *(f"_{index}" for index in range(1, len(tensors)))]
    results = ops.run(descriptor, **{f"src{ending}": own for ending, own in zip(endings, tensors, strict=True)})
    return [results[f"dst{ending}"] for ending in endings]


def on_each(sessions, function):
    """Sends every member's ops before it reads any."""
    results = [function(rank, session) for rank, session in enumerate(sessions)]
    for session in sessions:
        session.flush()
    return [session.fetch(*tensors) for session, tensors in zip(sessions, results, strict=True)]


@pytest.mark.opencl_sample(0)
@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[:1]])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_the_three_collectives_whatever_each_members_engine_and_layout(group, engine_name, dtype, shapes):
    sessions, draw = group(3, (engine_name, "cpu", "numpy")), np.random.default_rng(0)
    scale = 2**55 if dtype == "int64" else 1
    values = [[draw.integers(-9, 9, shape).astype(dtype) * scale + 1 for shape in shapes] for _ in sessions]
    by_tensor = [np.stack(own) for own in zip(*values, strict=True)]

    def run(rank, session):
        formats = [["abc", "cab", "aBc2b"][rank], None, None, None]
        own = [session.upload(array, format=format) for array, format in zip(values[rank], formats, strict=False)]
        kinds = tw.AllReduce(members=3), tw.AllGather(members=3), tw.GroupBroadcast(members=3, root=1)
        return [result for kind in kinds for result in collective(kind, own)]

    expected = [*(own.sum(0) for own in by_tensor), *by_tensor, *values[1]]
    for results in on_each(sessions, run):
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(("wire_dtype", "rounding"), [(None, 2**-24), ("bf16", 2**-8)])
def test_a_sum_has_the_same_bits_on_every_member_and_in_every_run(group, wire_dtype, rounding):
    values = np.random.default_rng(1).standard_normal((4, 100_003), np.float32)
    kind = tw.AllReduce(members=4, wire_dtype=wire_dtype)
    runs = [on_each(group(4), lambda rank, own: collective(kind, [own.upload(values[rank])])) for _ in range(2)]
    first, *others = [result for run in runs for (result,) in run]
    assert all(own.tobytes() == first.tobytes() for own in others)
    assert (abs(first - values.sum(0, np.float64)) <= 4 * rounding * abs(values).sum(0)).all()
    assert (first.astype(ml_dtypes.bfloat16) == first).all() == (wire_dtype == "bf16")


def test_a_program_neither_drops_nor_merges_nor_folds_a_collective(group):
    """The second member's first op is unused, its next two are equal, and all three read only a constant."""
    sessions = group(2)
    weights = [session.upload([1.0, 2.0]) for session in sessions]

    def total(x):
        return collective(tw.AllReduce(members=2), [x])[0]

    steps = [
        sessions[0].compile(lambda x: [total(x), total(x * 2), total(x * 3)]),
        sessions[1].compile(lambda x: [total(weights[1]), total(weights[1]), total(weights[1]), x][1:]),
    ]
    for x in 10.0, 100.0:
        first, second = on_each(sessions, lambda rank, own: steps[rank](own.upload([x, x])))  # noqa: B023
        assert np.array_equal(first, [[x * n + 1, x * n + 2] for n in (1, 2, 3)])
        assert np.array_equal(second[:2], first[1:])


@pytest.mark.parametrize("wire_dtype", [None, pytest.param("bf16", marks=pytest.mark.exhaustive)])
def test_sums_in_place_leave_every_other_value_alone(group, wire_dtype):
    """The sources are an input, a value that is read again, one that is listed twice, a view and an unaligned one."""
    kind, inputs = tw.AllReduce(members=2, wire_dtype=wire_dtype), np.arange(32.0).reshape(2, 4, 4) % 5

    def program(x, total):
        kept, twice = x + 1, x + 2
        first = total([x, kept, twice, twice, (x + 3).T, x + 4, x[0, :3] + 5, x + 6])
        second = total(first)
        third = total(second)
        return [kept * 1, second[2] * 1, *(own * 1 for own in third)]

    def run(rank, session):
        return session.compile(lambda x: program(x, lambda own: collective(kind, own)))(session.upload(inputs[rank]))

    sums = [sum(own) for own in zip(*(program(x, list) for x in inputs), strict=True)]
    for x, results in zip(inputs, on_each(group(2, ("cpu", "numpy")), run), strict=True):
        for ours, theirs in zip(results, [x + 1, sums[1] * 2, *(own * 4 for own in sums[2:])], strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_on_the_cpu_intermediates_travel_without_a_copy(group, monkeypatch):
    launches, begin = [], Group.begin
    monkeypatch.setattr(Group, "begin", lambda own, run: launches.append(run.launches) or begin(own, run))

    def program(x):
        first, second = collective(tw.AllReduce(members=2), [x + 1, x[:16] + 2])
        return [first * 2, second * 2]

    results = on_each(group(2), lambda rank, own: own.compile(program)(np.ones(32)))
    assert [own.tolist() for own in results[0]] == [[8] * 32, [12] * 16]
    assert [isinstance(own, CollectiveLaunch) for own in launches[0]] == [False, False, True, True, False, False]
    assert launches[0][2].kernel == "send in place"


@pytest.mark.parametrize("is_compiled", [True, False])
def test_no_member_updates_anything_if_one_fails_a_check_after_the_exchange(group, is_compiled):
    sessions = group(2)
    weights = [session.upload([1.0, 2.0]) for session in sessions]

    def update(w, index):
        (total,) = collective(tw.AllReduce(members=2), [w])
        w += ops.gather(total, index)

    def run(indices):
        for session, w, index in zip(sessions, weights, indices, strict=True):
            if is_compiled:
                session.compile(lambda index, w=w: update(w, index))(np.array([index]))
            else:
                session._scope.run_as_program(lambda: update(w, np.array([index])))  # noqa: B023
            session.flush()

    run([0, 0])
    assert [own.numpy().tolist() for own in weights] == [[3, 4]] * 2
    run([0, 5])
    with pytest.raises(tw.GroupFailed, match="another member has failed"):
        sessions[0].wait()
    with pytest.raises(tw.IndexOutOfRange):
        sessions[1].wait()
    assert [own.numpy().tolist() for own in weights] == [[3, 4]] * 2


def test_messages_that_differ_fail_every_member_and_a_new_group_works(group):
    sessions = group(2)

    def run(sizes):
        return on_each(
            sessions, lambda rank, own: collective(tw.AllReduce(members=2), [own.upload(np.ones(sizes[rank]))])
        )

    with pytest.raises(tw.GroupFailed, match=r"rank 0 has reached its all_reduce of f32 \[\(3,\)\], but rank 1"):
        run([3, 3000])
    with pytest.raises(tw.GroupFailed):
        sessions[1].wait()
    tw.form_group(sessions)
    assert np.array_equal(run([3, 3]), np.full((2, 1, 3), 2))


@pytest.mark.parametrize("cut", [1, pytest.param(35, marks=pytest.mark.exhaustive)])
def test_members_may_cut_their_programs_anywhere_and_a_late_difference_is_found(group, cut):
    sessions = group(2)

    def totals(x, count):
        for _ in range(count):
            (x,) = collective(tw.AllReduce(members=2), [x])
        return x

    def run(rank, session, last):
        x = session.compile(lambda x: totals(x, cut if rank else cut + 2))(np.ones(2))
        return [session.compile(lambda x: totals(totals(x, 2 * rank)[: last[rank]], 1))(x)]

    assert np.array_equal(
        on_each(sessions, lambda rank, own: run(rank, own, [2, 2])), np.full((2, 1, 2), 2.0 ** (cut + 3))
    )
    with pytest.raises(tw.GroupFailed, match="rank 1 runs another op"):
        on_each(sessions, lambda rank, own: run(rank, own, [2, 1]))
    with pytest.raises(tw.GroupFailed):
        sessions[1].wait()


def test_a_silent_member_fails_the_others_after_the_timeout(group):
    waiting, _ = group(2, timeout_seconds=0.2)
    started = time.monotonic()
    with pytest.raises(tw.GroupFailed, match=r"silent for the group's timeout_seconds, 0\.2"):
        collective(tw.AllReduce(members=2), [waiting.upload([1.0])])[0].numpy()
    assert time.monotonic() - started >= 0.2
    assert (waiting.upload([1.0]) + 1).numpy() == 2


@pytest.mark.parametrize("leaver", [0, 1])
def test_leaving_or_closing_ends_a_wait_long_before_the_timeout(group, leaver):
    sessions = group(2, timeout_seconds=3600)
    collective(tw.AllReduce(members=2), [sessions[0].upload([1.0])])
    sessions[0].flush()
    sessions[1].close() if leaver else sessions[0].leave_group()
    with pytest.raises(tw.GroupFailed, match="left"):
        sessions[0].wait()


def test_a_collective_needs_a_group_of_its_size_and_the_default_stream(group, session):
    with pytest.raises(tw.GroupFailed, match="in no group"):
        collective(tw.AllReduce(members=2), [session.upload([1.0])])[0].numpy()
    member, _ = group(2)
    x = member.upload([1.0])
    with pytest.raises(tw.InvalidArguments, match="default stream"):
        member.primitive(tw.AllReduce(members=2, src=x.desc))(member.stream("side"), src=x).dst.numpy()
    with pytest.raises(tw.GroupFailed, match="for 3 members, but the group has 2"):
        collective(tw.AllReduce(members=3), [x])[0].numpy()


@pytest.mark.parametrize(
    "sessions", [lambda own: [], lambda own: own, lambda own: [own, own], lambda own: [own, "url"]]
)
def test_form_group_refuses_what_is_no_list_of_distinct_sessions(session, sessions):
    with pytest.raises(tw.InvalidArguments):
        tw.form_group(sessions(session))
