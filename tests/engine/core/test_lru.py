import pytest

from tensorwire_engine.core.lru import LRU


def test_the_entry_that_was_used_longest_ago_is_evicted():
    cache = LRU(3)
    for key in "abc":
        cache[key] = key.upper()
    assert cache.get("a") == "A"
    assert "b" in cache  # a membership test is not a use
    cache["d"] = "D"
    assert cache.items() == [("c", "C"), ("a", "A"), ("d", "D")]
    cache["c"] = "again"
    cache["e"] = "E"
    assert cache.items() == [("d", "D"), ("c", "again"), ("e", "E")]
    assert (cache.get("a"), cache.pop("d"), cache.pop("d"), len(cache), cache.evictions) == (None, "D", None, 2, 2)


def test_a_value_is_made_once_even_if_it_is_empty_and_a_failure_is_not_kept():
    cache = LRU(2)
    assert cache.get_or_make("a", list) is cache.get_or_make("a", list)
    with pytest.raises(ZeroDivisionError):
        cache.get_or_make("b", lambda: 1 / 0)
    assert "b" not in cache


def test_a_capacity_of_zero_keeps_nothing():
    cache = LRU(0)
    assert (cache.get_or_make("a", lambda: 1), len(cache)) == (1, 0)
