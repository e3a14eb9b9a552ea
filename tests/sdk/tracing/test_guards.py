"""A compiled function sees every kind of change to what it reads, and is not traced again without one."""

import abc
import argparse
import array
import contextvars
import copy
import cProfile
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import operator
import os
import pathlib
import random
import sys
import threading
import time
import types
import weakref
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest

import tensorwire as tw
from tensorwire import ops
from tensorwire._demo.digits import Digits
from tensorwire._demo.network import Network
from tensorwire._tracing import compiled

GAIN = 2
LOGGER = logging.getLogger(__name__)
CHANGES = {}
"""Each makes a function that reads the number 2, and a function after which the first reads 3."""


class Plain:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def change(make):
    CHANGES[make.__name__] = make
    return make


def edit(name, make, read, write):
    """The change `write(held)` to an object `held = make()`, which the function reads by `read(held)`."""

    def case(_):
        held = make()
        return lambda: read(held), lambda: write(held)

    CHANGES[name] = case


def set_gain(held):
    held.gain = 3


def set_item(key):
    return lambda held: held.__setitem__(key, 3)


def module(**attributes):
    made = types.ModuleType("settings_of_a_test")
    vars(made).update(attributes)
    return made


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 2


class Config:
    def __init__(self):
        self._values = {"gain": 2}

    def __getattr__(self, name):
        return self._values[name]


class Hidden:
    """Gives its number through special methods and a property."""

    def __init__(self):
        self._layers = [Plain(gain=2)]

    def __iter__(self):
        return iter(self._layers)

    def __getitem__(self, index):
        return self._layers[index].gain

    def __len__(self):
        return self._layers[0].gain

    def __float__(self):
        return float(self._layers[0].gain)

    def __rmul__(self, other):
        return other * self._layers[0].gain

    def __enter__(self):
        return self._layers[0].gain

    def __exit__(self, *_):
        pass

    def __array__(self, dtype=None, copy=None):
        return np.array(self._layers[0].gain)

    @property
    def value(self):
        return self._layers[0].gain

    def change(self):
        self._layers[0].gain = 3


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


@dataclass
class Options:
    gain: int = 2


def entered(held):
    with held as value:
        return value


def matched(held):
    match held:
        case Options(value):
            return value


def read_only_view():
    base = np.full(1, 2)
    view = base[:]
    view.flags.writeable = False
    return view


for kind, read in {
    "an attribute": lambda held: held.gain,
    "getattr of a literal": lambda held: getattr(held, "gain", 1),
    "getattr of a computed name": lambda held: getattr(held, "NIAG"[::-1].lower()),
    "getattr of a name that starts with a literal": lambda held, end="in": getattr(held, "ga" + end),
    "vars": lambda held: vars(held)["gain"],
    "__dict__": lambda held: sum(held.__dict__.values()),
    "attrgetter": lambda held: operator.attrgetter("gain")(held),
    "a stored attrgetter": operator.attrgetter("gain"),
    "asdict": lambda held: dataclasses.asdict(held)["gain"],
    "a deep copy": lambda held: copy.deepcopy(held).gain,
    "a generated __eq__": lambda held: 2 if held == Options(2) else 3,
    "a generated __repr__": lambda held: int(f"{held}"[-2]),
    "str.format": lambda held: int("{0.gain}".format(held)),  # noqa: UP030, UP032
    "a class pattern": matched,
    "eval": lambda held: eval("held.gain"),
}.items():
    edit(kind, Options, read, set_gain)
for kind, read in {
    "its own __iter__": lambda held: sum(layer.gain for layer in held),
    "its own __getitem__": lambda held: held[0],
    "its own __len__": len,
    "its own __float__": float,
    "its own operator": lambda held: 1 * held,
    "its own __array__, which the SDK calls": lambda held: held,
    "a context manager": entered,
    "a property": lambda held: held.value,
}.items():
    edit(kind, Hidden, read, Hidden.change)
for kind in (dict, OrderedDict, UserDict, ChainMap, AttributeDict):
    edit(f"an item of a {kind.__name__}", lambda kind=kind: kind({"gain": 2}), lambda d: d["gain"], set_item("gain"))

edit("its own __getattr__", Config, lambda held: held.gain, lambda held: held._values.update(gain=3))
edit("a dict with attributes", lambda: AttributeDict(gain=2), lambda held: held.gain, set_item("gain"))
edit("a slot", Slotted, lambda held: held.gain, set_gain)
edit("a deleted slot", Slotted, lambda held: getattr(held, "gain", 3), lambda held: delattr(held, "gain"))
edit("a new attribute", Plain, lambda held: 2 + hasattr(held, "gain"), set_gain)
edit("argparse", lambda: argparse.Namespace(gain=2), lambda held: vars(held)["gain"], set_gain)
edit(
    "argparse with a path",
    lambda: argparse.Namespace(gain=2, to=pathlib.Path("a")),
    lambda a: vars(a)["gain"],
    set_gain,
)
edit("a pydantic model", pydantic.create_model("Model", gain=(int, 2)), lambda held: held.gain, set_gain)
edit("a pydantic dump", pydantic.create_model("Model", gain=(int, 2)), lambda held: held.model_dump()["gain"], set_gain)
edit("a namespace's ==", lambda: SimpleNamespace(gain=3.5), lambda n: 2 + (n == SimpleNamespace(gain=3)), set_gain)
edit("a new __dict__", Options, lambda held: held.gain, lambda held: setattr(held, "__dict__", {"gain": 3}))
edit("a class attribute", lambda: type("C", (), {"gain": 2})(), lambda c: c.gain, lambda c: set_gain(type(c)))
edit("a shadowed class attribute", lambda: type("C", (), {"gain": 2})(), lambda held: held.gain, set_gain)
edit("an override", lambda: type("C", (type("B", (), {"gain": 2}),), {}), lambda cls: cls().gain, set_gain)
edit("a metaclass", lambda: type("M", (type,), {"gain": 2})("C", (), {}), lambda c: c.gain, lambda c: set_gain(type(c)))
edit("a new class", Plain, lambda p: 2 + isinstance(p, Options), lambda p: setattr(p, "__class__", Options))
edit(
    "a new special method",
    lambda: type("C", (), {})(),
    lambda held: 2 if held else 3,
    lambda held: setattr(type(held), "__bool__", lambda _: False),
)
edit(
    "a rebound method",
    lambda: type("C", (), {"gain": lambda _: 2})(),
    lambda held: held.gain(),
    lambda held: setattr(type(held), "gain", lambda _: 3),
)
edit("another module", lambda: module(gain=2), lambda held: held.gain, set_gain)
edit("a module by a computed name", lambda: module(gain=2), lambda m: getattr(m, "GAIN".lower()), set_gain)
edit("a default", lambda: lambda gain=2: gain, lambda f: f(), lambda f: setattr(f, "__defaults__", (3,)))
edit("a keyword default", lambda: lambda *, gain=2: gain, lambda f: f(), lambda f: f.__kwdefaults__.update(gain=3))
edit("reloaded code", lambda: lambda: 2, lambda f: f(), lambda f: setattr(f, "__code__", (lambda: 3).__code__))
edit("a function's attribute", lambda: lambda: 0, lambda f: getattr(f, "gain", 2), set_gain)
edit("a partial", lambda: functools.partial(dict, gain=2), lambda f: f()["gain"], lambda f: f.keywords.update(gain=3))
edit("a bound C method", lambda: {"gain": 2}.get, lambda get: get("gain"), lambda get: get.__self__.update(gain=3))
edit("a long list", lambda: [2] * 5000, lambda held: held[-1], set_item(-1))
edit("a long dict", lambda: dict.fromkeys(range(5000), 2), lambda held: held[4999], set_item(4999))
edit("a list in a tuple", lambda: ([2],), lambda held: held[0][0], lambda held: held[0].insert(0, 3))
edit("a set", lambda: {2}, max, lambda held: (held.clear(), held.add(3)))
edit("a deque", lambda: deque([2, 3]), lambda held: held[0], deque.rotate)
edit("a dict's keys", lambda: {2: 0}, max, lambda held: (held.clear(), held.update({3: 0})))
edit("a dict's order", lambda: OrderedDict(a=2, b=3), lambda d: [*d.values()][0], lambda d: d.move_to_end("a"))  # noqa: RUF015
edit("an object that is a key", lambda: {Plain(gain=2): 0}, lambda d: max(d).gain, lambda d: set_gain(max(d)))
edit(
    "a default factory",
    lambda: defaultdict(lambda: 2),
    lambda held: held.copy()[0],
    lambda held: setattr(held, "default_factory", lambda: 3),
)
edit("the sign of zero", lambda: [-0.0], lambda z: 2.5 + math.copysign(0.5, z[0]), lambda z: z.__setitem__(0, 0.0))
edit("a bytearray", lambda: bytearray([2]), lambda held: held[0], set_item(0))
edit("an array.array", lambda: array.array("i", [2]), lambda held: held[0], set_item(0))
edit("a NumPy array", lambda: np.full(5000, 2), lambda held: held[-1], set_item(-1))
edit("a read-only view", read_only_view, lambda held: held[0], lambda held: held.base.fill(3))
edit("a view's base", lambda: np.full(2, 2)[:1], lambda held: held.base[1], lambda held: held.base.put(1, 3))
edit("a NumPy shape", lambda: np.zeros((2, 3)), len, lambda held: held.resize((3, 2)))
edit("an array of objects", lambda: np.array([Options()]), lambda a: a[0].gain, lambda a: set_gain(a[0]))
edit("a text buffer", lambda: io.StringIO("2"), lambda held: int(held.getvalue()), lambda held: held.write("3"))
edit("a context variable", lambda: contextvars.ContextVar("gain"), lambda held: held.get(2), lambda held: held.set(3))
edit("a thread's local", threading.local, lambda held: getattr(held, "gain", 2), set_gain)
edit("an event", threading.Event, lambda held: 2 + held.is_set(), threading.Event.set)
edit("an iterator", lambda: iter([2, 3]), next, id)
edit("an iterator in a loop", lambda: iter([2, 3]), lambda held: sum(itertools.islice(held, 1)), id)
edit("a generator", lambda: (gain for gain in (2, 3)), lambda held: held.send(None), id)
edit("itertools.count", lambda: itertools.count(2).__next__, lambda count: count(), id)
edit("a queue that it pops", lambda: [3, 2], list.pop, id)
edit("a log that it also reads", lambda: [0], lambda held: held.append(0) or len(held), id)
edit("an enum's value", lambda: enum.Enum("E", {"A": [2]}), lambda e: e["A"].value[0], lambda e: e.A.value.insert(0, 3))
edit("an attribute that NumPy reads", lambda: Plain(size=2), np.size, lambda held: setattr(held, "size", 3))
edit(
    "a special name in vars",
    lambda: Plain(__gain__=2),
    lambda p: max(vars(p).values()),
    lambda p: vars(p).update(__gain__=3),
)
edit(
    "a cached object",
    lambda: functools.cache(Options),
    lambda held: held().gain,
    lambda held: set_gain(held()),
)


@change
def hooks_of_an_enum(_):
    held = Options()

    class Level(enum.Enum):
        LOW, HIGH = 2, 3

        @classmethod
        def _missing_(cls, value):
            return cls(held.gain)

    return lambda: Level("default").value, lambda: set_gain(held)


@change
def an_array_interface(_):
    values = np.full(1, 2)
    held = Plain(__array_interface__=values.__array_interface__)
    return lambda: np.asarray(held)[0], lambda: values.fill(3)


@change
def a_global(tools):
    return lambda: GAIN, lambda: tools.patch.setitem(globals(), "GAIN", 3)


@change
def globals_by_name(tools):
    return lambda: globals()["GAIN"], lambda: tools.patch.setitem(globals(), "GAIN", 3)


@change
def a_shadowed_builtin(tools):
    return lambda: abs(2), lambda: tools.patch.setitem(globals(), "abs", lambda _: 3)


@change
def a_patched_library(tools):
    return lambda: math.isqrt(4), lambda: tools.patch.setattr(math, "isqrt", lambda _: 3)


@change
def an_import_inside(tools):
    tools.patch.setitem(sys.modules, "settings_of_a_test", settings := module(gain=2))

    def read():
        from settings_of_a_test import gain

        return gain

    return read, lambda: set_gain(settings)


@change
def a_log_that_a_helper_reads(_):
    log = [0]

    def length():
        return len(log)

    return lambda: log.append(0) or length(), lambda: None


@change
def a_counter(_):
    count = 1

    def read():
        nonlocal count
        count += 1
        return count

    return read, lambda: None


@change
def a_method_of_a_base_class(_):
    class Child(Hidden):
        def __len__(self):
            return super().__len__()

    held = Child()
    return lambda: len(held), held.change


@change
def a_view_and_a_proxy(_):
    held = {"gain": 2}
    values, proxy = held.values(), types.MappingProxyType(held)
    return lambda: min(*values, proxy["gain"]), lambda: held.update(gain=3)


@change
def a_weak_reference(_):
    reference = weakref.ref(held := Plain(gain=2))
    return lambda: reference().gain, lambda: set_gain(held)


@change
def the_environment(tools):
    tools.patch.setenv("GAIN", "2")
    return lambda: int(os.getenv("GAIN")), lambda: tools.patch.setenv("GAIN", "3")


@change
def a_file(tools):
    (path := tools.folder / "gain").write_text("2")
    return lambda: int(path.read_text()), lambda: path.write_text("3")


@change
def a_numpy_file(tools):
    np.save(path := str(tools.folder / "gain.npy"), 2)
    return lambda: np.load(path), lambda: np.save(path, 3)


@change
def another_thread(_):
    held = Options()

    def read():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: held.gain).result()

    return read, lambda: set_gain(held)


@change
def a_tensor_of_another_session(tools):
    other = tools.connect().upload(2)
    return lambda: other.item(), lambda: other.assign(3)


@change
def the_dims_of_a_tensor_that_no_op_uses(tools):
    unused = tools.session.upload([0, 0], name="unused")
    return lambda: len(unused), lambda: tools.session.upload([0, 0, 0], name="unused")


@change
def which_tensors_are_tied(tools):
    pair = [tools.session.upload(0), tools.session.upload(0)]
    return lambda: 2 + (pair[0] is pair[1]), lambda: pair.__setitem__(0, pair[1])


@change
def inside_another_compiled_function(tools):
    held = Options()
    inner = tools.session.compile(lambda: held.gain)
    return lambda: inner(), lambda: set_gain(held)


@change
def a_scheduler(_):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], 2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 1.5)
    return lambda: scheduler.get_last_lr()[0], lambda: (optimizer.step(), scheduler.step())


@change
def the_mode_of_a_torch_module(_):
    model = pytest.importorskip("torch").nn.Sequential(pytest.importorskip("torch").nn.Dropout())
    return lambda: 3 - model[0].training, model.eval


def rename(held):
    held.__name__ = "abc"


edit(
    "a function's name", lambda: types.FunctionType(rename.__code__, {}, "ab"), lambda held: len(held.__name__), rename
)
edit("a class's name", lambda: type("ab", (), {}), lambda held: len(held.__name__), rename)
edit("an array's flags", lambda: np.ones(1), lambda held: 3 - held.flags.writeable, lambda held: held.setflags(False))
edit(
    "a bound format method",
    lambda: Plain(gain=2, show="{0.gain}".format),
    lambda held: int(held.show(held)),
    set_gain,
)
edit(
    "a virtual subclass",
    lambda: abc.ABCMeta("Base", (), {}),
    lambda held: 2 + issubclass(Plain, held),
    lambda held: held.register(Plain),
)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, session, connect, monkeypatch, tmp_path):
    read, write = CHANGES[name](SimpleNamespace(session=session, connect=connect, patch=monkeypatch, folder=tmp_path))
    function = session.compile(lambda x: x * read())
    assert function(1.0).item() == 2
    write()
    assert function(1.0).item() == 3


def test_clocks_and_draws_are_read_at_every_call(session):
    generator, legacy, own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    reads = [time.perf_counter_ns, random.random, own.random, generator.random, legacy.rand]
    reads += [lambda: np.random.rand(), lambda: os.urandom(8), lambda: random.SystemRandom().random()]  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        like = torch.zeros(1)
        reads += [lambda: torch.rand(1).item(), lambda: like.clone().normal_().item()]
    for read in reads:
        function = session.compile(lambda read=read: read())
        assert len({function() for _ in range(3)}) == 3, read


def test_arguments_that_are_equal_but_differ(session):
    @dataclass(frozen=True)
    class Settings:
        gain: int = dataclasses.field(compare=False)

    class Batch(namedtuple("Batch", "x")):
        gain = 2

    function = session.compile(lambda batch, settings: batch.x * batch.gain * settings.gain)
    assert [function(Batch(1.0), Settings(gain)).item() for gain in (1, 5)] == [2, 10]
    Batch.gain = 3
    assert function(Batch(1.0), Settings(5)).item() == 15


def test_a_caller_may_change_a_result(session):
    function = session.compile(lambda: [1, 2])
    function().append(3)
    assert function() == [1, 2]


def test_an_effect_is_repeated_after_it_was_undone(session):
    state = Plain(is_dirty=False)

    @session.compile
    def function():
        state.is_dirty = True

    for _ in range(3):
        state.is_dirty = False
        function()
        assert state.is_dirty


def test_a_weight_is_put_back_even_where_nothing_can_be_proved(session):
    model = Plain(w=session.upload(1.0))

    @session.compile
    def step():
        model.w = model.w * random.random()

    with pytest.raises(tw.InvalidArguments, match=r"stores a traced tensor in model\.w"):
        step()
    assert model.w.item() == 1


def test_an_unprovable_function_builds_once_and_says_why(proxy, proxied):
    function = proxied.compile(lambda x: x * (time.time() > 0))
    with pytest.warns(RuntimeWarning, match="because it uses time.time, which cannot be checked"):
        assert [function(2.0).item() for _ in range(16)] == [2] * 16
    assert sum(request.path.endswith("/primitives") for request in proxy.seen) == 1


def test_an_unprovable_function_leaves_nothing_behind(session, usage):
    function, used = session.compile(lambda x: x * np.full(3, time.time() > 0)), []
    for _ in range(6):
        function(2.0).numpy()
        used.append(usage(session.id)["tensors"])
    assert len(set(used[2:])) == 1


class TestNoRetrace:
    @pytest.fixture
    def traces(self, monkeypatch):
        """The guards of every trace."""
        made, finish = [], compiled.ReadTracker.__init__

        def counted(tracker, queue):
            finish(tracker, queue)
            made.append(tracker.guards)

        monkeypatch.setattr(compiled.ReadTracker, "__init__", counted)
        return made

    @pytest.fixture
    def unsent(self, monkeypatch):
        """Traces and checks guards, but builds and runs nothing."""

        def built_for(_session, _operation):
            yield from ()
            return SimpleNamespace(reference=object())

        def queue(recording, _program, arguments):
            return arguments.session.upload(0.0), None

        monkeypatch.setattr(tw.Session, "_built_for", built_for)
        monkeypatch.setattr(compiled.Recording, "queue", queue)

    def test_the_demo(self, session, traces, unsent):
        digits = Digits(np.zeros((128, 1, 8, 8), np.uint8), np.zeros(128, int))
        assert len(list(Network(session, np.random.default_rng(0)).train(digits))) == 8
        assert len(traces) == 1 and len(traces[0]) < 200

    def test_the_transformer(self, session, traces, unsent):
        from examples import transformer

        w = {name: session.upload(values, name=name) for name, values in transformer.first_weights(5).items()}
        transformer.train(session, w, np.arange(100) % 5, 5, None)
        assert len(traces) == 1 and len(traces[0]) < 200

    def test_a_trainer_whose_other_state_changes(self, session, traces, capsys):
        class Mode(enum.Enum):
            TRAIN = 1

        @dataclass(frozen=True)
        class Settings:
            activation: str = "relu"
            scale: float = 0.5

        @dataclass
        class Trainer:
            state: dict
            random: np.random.Generator
            started: float
            log: list
            steps_done: int = 0

            def loss(self, w, x, settings):
                if x.ndim != 1 or mode is not Mode.TRAIN:
                    raise ValueError(f"{self} needs a vector, got {x}")
                self.log.append(x)
                print("traced")
                LOGGER.info("traced %s", x)
                hidden = {"relu": ops.relu}[settings.activation](x * w[f"layer{0}"]) * getattr(self, "gain", 1)
                return (hidden * table * np.sqrt(settings.scale) / math.pi).sum()

            @session.compile
            def update(self, x, settings):
                loss, gradients = tw.value_and_grad(self.loss)(self.state["weights"], x, settings)
                optimizer.step(gradients)
                return loss

            def report(self):
                return time.time() - self.started, self.steps_done

        weights, table, mode = {"layer0": session.upload([1.0, 2.0])}, np.ones(2), Mode.TRAIN
        optimizer = tw.optim.SGD(weights)
        trainer = Trainer({"weights": weights, "loss": session.upload(0.0)}, np.random.default_rng(0), 0.0, [])
        for number in range(4):
            optimizer.learning_rate = 0.1 / (number + 1)
            trainer.state["loss"] = trainer.update(trainer.random.random(2), Settings())
            trainer.steps_done += 1
            trainer.last_report = trainer.report()
        assert len(traces) == len(trainer.log) == 1 and capsys.readouterr().out == "traced\n"

    @pytest.mark.parametrize(
        "name",
        [
            *("its own __iter__", "its own __getattr__", "a dict with attributes", "an item of a UserDict", "vars"),
            *("argparse with a path", "a pydantic model", "a long list", "a set", "a slot", "a NumPy array"),
        ],
    )
    def test_what_can_be_proved_is_traced_once_for_each_value(self, session, traces, name):
        read, write = CHANGES[name](None)
        function = session.compile(lambda x: x * read())
        assert session.fetch(function(1.0), function(1.0)) == [2, 2]
        write()
        assert session.fetch(function(1.0), function(1.0)) == [3, 3]
        assert len(traces) == 2

    def test_a_schedule_beside_reflection(self, session, traces):
        args, w = argparse.Namespace(learning_rate=2), session.upload(1.0)
        optimizer = tw.optim.SGD(w)
        step = session.compile(lambda: optimizer.step(w * 0 + vars(args)["learning_rate"] + args.learning_rate))
        for optimizer.learning_rate in (0.5, 0.25):
            step()
        assert len(traces) == 1 and w.item() == 1 - 4 * 0.75

    def test_under_a_profiler_and_under_a_debugger(self, session, traces):
        held = Options()
        with cProfile.Profile():
            function = session.compile(lambda: held.gain)
            assert [function(), function(), set_gain(held), function()] == [2, 2, None, 3]
        before = sys.gettrace()
        sys.settrace(debugger := lambda *_: None)
        try:
            function = session.compile(lambda: held.gain)
            assert [function(), function(), setattr(held, "gain", 4), function()] == [3, 3, None, 4]
            assert sys.gettrace() is debugger
        finally:
            sys.settrace(before)
        assert len(traces) == 4
