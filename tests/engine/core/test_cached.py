import threading
from concurrent.futures import ThreadPoolExecutor

from tensorwire_engine.core.cached import cached_property


def test_two_threads_compute_one_property_at_once_and_each_value_is_kept():
    both_inside = threading.Barrier(2, timeout=60)

    class Holder:
        @cached_property
        def place(self):
            return [both_inside.wait()]

    holders = Holder(), Holder()
    with ThreadPoolExecutor(2) as pool:
        places = list(pool.map(lambda holder: holder.place, holders))
    assert sorted(places) == [[0], [1]]
    assert all(holder.place is place for holder, place in zip(holders, places, strict=True))
