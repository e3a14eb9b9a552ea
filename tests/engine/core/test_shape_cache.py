"""A traced function gives what the function gives, for all sizes."""

import math
import random

import pytest

from tensorwire_engine.core import shape_cache
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.core.shape_cache import ShapeCache
from tensorwire_engine.core.symbolic import larger

SIZES = random.Random(0).choices(range(1, 70), k=300)


def run_all(function, arguments):
    """Checks each result, and gives how often the cache called the function."""
    cache, calls = ShapeCache(), []
    for argument in arguments:
        assert cache.get(None, lambda own: calls.append(own) or function(own), argument) == function(argument)
    return len(calls)


def test_arithmetic_is_traced_once():
    def function(desc):
        rows, width = desc.dims
        return {"flat": MemoryDesc([rows * width], desc.dtype), "text": f"{rows} rows", "rest": divmod(rows, 3)}

    assert run_all(function, [MemoryDesc([rows, 8], "bf16") for rows in range(2, 99)]) <= 4


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a if a > b else -b,
        lambda a, b: (a == 8, a % 4 == 0, not a - b, abs(a - b)),
        lambda a, b: (a // b, a * b // b, 1 / a, min(a, 32) + max(b, 5)),
        lambda a, b: list(range(a)),
        lambda a, b: (math.gcd(a, 8), math.sqrt(b), f"{a * 999:,}"),
        lambda a, b: (larger(a, b), larger(30, a), larger(b, 30), larger(2, 1)),
        lambda a, b: sorted([a, b, 30]),
        lambda a, b: len({a + 1, b + 1, a + 1}) if a != b else 1,
        lambda a, b: (isinstance(a, int), isinstance(a / 2, float)),
        lambda a, b: a.bit_length(),
        lambda a, b: 100 // (a - 7) if a != 7 else None,
    ],
)
def test_branches_and_conversions_are_guarded(function):
    run_all(lambda pair: function(*pair), list(zip(SIZES, reversed(SIZES), strict=True)))


def test_sizes_that_were_equal_or_constant_may_stop_being_so():
    run_all(lambda sizes: [2 * size for size in sizes], [(3, 3, 5), (4, 4, 5), (6, 6, 5), (6, 7, 5), (7, 7, 9)])


def test_numbers_that_compare_equal_are_told_apart():
    cache = ShapeCache()
    for size in range(5):
        for number in (0.0, -0.0, False, 0):
            assert repr(cache.get(None, tuple, (size, number))) == repr((size, number))


def test_an_error_has_numbers_in_its_message():
    def function(sizes):
        raise ValueError(f"got {sizes[0]}")

    cache = ShapeCache()
    for size in range(4):
        with pytest.raises(ValueError, match=f"^got {size}$"):
            cache.get(None, function, (size,))


def test_a_function_that_guards_on_every_size_is_rarely_traced():
    cache, traced = ShapeCache(), []
    for size in range(300):
        cache.get(None, lambda own: traced.append(type(own[0]) is not int) or int(own[0]), (size,))
    assert sum(traced) <= 10


def test_a_function_with_a_dozen_branches_gets_a_trace_for_each():
    def function(sizes):
        return [sizes[0] * 2, sum(sizes[0] > bound for bound in range(1000, 12_000, 1000))]

    assert run_all(function, [(size,) for size in random.Random(0).sample(range(12_000), 400)]) < 40


def test_the_larger_of_two_sizes_needs_no_trace_for_each():
    assert run_all(lambda pair: larger(*pair), [(3, 9), (8, 4), (5, 20), (30, 6), (7, 11)]) == 2


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(shape_cache, "_MOST_OBJECTS", 1000)
    cache = ShapeCache()
    for length in range(100, 140):
        for size in (1, 2):
            cache.get(None, list, (size,) * length)
    assert 0 < sum(family.objects for _, family in cache._families.items()) <= 1000


def test_a_size_that_equals_a_number_by_chance_is_not_traced():
    """Equal values would have different hashes, on which this function never ends."""

    def function(sizes):
        seen = {8}
        while sizes[0] == 8 and sizes[0] not in seen:
            pass
        return sizes[0]

    run_all(function, [(3,), (8,), (5,), (8,)])
