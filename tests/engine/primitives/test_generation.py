"""The kinds for text generation, against float64 NumPy and PyTorch."""

import numpy as np
import pytest
import torch

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import CacheAppend
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.wire.request import parse_request
from tests.engine.harness import NUMPY, Laid, poisoned_engine, run

ENGINES = ["numpy", "cpu", pytest.param("opencl", marks=[pytest.mark.opencl, pytest.mark.slow])]
pytestmark = pytest.mark.parametrize("engine", ENGINES)


def normal(seed, *dims, dtype="f32"):
    return np.random.default_rng(seed).normal(size=dims).astype(NUMPY[dtype])


def appended(cache, key, value, slots):
    cache, (pages, _, _, size, _) = cache.copy(), cache.shape
    for token, slot in enumerate(slots):
        if 0 <= slot < pages * size:
            cache[slot // size, :, :, slot % size] = key[token], value[token]
    return cache


@pytest.mark.opencl_sample(0)
@pytest.mark.parametrize(("dtype", "width", "layout"), [("bf16", 16, None), ("f32", 3, None), ("f16", 6, "acbed")])
def test_append_skips_padding_and_lets_the_later_token_win(engine, dtype, width, layout):
    cache, slots = normal(0, 70, 2, 3, 4, width, dtype=dtype), np.int32([5, -1, 279, 280, 5, 133, 0])
    key, value = normal(1, 7, 3, width, dtype=dtype), normal(2, 7, 3, width, dtype=dtype)
    found = run(engine, {"kind": "cache_append"}, cache=Laid(cache, layout), key=key, value=value, slots=slots)
    np.testing.assert_array_equal(found["cache"], appended(cache, key, value, slots))


@pytest.mark.opencl_sample()
def test_append_takes_many_wide_tokens(engine):
    cache, slots = normal(0, 40, 2, 3, 8, 50), np.random.default_rng(0).integers(-5, 330, 700)
    key, value = normal(1, 700, 3, 50), normal(2, 700, 3, 50)
    found = run(engine, {"kind": "cache_append"}, cache=cache, key=key, value=value, slots=slots)
    np.testing.assert_array_equal(found["cache"], appended(cache, key, value, slots))


def test_a_bound_call_appends_without_a_second_cache(engine):
    arrays = {"cache": normal(0, 64, 2, 2, 16, 8), "key": normal(1, 2, 2, 8), "value": normal(2, 2, 2, 8)}
    descs = {name: MemoryDesc(array.shape) for name, array in arrays.items()} | {"slots": MemoryDesc([2], "s32")}
    session, operation = Session(poisoned_engine(engine)), resolve_json(CacheAppend(**descs).to_json())
    session.engine.primitive(operation)

    def request(given, **fields):
        uploads = [session.upload(descs[name]) for name in given]
        for upload, array in zip(uploads, given.values(), strict=True):
            upload.fill(array.reshape(-1).view(np.uint8))
        return session.run(parse_request({"inputs": [{"name": name} for name in given], **fields}), uploads)

    request(arrays)
    op = {"primitive": operation.id_on(session.engine.id), "call": "step", "args": {"slots": "slots"}}
    wanted, peak = arrays["cache"], session.engine.pool.allocations
    for step in range(3):
        slots, bind = np.int32([step, 1000 - step]), {} if step else {"bind": {name: name for name in arrays}}
        request({"slots": slots}, ops=[op | bind])
        wanted = appended(wanted, arrays["key"], arrays["value"], slots)
        assert session.used_bytes < 1.5 * wanted.nbytes
    assert session.engine.pool.allocations - peak <= 2  # for the slots
    (cache,) = request({}, fetch=["cache"]).outputs
    np.testing.assert_array_equal(cache.read().view(np.float32).reshape(wanted.shape), wanted)


@pytest.mark.opencl_sample(0, 1, 9)
@pytest.mark.parametrize(
    ("queries", "heads", "group", "width", "dtype", "window", "spare"),
    [
        (1, 2, 4, 64, "bf16", None, 0),
        (5, 2, 3, 8, "f32", 40, 0),
        (1, 1, 12, 6, "f32", 7, 0),
        (1, 1, 12, 6, "f32", 7, 20),
        (1, 3, 1, 8, "f32", None, 20),
        (64, 2, 2, 64, "bf16", None, 0),
        (1, 2, 7, 80, "f16", 40, 20),
        (1, 1, 2, 256, "f32", None, 0),
        (1, 2, 4, 128, "bf16", None, -7),
        (1, 8, 2, 64, "bf16", None, 20),
    ],
)
def test_paged_attention_ignores_what_lies_beyond_each_sequence(
    engine, queries, heads, group, width, dtype, window, spare
):
    lengths, size = [300 if spare >= 0 else 200, 77, 0, 64], 16
    table = np.random.default_rng(0).permutation(80).astype(np.int32).reshape(4, 20)
    cache = np.full((80, 2, heads, size, width), np.nan, NUMPY[dtype])
    query = normal(1, 4, queries, heads * group, width, dtype=dtype)
    positions = np.int32(lengths)[:, None] + np.arange(-queries, 0, dtype=np.int32)
    wanted = np.zeros(query.shape)
    for row, length in enumerate(lengths):
        key, value = normal(2 + row, 2, length, heads, width, dtype=dtype)
        keys = np.arange(length)
        cache = appended(cache, key, value, table[row, keys // size] * size + keys % size)
        if length:
            distance = torch.tensor(positions[row, :, None] - keys)
            operands = (torch.tensor(own.astype(float)).transpose(0, 1) for own in (query[row], key, value))
            mask = (distance >= 0) & (distance < (window or length))
            result = torch.nn.functional.scaled_dot_product_attention(*operands, mask, enable_gqa=True)
            wanted[row] = result.transpose(0, 1)
    table[1, 6:] = -1
    table = np.pad(table, [(0, 0), (0, 20)], constant_values=-1)[:, : 20 + spare]
    descriptor = {"kind": "paged_attention", "window": window}
    found = run(engine, descriptor, query=query, cache=cache, page_table=table, positions=positions)["dst"]
    np.testing.assert_allclose(found.astype(float), wanted, atol=2e-6 if dtype == "f32" else 2**-6)


@pytest.mark.opencl_sample()
def test_decoding_takes_strided_operands_and_scores_that_overflow_a_plain_softmax(engine):
    cache, query = normal(0, 90, 2, 2, 7, 16), 40 * normal(1, 2, 1, 6, 16)
    table, positions = np.random.default_rng(0).permutation(90).reshape(2, 45), np.int64([[314], [255]])
    descriptor = {"kind": "paged_attention", "scale": 2, "dst": {"format": "dcba"}}
    given = {"query": Laid(query, "cdab"), "page_table": Laid(table, "ba"), "positions": positions}
    found = run(engine, descriptor, cache=cache, **given)["dst"]
    for row, (position,) in enumerate(positions):
        rows = torch.tensor(cache[table[row]]).double().permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : position + 1]
        own = torch.tensor(query[row]).double().transpose(0, 1)
        wanted = torch.nn.functional.scaled_dot_product_attention(own, *rows, scale=2, enable_gqa=True)
        np.testing.assert_allclose(found[row], wanted.transpose(0, 1), atol=2e-4)  # a score of 1,000 rounds by 6e-5


def sampled(engine, logits, rows, seed=None, position=None, **settings):
    arrays = {name: np.full(rows, own, np.int32 if name == "top_k" else np.float32) for name, own in settings.items()}
    arrays["seed"] = np.full(rows, 7) if seed is None else seed
    arrays["position"] = np.arange(rows) if position is None else position
    return run(engine, {"kind": "sample"}, src=np.tile(np.float32(logits), (rows, 1)), **arrays)["dst"]


@pytest.mark.opencl_sample(3)
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [1, 8, 0, 4, 2, 5]),
        ({"temperature": 0.5, "top_k": 3}, [0, 64, 0, 16, 0, 25]),
        ({"temperature": 1, "top_p": 0.7}, [0, 8, 0, 4, 0, 5]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 8, 0, 0, 0, 5]),
        ({"temperature": 1, "top_k": 99, "top_p": 1}, [1, 8, 0, 4, 2, 5]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 0, "top_k": 0, "top_p": 0.5}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_samples_follow_the_filtered_distribution(engine, settings, weights):
    rows, wanted = 8000, np.array(weights) / sum(weights)
    logits = torch.tensor([1, 8, 0, 4, 2, 5]).log() + 30
    shares = np.bincount(sampled(engine, logits, rows, **settings), minlength=6) / rows
    assert (abs(shares - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / rows)).all(), shares


@pytest.mark.opencl_sample(0)
@pytest.mark.parametrize("dtype", ["f32", "bf16", "f64"])
def test_filters_keep_what_a_sort_keeps(engine, dtype):
    """The draws are the same, so a row differs if a filter keeps another token and that one wins."""
    numbers, rows = np.random.default_rng(0), 48
    logits = (normal(0, rows, 1000) - np.linspace(-1, 5, rows)[:, None]).astype(NUMPY[dtype])
    k, p = numbers.choice([0, 1, 2, 40, 999, 1001], rows), numbers.choice(np.float32([1, 0.002, 0.1, 0.5]), rows)
    kept = logits.copy()
    for row, own in enumerate(logits.astype(float)):
        larger = own > own[:, None]
        is_kept = larger.sum(1) < (k[row] or np.inf)
        weights = np.exp(own / 4) * is_kept
        kept[row, ~(is_kept & (larger @ weights < p[row] * weights.sum()))] = -np.inf
    draws = {"temperature": np.full(rows, 4, np.float32), "seed": np.arange(rows), "position": np.arange(rows)}
    found = run(engine, {"kind": "sample"}, src=logits, top_k=k, top_p=p, **draws)["dst"]
    np.testing.assert_array_equal(found, run("numpy", {"kind": "sample"}, src=kept, **draws)["dst"])


@pytest.mark.opencl_sample()
def test_a_sample_depends_only_on_its_own_row(engine):
    logits, seeds, positions = normal(0, 5000), np.int64([3, -9, 2**62, 3, 3]), np.int64([0, 0, 0, 1, 0])
    together = sampled(engine, logits, 5, seeds, positions, temperature=1.5, top_p=1)
    alone = [sampled("numpy", logits, 1, seeds[[row]], positions[[row]], temperature=1.5)[0] for row in range(5)]
    assert together.tolist() == alone
    assert len(set(alone)) == 4


@pytest.mark.opencl_sample(0, 3)
@pytest.mark.parametrize(("rows", "dtype"), [(1, "f32"), (3, "bf16"), (20, "f32"), (20, "bf16")])
@pytest.mark.parametrize(("bits", "stored", "group"), [(4, "u8", 32), (8, "s8", 192), (8, "u8", 2)])
def test_quantized_products_match_float64(engine, bits, stored, group, rows, dtype):
    numbers, outputs, inputs = np.random.default_rng(0), 700, 192
    whole = numbers.integers(0, 2**bits, (outputs, inputs // group, group)) - 128 * (stored == "s8")
    arrays = {"src": normal(1, rows, inputs, dtype=dtype), "weight_scales": normal(2, *whole.shape[:2], dtype="bf16")}
    packed, zero, bias = whole, 128 * (stored == "u8"), 0
    if bits == 4:
        packed = whole[..., : group // 2] + 16 * whole[..., group // 2 :]
        arrays |= {"weight_zero_points": numbers.integers(0, 16, whole.shape[:2], np.uint8), "bias": normal(3, outputs)}
        zero, bias = arrays["weight_zero_points"][..., None], arrays["bias"]
    weights = (arrays["weight_scales"].astype(float)[..., None] * (whole - zero)).reshape(outputs, inputs)
    is_on_cores = poisoned_engine(engine).device.has_cores and group > 2
    if dtype == "bf16" and (group < inputs if is_on_cores else rows > 8):
        weights = weights.astype(NUMPY[dtype]).astype(float)
    descriptor = {"kind": "quantized_matmul", "bits": bits, "dst": {"dtype": "f32"}}
    found = run(engine, descriptor, weights=packed.astype(NUMPY[stored]).reshape(outputs, -1), **arrays)["dst"]
    wanted = arrays["src"].astype(float) @ weights.T + bias
    np.testing.assert_allclose(found, wanted, atol=2e-6 * abs(wanted).max())


@pytest.mark.opencl_sample()
@pytest.mark.parametrize(("rows", "layout"), [(2, None), (7, "ba"), (8, "aB16b")])
def test_a_few_rows_times_large_weights_match_float64(engine, rows, layout):
    src, weights = normal(0, rows, 520), normal(1, 528, 520, dtype="bf16")
    bias, residual = normal(2, 528), normal(3, rows, 528)
    post_ops = [{"kind": "eltwise", "algorithm": "relu"}, {"kind": "binary", "algorithm": "add"}]
    descriptor = {"kind": "inner_product", "post_ops": post_ops, "dst": {"format": layout}}
    found = run(engine, descriptor, src=src, weights=weights, bias=bias, post_op_1_src_1=residual)["dst"]
    wanted = np.maximum(src.astype(float) @ weights.astype(float).T + bias, 0) + residual
    np.testing.assert_allclose(found, wanted, atol=2e-6 * abs(wanted).max())


def exercise(engine):
    """For Oclgrind."""
    cache, slots = normal(0, 6, 2, 2, 4, 8), np.int32([5, -1, 23, 5, 24])
    key, value = normal(1, 2, 5, 2, 8)
    found = run(engine, {"kind": "cache_append"}, cache=cache, key=key, value=value, slots=slots)
    np.testing.assert_array_equal(found["cache"], appended(cache, key, value, slots))
    arrays = {
        "query": normal(2, 2, 1, 4, 8),
        "page_table": np.int32([[5, 0], [2, -1]]),
        "positions": np.int32([[6], [2]]),
    }
    found, wanted = (run(own, {"kind": "paged_attention"}, cache=cache, **arrays)["dst"] for own in (engine, "numpy"))
    np.testing.assert_allclose(found, wanted, atol=2e-6)
