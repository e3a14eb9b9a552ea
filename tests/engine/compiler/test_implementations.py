"""Implementation lists, nested primitives, and the scratchpad that they book."""

import pytest

from tensorwire_engine.compiler.builder import Implementation, build
from tensorwire_engine.compiler.device import Declined
from tensorwire_engine.compiler.scratch import Booking
from tensorwire_engine.core.errors import Unimplemented
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.lowering import IMPLEMENTATIONS
from tensorwire_engine.primitives import Reorder
from tensorwire_engine.programs.binding import resolve_json

from ..descriptors import tensor, valid
from ..draws import normal
from ..harness import poisoned_engine
from ..model import check


def built(descriptor, **lists):
    return build(resolve_json(descriptor), poisoned_engine("cpu").device, {**IMPLEMENTATIONS, **lists})


@pytest.mark.parametrize(
    ("layout", "axis", "implementation"),
    [
        ("nchw", 1, "nested_reorder"),
        ("nhwc", 1, "nested_reorder"),
        ("nChw4c", 2, "nested_reorder"),
        ("nChw16c", 1, "nested_reorder"),  # one block holds the whole axis, which is then merely strided
        ("nChw4c", 1, "general"),
    ],
)
def test_a_shuffle_is_a_reorder_unless_its_axis_is_blocked(engine_name, layout, axis, implementation):
    shuffle = {"kind": "shuffle", "group_size": 2, "axis": axis}
    primitive = check(engine_name, shuffle, src=normal([2, 6, 4, 3], layout=layout)).primitive
    assert primitive.implementation == f"{engine_name}:{implementation}"
    assert bool(primitive.scratchpad_bytes) == (implementation == "general")


def test_unimplemented_gives_the_reason_of_each_implementation():
    def decline(*_):
        raise Declined("it is Tuesday")

    candidates = [IMPLEMENTATIONS["shuffle"][0], Implementation("moody", decline)]
    with pytest.raises(Unimplemented, match=r"\(nested_reorder: the axis is blocked in dst; moody: it is Tuesday\)"):
        built(valid("shuffle", dst={"format": "Ba4b"}), shuffle=candidates)


def test_an_implementation_that_declines_leaves_nothing_behind():
    def decline_late(op, plan):
        plan.nest(Reorder(src=op.src, dst=op.src), src=plan.view("src"), dst=plan.scratch(op.src))
        raise Declined("on second thoughts")

    primitive = built(valid("eltwise"), eltwise=[Implementation("late", decline_late), *IMPLEMENTATIONS["eltwise"]])
    assert (primitive.implementation, len(primitive.launches), primitive.scratchpad_bytes) == ("cpu:sweep", 1, 0)


def test_nested_primitives_book_after_their_parent_and_share_what_they_book():
    booked = []

    def inner(_, plan):
        booked.append(plan.scratch(MemoryDesc([4096], "u8")).offset)

    def outer(op, plan):
        own = plan.scratch(MemoryDesc([1024], "u8"))
        for _ in range(2):
            plan.nest(Reorder(src=op.src), src=plan.view("src"), dst=own)

    lists = {"eltwise": [Implementation("outer", outer)], "reorder": [Implementation("inner", inner)]}
    assert built(valid("eltwise"), **lists).scratchpad_bytes == 1024 + 4096
    assert booked == [1024, 1024]


def test_bookings_are_aligned_for_any_dtype():
    booking = Booking(largest_allocation=2**20)
    booking.book(MemoryDesc([3], "u8"))
    assert booking.book(MemoryDesc([1], "s64")).offset * 8 == booking.peak - 8 >= 3


def test_the_weight_gradient_of_prelu_ends_in_a_nested_reduction():
    seen = []

    def watch(op, plan):
        seen.append((op.algorithm, plan.view("src").buffer, plan.view("dst").buffer))
        raise Declined("only watching")

    backward = valid("prelu", prop="backward", src=tensor(64, 16, 56, 56), weights=tensor(1, 16, 1, 1))
    primitive = built(backward, reduction=[Implementation("watch", watch), *IMPLEMENTATIONS["reduction"]])
    assert seen == [("sum", "(scratchpad)", "diff_weights")]
    assert 0 < primitive.scratchpad_bytes < 2**16  # partial sums, not a term for each element
