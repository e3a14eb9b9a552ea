import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from tests.sdk.counting import PLUS_ONE, Counter
from tests.sdk.proxy import refusal

MIB = 2**20
LOSS = tw.CrossEntropy(src={"dims": [1, 2]})


def test_calls_travel_as_one_request_when_values_are_read(proxy, proxied):
    plus_one = proxied.primitive(PLUS_ONE)
    x = first = proxied.upload([0.0])
    for _ in range(50):
        x = plus_one(src=x).dst
    assert not proxy.executions
    assert proxied.fetch(x, first, x) == [50, 0, 50]
    (request,) = proxy.executions
    assert {op["primitive"] for op in request.fields["ops"]} == {plus_one.id}
    assert len(request.fields["free"]) == 49


@pytest.mark.parametrize("limit", [{"max_ops": 7}, {"max_json_bytes": 2000}, {"max_body_bytes": 3000}], ids=str)
def test_the_queue_stays_within_the_servers_limits(limited, limit):
    session = limited(**limit)
    add = session.primitive(tw.Binary(algorithm="add", src={"dims": [64]}, src_1={"dims": [64]}))
    totals = [session.upload(np.zeros(64))]
    for number in range(200):
        totals.append(add(src=totals[-1], src_1=number).dst)
    assert [total[0] for total in session.fetch(*totals)] == [n * (n - 1) / 2 for n in range(201)]
    del totals[:-1]
    assert totals[0].numpy()[0] == 19900


def test_a_tensor_over_the_limit_is_refused_before_it_is_sent(limited):
    with pytest.raises(tw.LimitExceeded, match="--max-tensor-bytes") as raised:
        limited(max_tensor_bytes=100).upload(np.zeros(26))
    assert raised.value.limit == 100


def test_a_named_upload_does_not_overtake_earlier_ops(session):
    plus_one = session.primitive(PLUS_ONE)
    results = [plus_one(src=session.upload([value], name="x")).dst for value in (10.0, 20.0)]
    assert session.fetch(*results) == [11, 21]


def test_a_refused_batch_fails_its_results_and_keeps_its_uploads(proxy, proxied):
    plus_one = proxied.primitive(PLUS_ONE)
    x = proxied.upload([5.0])
    y, z = plus_one(src=x).dst, plus_one(src=x).dst
    proxy.faults.append(refusal(507, "out_of_memory"))
    for use in (y.numpy, z.numpy, y.numpy, lambda: plus_one(src=z)):
        with pytest.raises(tw.OutOfMemory, match="the proxy says"):
            use()
    assert plus_one(src=x, dst=y).dst.numpy() == 6


def test_an_old_value_never_stands_in_for_a_refused_one(proxy, proxied):
    counter = Counter(proxied).step()
    assert counter.read() == 1
    counter.step()
    reader = proxied.primitive(PLUS_ONE)(proxied.stream("other"), src=counter.tensor).dst
    proxy.faults.append(refusal(507, "out_of_memory"))
    with pytest.raises(tw.OutOfMemory):
        reader.numpy()


@pytest.mark.parametrize("flush", [False, True])
def test_a_bad_label_raises_and_spares_the_weights(connect, engine_name, flush):
    session = connect(engine=engine_name)
    weights = session.upload([[0.0, 0.0]])
    gradient, sgd = session.primitive(LOSS).backward(), session.primitive(tw.SGD(weights=weights.desc))

    def step(label):
        diff = gradient(src=weights, labels=[label], diff_dst=1).diff_src
        sgd(weights=weights, diff_weights=diff, learning_rate=1)
        return diff

    spoiled = step(2)
    if flush:
        session.flush()
    with pytest.raises(tw.IndexOutOfRange, match="labels from 0 to 1"):
        session.wait()
    with pytest.raises(tw.TensorwireError, match="labels from 0 to 1"):
        spoiled.numpy()
    step(0)
    assert weights.numpy().tolist() == [[0.5, -0.5]]


def test_an_upload_outlives_the_failure_that_its_request_reports(session):
    session.primitive(LOSS)(src=0, labels=[9])
    session.flush()
    x = session.upload([5.0])
    with pytest.raises(tw.IndexOutOfRange):
        session.wait()
    assert x.numpy() == 5


def test_a_failure_in_a_batch_that_left_by_itself_is_raised(limited):
    session = limited(max_ops=2)
    counter = Counter(session)
    session.primitive(LOSS)(src=0, labels=[9])
    with pytest.raises(tw.IndexOutOfRange):
        for _ in range(3):
            counter.step()


def test_dropped_tensors_are_freed_with_the_next_request(session, usage):
    kept, cycle = session.upload([1.0]), [session.upload([2.0])]
    cycle.append(cycle)
    session.wait()
    assert usage(session.id)["tensors"] == 2
    del cycle
    with ThreadPoolExecutor() as pool:
        pool.submit(gc.collect)
    assert kept.numpy() == 1
    assert usage(session.id)["tensors"] == 1


def test_an_idle_client_frees_what_it_dropped(session, usage, eventually):
    tensor = session.upload(np.zeros(MIB))
    assert usage(session.id)["tensors"] == 1
    del tensor
    eventually(lambda: usage(session.id)["tensors"] == 0)


def test_a_dropped_tensor_makes_room_for_the_next(limited):
    session = limited(memory_limit=12 * MIB)
    for value in range(3):
        tensor = session.upload(np.full(2 * MIB, value, np.float32))
        assert tensor.numpy()[-1] == value
        del tensor


def test_free(session, usage):
    tensor = session.upload([1.0], name="x")
    tensor.free()
    tensor.free()
    assert usage(session.id)["tensors"] == 0
    with pytest.raises(tw.TensorNotFound, match="was freed"):
        tensor.numpy()


def test_a_tensor_cannot_be_copied_into_a_second_owner(session):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(session.upload([1.0]))


def test_streams_give_the_results_of_one_queue(session):
    random = np.random.default_rng(0)
    streams = [None, session.stream("a"), session.stream("b")]
    add = session.primitive(
        tw.Binary(algorithm="add", src={"dims": [], "dtype": "s64"}, src_1={"dims": [], "dtype": "s64"})
    )
    expected = [1, 2, 3, 4]
    tensors = [session.upload(value) for value in expected]
    for step in range(150):
        stream, (a, b, c) = streams[random.integers(3)], random.integers(4, size=3)
        tensors[c] = add(stream, src=tensors[a], src_1=tensors[b], dst=tensors[c] if step % 2 else None).dst
        expected[c] = expected[a] + expected[b]
        if stream and step % 10 == 0:
            stream.flush()
    assert session.fetch(*tensors) == expected


def test_a_failure_stays_on_its_stream(session):
    stream = session.stream("risky")
    counter = Counter(session).step()
    session.primitive(LOSS)(stream, src=0, labels=[9])
    stream.flush()
    assert counter.read() == 1
    with pytest.raises(tw.IndexOutOfRange):
        stream.wait()


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_a_session(session, own_streams):
    shared, plus_one = Counter(session), session.primitive(PLUS_ONE)

    def work(index):
        stream = session.stream(f"s{index}") if own_streams else None
        x = session.upload([1000.0 * index], stream=stream)
        for step in range(1, 26):
            plus_one(stream, src=shared.tensor, dst=shared.tensor)
            x = plus_one(stream, src=x).dst
            assert x.numpy() == 1000 * index + step

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert shared.read() == 100


@pytest.mark.parametrize("stream", ["default", "side"])
def test_an_upload_does_not_overtake_a_read_whose_handle_is_gone(session, stream):
    plus_one, stream = session.primitive(PLUS_ONE), session.stream(stream)
    session.upload([1.0], name="x")
    result = plus_one(stream, src=session.tensor("x")).dst
    assert session.upload([5.0], name="x").numpy() == 5
    assert result.numpy() == 2


def test_the_servers_counts_are_no_limit_to_a_client(limited):
    session = limited(max_inputs=2, max_fetches=3, max_primitives=1, cache_capacity=1)
    adders = [session.primitive(tw.Eltwise(algorithm="linear", beta=beta, src={"dims": []})) for beta in range(7)]
    assert session.fetch(*(add(src=10).dst for add in adders)) == list(range(10, 17))
