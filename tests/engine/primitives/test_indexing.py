"""Gather, scatter, embedding, argmax, top_k and cumsum, against PyTorch in float64."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from tensorwire_engine.core.errors import IndexOutOfRange, InvalidArguments
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.draws import DTYPES, FLOAT8S, FLOATS, Draw, normal
from tests.engine.harness import NUMPY, Laid, dtype_of, memory, run

from .gradients import gradients

INDICES = ("indices", "indices_1", "indices_2", "indices_3")
ORDERED = [dtype for dtype in DTYPES if dtype not in FLOAT8S]
EPSILON = 2.0**-24


def wide(laid):
    values = laid.values if isinstance(laid, Laid) else laid
    return torch.from_numpy(np.array(values, np.int64 if values.dtype.kind in "iub" else np.float64))


def same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), np.array(expected).view(f"u{got.itemsize}"))


def assert_sum(got, expected, magnitude, terms):
    """`got` is a tree of f32 additions, with chains of 8 at most at each of its levels, rounded once."""
    expected, magnitude = (np.asarray(tensor.detach()) for tensor in (expected, magnitude))
    assert got.shape == expected.shape
    if got.dtype.kind in "iub":
        bounds = (0, 1) if got.dtype.kind == "b" else (np.iinfo(got.dtype).min, np.iinfo(got.dtype).max)
        np.testing.assert_array_equal(got, expected.clip(*bounds))
        return
    info = ml_dtypes.finfo(got.dtype)
    summing = min(terms, 3 * math.log2(terms + 1) + 8) * EPSILON * magnitude
    rounding = float(info.eps) / 2 * (abs(expected) + summing) + float(info.smallest_subnormal)
    assert (abs(got.astype(np.float64) - expected) <= summing + rounding).all()


def assert_linear(got, function, *inputs, terms):
    """`function` only adds, so on magnitudes it bounds the error."""
    assert_sum(got, function(*map(wide, inputs)), function(*(wide(given).abs() for given in inputs)), terms)


def transposed(function, dims):
    """The gradient of a linear function, as a function of the upstream one."""

    def gradient(upstream):
        x = torch.zeros(dims, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(function(x), x, upstream)[0]

    return gradient


class Case(Draw):
    """On OpenCL, where each dtype is a kernel to compile, most cases keep to f32 and s64."""

    def __init__(self, seed, engine):
        super().__init__(seed)
        self.is_varied = engine == "cpu" or seed % 8 == 0

    def dtype(self, among):
        return self.choice(among) if self.is_varied else among[0]

    def beside(self, dtype):
        return self.dtype(FLOATS) if dtype in FLOATS and self.chance(0.5) else dtype

    def laid(self, dims, dtype):
        return self.tensor(dims, [dtype])

    def index(self, dims, size, wraps):
        dtype = self.dtype(["s64", "s32", "s8", "u8"])
        least = -size if wraps and dtype != "u8" else 0
        values = np.random.default_rng(self.getrandbits(32)).integers(least, max(size, 1), dims)
        return Laid(np.asarray(values).astype(NUMPY[dtype]), self.layout(dims))

    def selection(self):
        """Fields, the dims of src, the indices, and what they pick in PyTorch."""
        dims = self.dims(1, 6, elements=400)
        axis, wraps = self.randrange(len(dims)), self.chance(0.6)
        fields = {"axis": axis - self.choice([0, len(dims)]), "wrap_negative": wraps}
        if self.chance(0.4):
            own = [self.randint(min(dim, 1), dim) if self.chance(0.4) else dim for dim in dims]
            own[axis] = self.choice([0, 1, 2, 5, 40, 70]) * bool(dims[axis])
            indices = {"indices": self.index(own, dims[axis], wraps)}
            places = wide(indices["indices"]) % max(dims[axis], 1)
            return fields | {"algorithm": "elements"}, dims, indices, lambda x: x.gather(axis, places)
        sizes = dims[axis : axis + self.choice([1, 1, 2, 3, 4] if self.is_varied else [1, 2])]
        span = self.dims(0, 3, elements=100) if all(sizes) else [0]
        shapes = [span, *(self.broadcast(span)[self.randint(0, len(span)) * all(sizes) :] for _ in sizes[1:])]
        self.shuffle(shapes)
        indices = {
            name: self.index(shape if size else [0], size, wraps)
            for name, shape, size in zip(INDICES, shapes, sizes, strict=False)
        }
        return fields, dims, indices, lambda x: x[(*[slice(None)] * axis, *map(wide, indices.values()))]


def cases(engine):
    return [Case(seed, engine) for seed in range(100 if engine == "cpu" else 16)]


def sources_of(pick, dims):
    """For each picked element, the row-major place that it came from."""
    return pick(torch.arange(math.prod(dims)).reshape(dims)).numpy()


def check_gather(engine, case):
    fields, dims, indices, pick = case.selection()
    places, dtype = sources_of(pick, dims), case.dtype(DTYPES)
    src, dst = case.laid(dims, dtype), case.memory(places.shape, [case.beside(dtype)])
    op = {"kind": "gather", "dst": dst, **fields}
    same_bits(run(engine, op, src=src, **indices)["dst"], src.values.reshape(-1)[places].astype(NUMPY[dst["dtype"]]))
    if dtype in FLOATS:
        upstream = case.values(places.shape, dst["dtype"])
        _, got = gradients(engine, op, {"src": src, **indices}, {"diff_dst": upstream}, ["src"])
        assert_linear(got["src"], transposed(pick, dims), upstream, terms=places.size)


def check_scatter(engine, case, combine):
    fields, dims, indices, pick = case.selection()
    places, dtype = sources_of(pick, dims), case.dtype(ORDERED if combine == "add" else DTYPES)
    src, updates = case.laid(dims, dtype), case.laid(places.shape, case.beside(dtype))
    op = {"kind": "scatter", "combine": combine, "dst": case.memory(dims, [case.beside(dtype)]), **fields}
    inputs, flat = {"src": src, "updates": updates, **indices}, torch.tensor(places.reshape(-1))
    last = {place: number for number, place in enumerate(flat.tolist())}
    targets, winners = (torch.tensor(list(side), dtype=torch.int64) for side in (last, last.values()))

    def scatter(x, y):
        x, y = x.reshape(-1), y.reshape(-1)
        return (x.index_add(0, flat, y) if combine == "add" else x.index_copy(0, targets, y[winners])).reshape(dims)

    got = run(engine, op, **inputs)["dst"]
    if combine == "add":
        assert_linear(got, scatter, src, updates, terms=places.size + 1)
    else:
        same_bits(got, scatter(wide(src), wide(updates)).numpy().astype(got.dtype))
    if dtype in FLOATS:
        upstream = case.values(dims, dtype_of(got))
        _, got = gradients(engine, op, inputs, {"diff_dst": upstream}, ["src", "updates"])
        leaves = [wide(given).requires_grad_() for given in (src, updates)]
        for name, expected in zip(got, torch.autograd.grad(scatter(*leaves), leaves, wide(upstream)), strict=True):
            np.testing.assert_array_equal(got[name], expected.numpy().astype(inputs[name].values.dtype))


def check_embedding(engine, weights, indices, upstream, padding=None):
    op = {"kind": "embedding", "padding_index": padding, "dst": {"dtype": dtype_of(upstream)}}
    outputs, got = gradients(engine, op, {"weights": weights, "indices": indices}, {"diff_dst": upstream}, ["weights"])

    def embed(table):
        return torch.nn.functional.embedding(wide(indices), table, padding)

    same_bits(outputs["dst"], embed(wide(weights)).numpy().astype(upstream.dtype))
    assert_linear(got["weights"], transposed(embed, weights.values.shape), upstream, terms=indices.values.size)
    return got["weights"]


def check_top_k(engine, src, k, axis=-1, largest=True, **fields):
    op = {"kind": "top_k", "k": k, "axis": axis, "largest": largest, **fields}
    got = run(engine, op, src=src)
    order = wide(src).sort(dim=axis, descending=largest, stable=True).indices.narrow(axis, 0, k)
    np.testing.assert_array_equal(got["indices"], order.numpy(), strict="indices" not in fields)
    same_bits(got["dst"], np.take_along_axis(src.values, order.numpy(), axis))
    if dtype_of(src.values) in FLOATS:
        upstream = normal(order.shape, dtype_of(src.values)).values
        _, got = gradients(engine, op, {"src": src}, {"diff_dst": upstream}, ["src"])
        expected = transposed(lambda x: x.gather(axis, order), src.values.shape)(wide(upstream))
        np.testing.assert_array_equal(wide(got["src"]), expected)


def check_argmax(engine, src, axis=-1, largest=True, keep_axis=False):
    got = run(engine, {"kind": "argmax", "axis": axis, "largest": largest, "keep_axis": keep_axis}, src=src)["dst"]
    expected = (torch.argmax if largest else torch.argmin)(wide(src), axis, keep_axis)
    np.testing.assert_array_equal(got, expected.numpy(), strict=True)


def check_cumsum(engine, src, axis=-1, reverse=False, exclusive=False, **fields):
    op = {"kind": "cumsum", "axis": axis, "reverse": reverse, "exclusive": exclusive, **fields}
    dims = src.values.shape

    def cumsum(x):
        x = x.flip(axis) if reverse else x
        if exclusive and dims[axis]:
            x = torch.cat([torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, dims[axis] - 1)], axis)
        return x.cumsum(axis).flip(axis) if reverse else x.cumsum(axis)

    got = run(engine, op, src=src)["dst"]
    assert_linear(got, cumsum, src, terms=dims[axis])
    if dtype_of(src.values) in FLOATS:
        upstream = normal(dims, dtype_of(got), seed=1).values
        _, got = gradients(engine, op, {"src": src}, {"diff_dst": upstream}, ["src"])
        assert_linear(got["src"], transposed(cumsum, dims), upstream, terms=dims[axis])


def with_ties(case, dims):
    src = case.laid(dims, case.dtype(ORDERED))
    if dtype_of(src.values) in FLOATS and src.values.size:
        for special in case.choices([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0], k=src.values.size // 3):
            src.values.flat[case.randrange(src.values.size)] = special
    return src


def integers(dims, size):
    return Laid(np.random.default_rng(0).integers(0, size, dims))


def exercise(engine):
    check_embedding(engine, normal([5, 35]), integers([3, 23], 5), normal([3, 23, 35]).values, padding=1)
    for seed in (1, 2, 3):
        check_gather(engine, Case(seed, engine))
        check_scatter(engine, Case(seed, engine), "overwrite")
        check_scatter(engine, Case(seed, engine), "add")
    check_argmax(engine, normal([3, 7, 5]), axis=1)
    check_top_k(engine, normal([3, 277], "bf16"), 21)
    check_cumsum(engine, normal([2, 67, 33]), axis=1, reverse=True)
    check_cumsum(engine, integers([2051], 9), exclusive=True)


def test_the_exercise(engine_name):
    exercise(engine_name)


@pytest.mark.opencl_sample()
@pytest.mark.slow
def test_random_gathers(engine_name):
    for case in cases(engine_name):
        check_gather(engine_name, case)


@pytest.mark.opencl_sample()
@pytest.mark.slow
@pytest.mark.parametrize("combine", ["overwrite", "add"])
@pytest.mark.sample(every=2)
def test_random_scatters(engine_name, combine):
    for case in cases(engine_name):
        check_scatter(engine_name, case, combine)


def test_random_embeddings(engine_name):
    for case in cases(engine_name)[:60]:
        rows, width, span = case.randint(1, 20), case.choice([0, 1, 3, 8, 33]), case.dims(0, 3, elements=300)
        weights, upstream = (
            case.laid([rows, width], case.dtype(FLOATS)),
            case.values([*span, width], case.dtype(FLOATS)),
        )
        padding = case.choice([None, case.randrange(-rows, rows)])
        check_embedding(engine_name, weights, case.index(span, rows, wraps=False), upstream, padding)


@pytest.mark.opencl_sample()
def test_random_rankings(engine_name):
    for case in cases(engine_name):
        dims = case.dims(1)
        axis, largest = case.randrange(-len(dims), len(dims)), case.chance(0.5)
        src, picked = with_ties(case, dims), list(dims)
        picked[axis] = k = case.randint(0, dims[axis])
        dst, indices = case.memory(picked, [dtype_of(src.values)]), case.memory(picked, [case.dtype(["s64", "s32"])])
        check_top_k(engine_name, src, k, axis, largest, dst=dst, indices=indices)
        if dims[axis]:
            check_argmax(engine_name, src, axis, largest, case.chance(0.5))


def test_random_cumsums(engine_name):
    for case in cases(engine_name):
        dims, dtype = case.dims(1), case.dtype(ORDERED)
        dst = case.memory(dims, [case.dtype(FLOATS if dtype in FLOATS else ["s64", "s32", "s8", "f32"])])
        fields = {"reverse": case.chance(0.4), "exclusive": case.chance(0.3), "dst": case.choice([dst, None])}
        check_cumsum(engine_name, case.laid(dims, dtype), case.randrange(-len(dims), len(dims)), **fields)


@pytest.mark.parametrize("kind", ["argmax", "cumsum", "embedding", "gather", "scatter", "top_k"])
def test_the_examples(kind):
    example = KINDS[kind]._example
    inputs = {name: np.array(own["data"], NUMPY[own.get("dtype", "f32")]) for name, own in example["inputs"].items()}
    got = run("cpu", {"kind": kind, **example["fields"]}, **inputs)
    assert {name: values.tolist() for name, values in got.items()} == example["outputs"]
    for descriptor in KINDS[kind]._widest:
        assert set(INDICES) < resolve_json(descriptor).arguments.keys()


@pytest.mark.opencl_sample()
def test_whole_numbers_stay_exact(engine_name):
    src = Laid(np.array([2**62, -(2**63), 2**63 - 1, 2**62 + 1, 2**63 - 2, -(2**63) + 1, 2**62]))
    for largest in (True, False):
        check_top_k(engine_name, src, 7, largest=largest)
        check_argmax(engine_name, src, largest=largest)
    check_cumsum(engine_name, Laid(np.array([2**60, 1, 1, -(2**60)])))
    one, updates = np.array([1]), np.array([2**60, 1])
    got = run(engine_name, {"kind": "scatter", "combine": "add"}, src=one, indices=np.array([0, 0]), updates=updates)
    assert got["dst"].tolist() == [2**60 + 2]


def test_moves_keep_every_bit(engine_name):
    src = np.array([0x7F800001, 0x80000000, 1, 0xFFC01234], np.uint32).view(np.float32)
    indices = np.array([3, 0])
    same_bits(run(engine_name, {"kind": "gather"}, src=src, indices=indices)["dst"], src[indices])
    got = run(engine_name, {"kind": "scatter"}, src=src, indices=indices, updates=src[:2])["dst"]
    same_bits(got, src[[1, 1, 2, 0]])


def test_a_sum_that_is_not_finite_stays_in_its_own_place(engine_name):
    indices, updates = np.arange(6000) % 3, np.ones(6000, np.float32)
    updates[:2] = np.nan, np.inf
    got = run(engine_name, {"kind": "scatter", "combine": "add"}, src=[0, 0, 0, -0.0], indices=indices, updates=updates)
    np.testing.assert_array_equal(got["dst"], [np.nan, np.inf, 2000, 0])
    assert np.signbit(got["dst"][3])


@pytest.mark.parametrize("bad", [3, -4, 2**32, -(2**63), 2**63 - 1])
def test_an_index_out_of_range_is_an_error(engine_name, bad):
    src, indices, two = normal([3, 3]), np.array([1, bad]), normal([2, 3])
    backward = {"src": src.spec, "prop": "backward"}
    for op, inputs in [
        ({"kind": "gather"}, {"src": src}),
        ({"kind": "gather", **backward}, {"diff_dst": two}),
        ({"kind": "gather"}, {"src": src, "indices": np.array([0]), "indices_1": indices}),
        ({"kind": "scatter"}, {"src": src, "updates": two}),
        ({"kind": "scatter", "combine": "add"}, {"src": src, "updates": two}),
        ({"kind": "scatter", **backward}, {"diff_dst": src}),
        ({"kind": "embedding"}, {"weights": src}),
        ({"kind": "embedding", "prop": "backward_weights", "weights": src.spec}, {"diff_dst": two}),
        ({"kind": "top_k", "k": 2, "src": memory([3]), "prop": "backward"}, {"diff_dst": [1, 2]}),
    ]:
        with pytest.raises(IndexOutOfRange, match=f"{op['kind']} needs indices from -?[03] to 2"):
            run(engine_name, op, **{"indices": indices} | inputs)


def test_a_negative_index_is_an_error_where_pytorch_says_so(engine_name):
    with pytest.raises(IndexOutOfRange, match="from 0 to 2"):
        run(engine_name, {"kind": "gather", "wrap_negative": False}, src=normal([3, 3]), indices=np.array([-1]))
    with pytest.raises(IndexOutOfRange, match="from 0 to 2"):
        run(engine_name, {"kind": "embedding"}, weights=normal([3, 3]), indices=np.array([-1]))
    with pytest.raises(IndexOutOfRange):
        run(engine_name, {"kind": "embedding"}, weights=normal([0, 3]), indices=np.array([0]))


@pytest.mark.opencl_sample()
@pytest.mark.slow
def test_a_million_updates_to_one_row_are_accurate_and_repeat(engine_name):
    indices = Laid((np.arange(2**20 + 3) % 1000 == 0).astype(np.int64))
    upstream = normal([len(indices.values), 2], mean=3).values
    first, second = (check_embedding(engine_name, normal([3, 2]), indices, upstream) for _ in range(2))
    same_bits(first, second)


@pytest.mark.opencl_sample()
@pytest.mark.slow
def test_large_tensors(engine_name):
    check_embedding(engine_name, normal([5000, 300]), integers([9, 501], 5000), normal([9, 501, 300]).values)
    check_cumsum(engine_name, Laid(np.full(3_000_001, 0.1, np.float32)))
    check_cumsum(engine_name, normal([3, 1001, 130]), axis=1, reverse=True)
    check_cumsum(engine_name, normal([20_001, 5]))
    ties = Laid(np.round(normal([3, 300_001]).values * 8))
    for k in (1, 50, 5000, 300_001):
        check_top_k(engine_name, ties, k)
    check_top_k(engine_name, normal([20_001, 8]), 2, largest=False)
    check_argmax(engine_name, ties)


def test_the_scratchpad_of_a_gradient_is_not_indices_times_rows():
    op = {"kind": "embedding", "prop": "backward_weights", "weights": memory([50_000, 4])}
    got = run("cpu", op, indices=integers([4000], 50_000), diff_dst=normal([4000, 4]))
    assert got.primitive.scratchpad_bytes < 8 * 50_000 + 64 * 4000


SRC, INDEX = memory([3, 4]), memory([2], "s64")


def test_two_spellings_have_one_key():
    for base, one, other in [
        ({"kind": "embedding", "weights": SRC, "indices": INDEX}, {"padding_index": -1}, {"padding_index": 2}),
        ({"kind": "gather", "src": SRC, "indices": INDEX}, {"axis": -1}, {"axis": 1, "dst": memory([3, 2])}),
        ({"kind": "top_k", "src": SRC, "k": 1}, {}, {"axis": 1, "indices": {"dtype": "s64"}}),
    ]:
        assert resolve_json(base | one).key == resolve_json(base | other).key


@pytest.mark.parametrize(
    ("kind", "fields", "rule"),
    [
        ("gather", {"indices": memory([2])}, "takes s8, u8, s32, s64, got f32"),
        ("gather", {"indices": INDEX, "axis": 2}, "axis 2 is outside"),
        ("gather", {"indices": INDEX, "indices_1": INDEX, "axis": 1}, "an axis for each of 2"),
        ("gather", {"indices": INDEX, "indices_1": memory([3], "s64")}, "broadcast"),
        ("gather", {"src": memory([2, 2, 2]), "indices": INDEX, "indices_2": INDEX}, "indices_1: gather needs its"),
        ("gather", {"indices": INDEX, "algorithm": "elements"}, "needs the rank of src"),
        ("gather", {"indices": memory([2, 5], "s64"), "algorithm": "elements"}, "no larger dims"),
        ("gather", {"indices": INDEX, "indices_1": INDEX, "algorithm": "elements"}, "one tensor of indices"),
        ("gather", {"indices": memory([1] * 12, "s64")}, "rank 12 at most"),
        ("gather", {"indices": INDEX, "dst": {"dtype": "s32"}}, "got s32"),
        ("scatter", {"indices": INDEX, "updates": memory([2, 3])}, r"needs dims \[2, 4\]"),
        ("scatter", {"src": memory([3], "f8_e4m3"), "indices": INDEX, "combine": "add"}, "got f8_e4m3"),
        ("embedding", {"weights": SRC, "indices": INDEX, "padding_index": 3}, "outside the 3 rows"),
        ("embedding", {"weights": memory([3]), "indices": INDEX}, "needs rank 2"),
        ("argmax", {"src": memory([3, 0])}, "at least one element"),
        ("argmax", {"src": memory([2**31 + 1]), "dst": {"dtype": "s32"}}, "takes s64, got s32"),
        ("top_k", {"k": 5}, "at least k = 5"),
        ("cumsum", {"dst": {"dtype": "s64"}}, "got s64"),
    ],
)
def test_refusals(kind, fields, rule):
    with pytest.raises(InvalidArguments, match=rule):
        resolve_json({"kind": kind} | ({} if kind == "embedding" else {"src": SRC}) | fields)


@pytest.mark.parametrize(("to_all", "wanted"), [(False, [0, 1, 3]), (True, [3, 1, 3])])
def test_the_gradient_of_an_update_that_is_replaced(to_all, wanted):
    descriptor = {"kind": "scatter", "prop": "backward", "gradient_to_all": to_all, "src": {"dims": [3]}}
    assert run("cpu", descriptor, indices=np.array([2, 0, 2]), diff_dst=[1, 2, 3])["diff_updates"].tolist() == wanted
