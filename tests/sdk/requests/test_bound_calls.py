"""A repeated call costs the same for any number of weights, and still sees all that happens to them."""

import json
import sys

import numpy as np
import pytest

import tensorwire as tw
from tests.sdk.counting import PLUS_ONE
from tests.sdk.proxy import drop_answer, drop_request, refusal


def python_lines(function):
    """How many lines of Python a call runs on this thread."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def cost(proxy, call):
    """The lines and the bytes of JSON that a call takes once it is warm. How an answer is split adds a few lines."""
    for _ in range(3):
        call()
    lines = min(python_lines(call) for _ in range(3))
    return lines, len(json.dumps(proxy.executions[-1].fields))


def assert_same_cost(few, many):
    assert many[0] < few[0] + 40 and many[1] < few[1] + 30


class Layer:
    def __init__(self, session):
        self.weight, self.gain = session.upload([1.0]), 2


def test_the_cost_of_a_compiled_call_does_not_grow_with_the_weights(proxy, proxied):
    def measured(count):
        layers = [Layer(proxied) for _ in range(count)]

        @proxied.compile
        def step(x):
            for layer in layers:
                layer.weight.assign(layer.weight + layer.gain)
            return sum([layer.weight for layer in layers]) + x

        found = cost(proxy, lambda: step(np.ones(1, np.float32)).item())
        assert step(np.ones(1, np.float32)).item() == 15 * count + 1
        return found

    assert_same_cost(measured(2), measured(60))


def test_weights_that_are_passed_at_every_call_are_bound_too(proxy, proxied):
    total = proxied.compile(lambda weights, x: tw.ops.add_all(weights) + x)
    weights = [proxied.upload([float(number)]) for number in range(30)]
    for number in range(3):
        assert total(weights, proxied.upload([1.0 * number])).item() == 435 + number
    assert len(proxy.executions[-1].fields["ops"][0]["args"]) == 2
    weights[3] = proxied.upload([103.0])
    result = total(weights, proxied.upload([0.0]))
    del weights
    assert result.item() == 535


def test_the_cost_of_an_onnx_call_does_not_grow_with_the_weights(proxy, proxied, tmp_path):
    onnx = pytest.importorskip("onnx")

    def measured(count):
        nodes = [onnx.helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(count)]
        weights = [onnx.numpy_helper.from_array(np.float32([[1, n], [0, 1]]), f"w{n}") for n in range(count)]
        x, y = ([onnx.helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, 2])] for n in (0, count))
        graph = onnx.helper.make_graph(nodes, "chain", x, y, weights)
        onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
        model = proxied.load_onnx(tmp_path / "m.onnx")
        proxy.seen.clear()
        results = proxied.fetch(*(model([[x, 0]])[f"x{count}"] for x in (1, 2)))
        assert np.array_equal(results, [[[x, x * sum(range(count))]] for x in (1, 2)]) and len(proxy.executions) == 1
        return cost(proxy, lambda: model([[1, 0]])[f"x{count}"].numpy())

    assert_same_cost(measured(2), measured(60))


@pytest.fixture
def counter(proxied):
    """A named tensor, and a warm compiled function that adds 1 to it and gives the sum."""
    tensor = proxied.upload([0.0], name="count")
    step = proxied.compile(lambda: tensor.assign(tensor + 1) + 0)
    assert [step().item() for _ in range(2)] == [1, 2]
    return tensor, step


def test_an_upload_overtakes_no_bound_call(proxied, counter):
    _, step = counter
    before = step()
    proxied.upload([10.0], name="count")
    assert proxied.fetch(before, step()) == [3, 11]


def test_other_streams_keep_their_place_among_bound_calls(proxied, counter):
    (tensor, step), side, plus_one = counter, proxied.stream("side"), proxied.primitive(PLUS_ONE)
    step()
    assert plus_one(side, src=tensor).dst.item() == 4
    unsent = plus_one(side, src=tensor).dst
    assert step().item() == 4 and unsent.item() == 4
    plus_one(side, src=tensor, dst=tensor)
    assert step().item() == 6


def test_a_bound_call_refuses_a_tensor_that_was_freed_or_whose_write_was_refused(proxy, proxied, counter):
    tensor, step = counter
    proxied.primitive(PLUS_ONE)(src=5, dst=tensor)
    proxy.faults.append(refusal(413, "limit_exceeded"))
    for use in (proxied.wait, step, step):
        with pytest.raises(tw.LimitExceeded):
            use()
    proxied.upload([7.0], name="count")
    assert step().item() == 8
    tensor.free()
    with pytest.raises(tw.TensorNotFound, match="was freed"):
        step()


def test_a_call_that_the_server_has_forgotten_is_bound_again(proxy, counter):
    _, step = counter
    proxy.faults.append(refusal(404, "call_not_found"))
    assert step().item() == 3
    refused, again = proxy.executions[-2:]
    assert refused.sequence == again.sequence and "bind" not in refused.fields["ops"][0]
    assert list(again.fields["ops"][0]["bind"].values()) == ["count"]


@pytest.mark.parametrize("fault", [drop_request, drop_answer])
def test_calls_in_flight_run_once_and_in_order(proxy, proxied, fault):
    digits = proxied.upload(0)
    append = proxied.compile(lambda digit: digits.assign(digits * 10 + digit))
    proxied.wait()
    proxy.faults.extend([fault] * 4)
    for digit in range(1, 10):
        append(np.int64(digit))
    assert digits.item() == 123456789
