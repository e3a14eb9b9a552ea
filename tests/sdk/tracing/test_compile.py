"""A compiled function does what it would do uncompiled, or says why it cannot."""

import functools
import random
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensorwire as tw
from tensorwire import ops

GAIN = 2


def builds(proxy):
    return sum(request.path.endswith("/primitives") for request in proxy.seen)


def test_only_new_dims_dtypes_and_settings_build(proxy, proxied):
    scaled = proxied.compile(lambda x, by, *, axis=0: (x * by).sum(axis))
    x = np.arange(6.0).reshape(2, 3)
    for values, by, axis, expected in [
        (x, 0.5, 0, 1),
        (x + 1, 0.25, 0, 1),
        (x.tolist(), np.float32(3), 0, 1),
        (x[:1], 0.5, 0, 2),
        (x.astype(np.uint8), 0.5, 0, 3),
        (x, 0.5, 1, 4),
        (x, 2, 0, 5),
        (x, 7.0, 0, 5),
    ]:
        assert scaled(values, by, axis=axis).numpy().tolist() == (np.array(values) * by).sum(axis).tolist()
        assert builds(proxy) == expected


def test_structures_pass_in_and_out(session):
    Pair = namedtuple("Pair", "a b")
    held = session.upload([5.0])
    function = session.compile(
        lambda pair, more: {"sum": pair.a + more[0], "rest": Pair(pair.b, [held, more[0], None])}
    )
    result = function(Pair(np.ones(1), "text"), [session.upload([2.0])])
    assert (result["sum"].item(), result["rest"].a) == (3, "text")
    assert [own if own is None else own.item() for own in result["rest"].b] == [5, 2, None]
    assert session.compile(lambda: 7)() == 7


def test_a_warning_names_what_keeps_changing(session):
    rate, x = 0, session.upload(1.0)
    function = session.compile(lambda: x * rate)
    with pytest.warns(RuntimeWarning, match="because rate changed") as caught:
        for rate in range(16):  # noqa: B007
            function()
    assert caught[0].filename == __file__


class TestCapturedValues:
    def test_a_reassigned_variable_is_seen(self, session, monkeypatch):
        w, shift = session.upload(1.0), np.zeros(1)
        function = session.compile(lambda: w * GAIN + shift)
        assert function().item() == 2
        old, w = w, w + 1
        assert function().item() == 4 and old.item() == 1
        shift = np.ones(1)
        assert function().item() == 5
        monkeypatch.setitem(globals(), "GAIN", 10)
        assert function().item() == 21

    @pytest.mark.parametrize("slots", [False, True])
    @pytest.mark.parametrize("way", ["closure", "method", "partial", "argument", "gradient"])
    def test_so_is_one_deep_in_a_model(self, session, slots, way):
        @dataclass(slots=slots)
        class Layer:
            weights: dict
            is_on: bool = True
            calls: int = 0

            def __call__(self, x):
                return self.forward(x) if self.is_on else x

            def forward(self, x):
                traces.append(x)
                return x * self.weights["w"]

        @dataclass
        class Model:
            layers: list

            def forward(self, x):
                return functools.reduce(lambda x, layer: layer(x), self.layers, x)

        traces, model = [], Model([Layer({"w": session.upload(2.0)})])
        function = {
            "closure": session.compile(lambda x: model.forward(x)),
            "method": session.compile(model.forward),
            "partial": session.compile(functools.partial(Model.forward, model)),
            "argument": functools.partial(session.compile(lambda own, x: own.forward(x)), model),
            "gradient": lambda x, both=session.compile(tw.value_and_grad(model.forward)): both(x)[1],  # noqa: B008
        }[way]
        assert function(1.0).item() == 2
        model.layers[0].calls += 1
        model.layers[0].weights["w"] += 1
        assert function(1.0).item() == 3 and len(traces) == 1
        model.layers[0].weights["w"] = session.upload(4.0)
        assert function(1.0).item() == 4
        model.layers.append(Layer({"w": session.upload(5.0)}))
        assert function(1.0).item() == 20
        model.layers[0].is_on = False
        assert function(1.0).item() == 5

    @pytest.mark.parametrize("ones", [np.ones, torch.ones])
    def test_so_is_an_array_that_is_refilled_and_a_key_that_is_added(self, session, ones):
        batch, settings = ones(3), {}
        function = session.compile(lambda x: (x * batch).sum() * settings.get("gain", 1))
        assert function(1.0).item() == 3
        batch[1] = 2
        assert function(1.0).item() == 4
        settings["gain"] = 10
        assert function(1.0).item() == 40

    def test_so_is_an_attribute_by_name_and_the_end_of_a_deque(self, session):
        options, gains = SimpleNamespace(), deque([1], maxlen=1)
        function = session.compile(lambda x: x * getattr(options, "gain", 1) * gains[-1])
        assert function(1.0).item() == 1
        options.gain = 2
        assert function(1.0).item() == 2
        gains.append(3)
        assert function(1.0).item() == 6

    def test_so_is_a_learning_rate_that_the_function_reads(self, session):
        optimizer = tw.optim.SGD(session.upload(1.0))
        function = session.compile(lambda x: x * optimizer.learning_rate)
        for optimizer.learning_rate in (0.5, 0.25):
            assert function(2.0).item() == 2 * optimizer.learning_rate

    def test_a_function_that_counts_or_draws_does_so_at_every_call(self, session):
        count, generator, batches = 0, np.random.default_rng(0), iter(np.arange(3.0))

        def counted(x):
            nonlocal count
            count += 1
            return x + count

        for function in (
            counted,
            lambda x: x + next(batches),
            lambda x: x + generator.random(),
            lambda x: x + np.random.rand(),  # noqa: NPY002
            lambda x: x + random.random(),
        ):
            compiled = session.compile(function)
            assert len({compiled(0.0).item() for _ in range(3)}) == 3

    def test_a_method_can_be_decorated(self, session):
        @dataclass
        class Layer:
            w: tw.Tensor

            @session.compile
            def times(self, x):
                return self.w * x

        assert [Layer(session.upload(w)).times(2.0).item() for w in (1.0, 3.0)] == [2, 6]

    def test_a_name_that_is_written_again_with_other_dims(self, session):
        w = session.upload([1.0], name="w")
        function = session.compile(lambda: (w * 2).sum())
        for values in ([1.0], [3.0], [3.0, 4.0]):
            session.upload(values, name="w")
            assert function().item() == 2 * sum(values)

    def test_a_traced_tensor_may_not_replace_a_weight(self, session):
        params = {"w": session.upload([1.0])}

        def rebind(own):
            own["w"] = own["w"] - 1

        with pytest.raises(tw.InvalidArguments, match=r"stores a traced tensor in params\['w'\].*assign"):
            session.compile(lambda: rebind(params))()
        with pytest.raises(tw.InvalidArguments, match=r"within its arguments.*assign"):
            session.compile(rebind)(params)
        assert params["w"].item() == 1


@pytest.fixture(params=["call by call", "compiled"])
def prepared(request, session):
    return session.compile if request.param == "compiled" else lambda function: function


class TestUpdates:
    def test_each_use_sees_the_value_of_its_moment(self, session, prepared):
        a, b = session.upload([1.0]), session.upload([10.0])
        optimizer = tw.optim.SGD(a, 1.0)

        @prepared
        def function(x, y):
            old = x * 1
            a.assign(b)
            b.assign(old)
            optimizer.step(np.ones(1))
            y += 0.5
            return old, x + 0

        assert session.fetch(*function(a, b), a, b) == [1, 9, 9, 1.5]
        assert session.fetch(*function(a, a), a, b) == [9, 1, 1, 9]
        other = session.upload([7.0])
        assert session.fetch(*function(other, b), a, b, other) == [7, 7, 8, 7.5, 7]

    def test_a_result_is_never_its_argument(self, session, prepared):
        @prepared
        def function(w):
            before = [
                w.astype("f32"),
                w.reshape(1),
                w[:],
                w.T,
                w**1,
                ops.dropout(w, 0),
                *ops.split(w, 1),
                ops.concat([w]),
            ]
            w += 1
            return before

        w = session.upload([1.0])
        assert session.fetch(*function(w), w) == [1] * 8 + [2]

    def test_descent_by_hand(self, session, prepared):
        params = [session.upload([[1.0, 2.0], [3.0, 4.0]], format="ba"), session.upload(4.0, dtype="bf16")]

        @prepared
        def step(rate):
            _, gradients = tw.value_and_grad(lambda own: (own[0] ** 2).sum() + own[1] ** 2)(params)
            for w, gradient in zip(params, gradients, strict=True):
                w -= rate * gradient

        step(0.25), step(0.125)
        assert params[0].numpy().tolist() == [[0.375, 0.75], [1.125, 1.5]] and params[1].item() == 1.5
        assert [str(w.desc) for w in params] == ["[2, 2] f32 ba", "[] bf16"]

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            (lambda x: x.__itruediv__(255), "u8 cannot take values of f32"),
            (lambda x: x.assign(np.array([0.5, 1.5])), "cannot hold 0.5"),
            (lambda x: x.__iadd__(np.ones((3, 2), np.uint8)), r"dims \[2\] cannot take \[3, 2\]"),
        ],
    )
    def test_a_tensor_keeps_its_dims_and_dtype(self, session, prepared, change, words):
        with pytest.raises(tw.InvalidArguments, match=words):
            prepared(change)(session.upload(np.ones(2, np.uint8)))


class TestGradients:
    def test_other_results_come_along(self, session, prepared):
        def function(w, x):
            return (w["a"] * x).sum(), {"twice": w["a"] * 2, "best": ops.argmax(w["a"])}

        params = {"a": session.upload([1.0, 2.0]), "unused": (session.upload([3.0]),)}
        (loss, more), gradients = prepared(tw.value_and_grad(function))(params, np.array([5.0, 6.0]))
        results = session.fetch(loss, more["twice"], more["best"], gradients["a"], gradients["unused"][0])
        assert [own.tolist() for own in results] == [17, [2, 4], 1, [5, 6], [0]]

    def test_a_closure_counts_but_another_argument_and_a_detached_use_do_not(self, session, prepared):
        w = session.upload(3.0)
        function = tw.value_and_grad(lambda own, other: own + 10 * w + 100 * other + 1000 * ops.detach(own))
        assert prepared(function)(w, w)[1].item() == 11

    def test_dropout_draws_anew_and_its_gradient_has_its_mask(self, session, prepared):
        def dropped(x, p):
            both = ops.stack([ops.dropout(x, p), ops.dropout(x, p)])
            return both.sum(), both

        function = prepared(lambda x, p: [tw.value_and_grad(dropped)(x, p) for _ in range(2)])
        x, masks = session.upload(np.ones(256)), []
        for seed in (2**64 - 1, None, 2**64 - 1):
            seed and session.seed(seed)
            for (_, both), gradient in function(x, 0.5):
                assert np.array_equal(both.numpy().sum(0), gradient.numpy())
                masks += [row.tobytes() for row in both.numpy()]
        assert len(set(masks)) == 8 and masks[:4] == masks[8:]

    @pytest.mark.parametrize(
        ("function", "values", "words"),
        [
            (lambda w: w * 2, [1.0, 2.0], "one element"),
            (lambda w: 0.0, [1.0], "one element"),
            (lambda w: w.sum(), [1, 2], "only a floating tensor"),
        ],
    )
    def test_refusals(self, session, function, values, words):
        with pytest.raises(tw.InvalidArguments, match=words):
            tw.value_and_grad(function)(session.upload(values))


def test_a_compiled_function_within_another_keeps_its_options(session):
    w = session.upload([[1 + 2**-10], [0]])
    wide, narrow = (session.compile(lambda x: x @ w, compute_dtype=dtype) for dtype in (None, "bf16"))
    both = session.compile(lambda x: (wide(x), narrow(x)))
    assert session.fetch(*both(np.ones((1, 2)))) == [1 + 2**-10, 1]


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x, session: x.numpy(), tw.InvalidArguments, r"numpy\(\) inside a traced function"),
        (lambda x, session: float(x), tw.InvalidArguments, "return what you want to read"),
        (lambda x, session: np.exp(x), tw.InvalidArguments, "compute with tw.ops"),
        (lambda x, session: x if x > 0 else -x, TypeError, "tw.ops.where"),
        (lambda x, session: session.upload(1.0), tw.InvalidArguments, "happen once"),
        (lambda x, session: session.seed(1), tw.InvalidArguments, "happen once"),
        (lambda x, session: ops.leaky_relu(x, x), tw.InvalidArguments, "slope is a setting"),
    ],
)
def test_what_cannot_be_traced(session, function, error, words):
    with pytest.raises(error, match=words):
        session.compile(function)(1.0, session)
    assert (session.upload(1.0) + 1).item() == 2


def test_tensors_from_elsewhere_are_refused(connect):
    session, escaped, foreign = connect(), [], connect().upload(1.0)
    session.compile(escaped.append)(1.0)
    for use in (escaped[0].numpy, lambda: escaped[0] + 1, session.compile(lambda: escaped[0] + 1)):
        with pytest.raises(tw.InvalidArguments, match="no values outside the function"):
            use()
    for use in (lambda x: x + foreign, lambda x: foreign + x):
        for way in (use, session.compile(use)):
            with pytest.raises(tw.InvalidArguments, match="session"):
                way(session.upload(1.0))


def test_threads_share_a_compiled_function(session):
    total = session.upload(0)
    add = session.compile(lambda x: total.assign(total + x.sum()) * 0 + x.sum())
    with ThreadPoolExecutor(4) as threads:
        sums = list(threads.map(lambda n: add(np.full(1 + n % 3, n)).item(), range(40)))
    assert sums == [n * (1 + n % 3) for n in range(40)] and total.item() == sum(sums)


def test_a_steady_loop_leaves_nothing_behind(session, usage):
    w = session.upload(np.ones(1000))
    step, used = session.compile(lambda x: w.assign(w * x).sum()), []
    for _ in range(6):
        step(np.ones(1000)).item()
        used.append(usage(session.id)["tensors"])
    assert len(set(used[2:])) == 1
