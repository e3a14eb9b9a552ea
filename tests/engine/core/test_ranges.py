import itertools

from tensorwire_engine.core.ranges import Range


def test_a_slice_takes_the_indices_that_python_s_does():
    ends = [None, *range(-7, 8)]
    for size, start, stop, step in itertools.product(range(6), ends, ends, (None, 1, 2, 3, 9, -1, -2, -9)):
        taken, expected = Range.sliced(size, start, stop, step), range(size)[start:stop:step]
        assert (taken.count, range(taken.start, taken.stop, taken.step)) == (len(expected), expected)
        assert taken.count > 1 or taken.step == 1
