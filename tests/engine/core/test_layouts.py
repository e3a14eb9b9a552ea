"""Memory descriptors against offsets worked out by brute force."""

import itertools
import math
import pickle

import numpy as np
import pytest

from tensorwire_engine.compiler.view import View
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.layout import offset_along
from tensorwire_engine.core.memory import MemoryDesc, layout_of
from tensorwire_engine.core.packing import pack, unpack

from ..draws import DTYPES, Draw
from ..harness import memory
from ..offsets import ALIASES, LETTERS, offsets


def described(dims, layout, dtype="f32"):
    """The product's descriptor, and the offsets and size that the rules give."""
    spec = memory(dims, dtype, layout)
    return MemoryDesc(**spec), *offsets(dims, spec.get("format"), spec.get("strides"))


def test_the_reference_follows_the_worked_example():
    places, size = offsets([20, 35, 2, 3], "ABcd8b16a2b")
    physical = (2, 3, 2, 3, 8, 16, 2)
    assert size == math.prod(physical)
    for a, b, c, d in itertools.product(range(20), range(35), range(2), range(3)):
        digits = (a // 16, b // 16, c, d, b % 16 // 2, a % 16, b % 2)
        assert places[a, b, c, d] == np.ravel_multi_index(digits, physical)


def test_every_element_lies_where_the_rules_say():
    for draw in map(Draw, range(600)):
        dims, dtype = draw.dims(), draw.choice(DTYPES)
        desc, places, size = described(dims, draw.layout(dims), dtype)
        values = draw.values(dims, dtype, positive=True)
        laid_out = np.zeros(size, values.dtype)
        laid_out[places] = values

        assert desc.size_bytes == laid_out.nbytes, desc
        assert pack(values, desc).tobytes() == laid_out.tobytes(), desc
        unpacked = unpack(laid_out.view(np.uint8), desc)
        assert (unpacked.shape, unpacked.tobytes()) == (values.shape, values.tobytes()), desc
        if size:
            index = tuple(map(draw.randrange, dims))
            assert sum(map(offset_along, layout_of(desc).axes, index)) == places[index], desc


@pytest.mark.parametrize("dims", [[], [1], [4], [6], [1, 4], [2, 3], [4, 4], [1, 8, 1], [2, 1, 4], [3, 0], [2, 4, 2]])
def test_layouts_are_equal_just_when_their_offsets_and_sizes_are(dims):
    draw, by_rules, by_product = Draw(str(dims)), {}, {}
    for index in range(500):
        desc, places, size = described(dims, draw.layout(dims))
        first_alike = by_rules.setdefault((places.tobytes(), size), index)
        assert by_product.setdefault(desc, index) == first_alike, desc


def test_dims_and_dtype_count_for_equality():
    assert len({MemoryDesc([2, 3]), MemoryDesc([3, 2]), MemoryDesc([2, 3, 1]), MemoryDesc([2, 3], "s32")}) == 4


@pytest.mark.parametrize(
    ("alias", "tag"),
    [("nhwc", "acdb"), ("hwio", "cdba"), ("gOIhw16i16o", "aBCde16c16b"), ("nChw16c", "aBcd16b"), ("ntc", "bac")],
)
def test_known_aliases(alias, tag):
    rank = len(set(tag.lower()) & set(LETTERS))
    assert MemoryDesc(range(2, 2 + rank), format=alias).format == tag


@pytest.mark.parametrize("word", ALIASES)
def test_an_alias_is_any_tag_in_its_letters(word):
    draw, dims = Draw(word), range(2, 2 + len(word))
    letters = LETTERS[: len(word)]
    spelling = str.maketrans(letters + letters.upper(), word + word.upper())
    for tag in (layout for _ in range(30) if isinstance(layout := draw.layout(dims), str)):
        assert MemoryDesc(dims, format=tag.translate(spelling)).format == tag


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("abc", "names 3 axes, but the tensor has 4"),
        ("", "names 0 axes"),
        ("abcc", "each of the axes abcd once"),
        ("abce", "each of the axes abcd once"),
        ("nchd", "each of the axes abcd once"),
        ("aBcd", "in capitals"),
        ("abcd16b", "in capitals"),
        ("aBcd16c", "in capitals"),
        ("nChw16b", "in capitals"),
        ("aBcd16B", "is no tag"),
        ("aBcd0b", "is no tag"),
        ("aBcd16", "is no tag"),
        ("aB16bcd", "is no tag"),
        ("aBcd١٦b", "is no tag"),
        ("abcd\n", "is no tag"),
        ("aBcd" + "2b" * 13, "at most 12 inner blocks"),
        ("any", "for primitive descriptors only"),
    ],
)
def test_bad_tags_are_refused(tag, cause):
    with pytest.raises(InvalidArguments, match=cause):
        MemoryDesc([2, 3, 4, 5], format=tag)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [2, -1]}, "cannot be negative"),
        ({"dims": [2, 3], "strides": [3]}, "one number from 0 up for each"),
        ({"dims": [2, 3], "strides": [-3, 1]}, "from 0 up"),
        ({"dims": [2, 3], "strides": [0, 1]}, "overlap"),
        ({"dims": [2, 3], "strides": [2, 1]}, "overlap"),
        ({"dims": [2, 3], "strides": [3, 1], "format": "ab"}, "not both"),
        ({"dims": [2], "dtype": "f128"}, "unknown dtype 'f128'"),
        ({"dims": [2**32, 2**32]}, r"more than 2\^59"),
        ({"dims": [2**32, 0, 2**32]}, r"more than 2\^59"),
        ({"dims": [2, 2], "strides": [2**59, 1]}, r"more than 2\^59"),
    ],
)
def test_bad_descriptors_are_refused(fields, cause):
    with pytest.raises(InvalidArguments, match=cause):
        MemoryDesc(**fields)


@pytest.mark.parametrize("dims", [[2, 2], [3, 2], [1, 3], [2, 2, 2], [3, 1, 2], [3, 2, 2]])
def test_strides_are_taken_only_if_each_element_has_a_place_of_its_own(dims):
    for strides in itertools.product(range(9), repeat=len(dims)):
        places, size = offsets(dims, strides=strides)
        try:
            desc = MemoryDesc(dims, "u8", strides=strides)
        except InvalidArguments:
            spans = sorted((stride, dim) for dim, stride in zip(dims, strides, strict=True) if dim > 1)
            nested = all(outer >= stride * dim for (stride, dim), (outer, _) in itertools.pairwise(spans))
            assert not (nested and spans[0][0]), strides
        else:
            assert len(np.unique(places)) == places.size, strides
            assert places.max() < size == desc.size_bytes, strides


def test_a_tensor_that_passes_32_bits_only_once_padded():
    dims = [3, 1, 2**14, 2**14]
    desc = MemoryDesc(dims, "f32", "nChw16c")
    assert math.prod(dims) < 2**31
    assert desc.size_bytes == 3 * 2**32 * 4
    assert View.of(desc, "src").end == 3 * 2**32 - 15


def test_sizes_from_numpy_integers_do_not_wrap():
    assert MemoryDesc(np.array([2**20, 2**20], np.int32)).size_bytes == 2**42


def test_a_descriptor_survives_json_and_pickle():
    for draw in map(Draw, range(100)):
        desc = MemoryDesc(**draw.memory(draw.dims(), DTYPES))
        for copy in (MemoryDesc(**desc.to_json()), pickle.loads(pickle.dumps(desc))):
            assert (copy, str(copy)) == (desc, str(desc))
