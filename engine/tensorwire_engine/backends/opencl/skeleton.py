"""What the skeletons share: how operands are accessed, and how a source and its table are put together.

A *general* kernel reads even its rank from the table, and so serves every shape and layout of its formula and dtypes.
A *tuned* one, for large sweeps, also fixes the rank and which operands move as vectors. Neither holds a size.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from ...compiler.sort_scan import Book
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.dtypes import Array, DType
from .binaries import kernel_file
from .rendering import Renderer, stored_type
from .tensor_maps import TensorMap
from .tuning import Tuning

GROUP = 256
_MOST_LOOPS = 64
WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4", 32: "uint8", 64: "uint16"}


class Offset(NamedTuple):
    """A 64-bit word of a table that holds an operand's offset into its buffer, in elements."""

    word: int
    buffer: str
    itemsize: int


class Recipe(NamedTuple):
    skeleton: str
    variant: str
    prelude: str
    """All of the source but the skeleton's own file."""
    pointers: dict[str, str]
    """The type of each of the kernel's buffers."""
    table: Array
    buffers: list[str]
    groups: int
    group: int = GROUP
    resident: int = 0
    """Work-groups that a compute unit should hold at once, or 0 to leave that to the compiler."""
    is_table_by_value: bool = False
    tensor_maps: tuple[TensorMap, ...] = ()
    """Further arguments, between the buffers and the table."""
    offsets: Sequence[Offset] = ()
    has_large_tile: bool = False
    """Whether it takes more local memory than the driver promises, and a smaller tile could stand in."""

    @property
    def kernel(self) -> str:
        return f"{self.variant}_{self.skeleton}"


class Loop(NamedTuple):
    """`extent` moves of `step` indices along an axis of the sweep."""

    axis: int
    extent: int
    step: int = 1


class Side(NamedTuple):
    """One direction of a work-item's tile."""

    axis: int | None = None
    size: int = 1

    def stride(self, view: View) -> int:
        return 0 if self.axis is None else view.strides[self.axis]


class Skeleton(ABC):
    name: ClassVar[str]
    pointer_qualifier: ClassVar[str] = "restrict "
    includes: ClassVar[tuple[str, ...]] = ()
    work_per_element: ClassVar[int] = 1
    """How many indices of its sweep take as long as one element of a map."""

    def __init__(self, sweep: Sweep, tuning: Tuning) -> None:
        self.sweep = sweep
        self.tuning = tuning
        self.is_tuned = self.is_large() and f"tuned_{self.name}" not in tuning.refused
        self.variant = "tuned" if self.is_tuned else "general"
        self.lines = self.lanes = Side()
        self.group, self.resident = GROUP, 0

    def is_large(self) -> bool:
        """Whether a tuned kernel repays its compilation."""
        return math.prod(self.sweep.dims) >= self.tuning.tuned_from * self.work_per_element

    def arranged(self, book: Book) -> list[Sweep]:
        """Any copies that repack its operands, and then the sweep with its axes in the order that suits the kernel."""
        return [self.sweep]

    def best_parts(self) -> int:
        return 1

    def largest_index(self) -> int:
        """The largest number that its kernel counts to, apart from offsets into operands."""
        return math.prod(self.sweep.dims)

    @abstractmethod
    def recipe(self) -> Recipe: ...

    def renderer(self) -> Renderer:
        """Call this after choosing `lines` and `lanes`."""
        sides = [side for side in (self.lines, self.lanes) if side.size > 1]
        return Renderer(self.sweep, lambda view: any(side.stride(view) for side in sides))

    def widest(self, axis: int, views: Sequence[View]) -> Side:
        """As many elements along `axis` as fill a word of the widest dtype among `views`, and divide the axis."""
        itemsize = 8 if self.sweep.real is DType.F64 else max(view.dtype.itemsize for view in views)
        return Side(axis, math.gcd(self.sweep.dims[axis], min(self.tuning.word_bytes // itemsize, 8)))

    def streamed(self) -> list[View]:
        """The operands whose traffic counts: those looked up, or as large as the sweep, or else the first result."""
        views = self.sweep.views
        spanning = [view for view in views if view.buffer and view.dims == self.sweep.dims]
        return self.sweep.looked_up or spanning or views[:1]

    def loop(self, axis: int) -> Loop:
        """The loop that covers the whole axis, a tile at a time."""
        step = math.prod(side.size for side in (self.lines, self.lanes) if side.axis == axis)
        return Loop(axis, -(-self.sweep.dims[axis] // step), step)

    def assemble(
        self,
        renderer: Renderer,
        defines: Mapping[str, object],
        sizes: Mapping[str, int],
        loops: Sequence[Loop],
        groups: int,
        fixed: Sequence[str] = (),
    ) -> Recipe:
        """`sizes` go into the table. Those in `fixed` are also macros in capitals: constants, in a tuned kernel."""
        sweep, views = self.sweep, self.sweep.views
        stored = {store.view for store in sweep.stores}
        part_strides = [sweep.rows * (view in stored and sweep.is_per_row(view)) for view in views]
        # Offsets count from each operand's first element, so they fit 32 bits wherever it lies in a large buffer.
        bases = [view.offset if view.buffer else 0 for view in views]
        relative = [view._replace(offset=view.offset - base) for view, base in zip(views, bases, strict=True)]
        ends = [view.end + (sweep.parts - 1) * stride for view, stride in zip(relative, part_strides, strict=True)]
        is_wide = max(groups * self.group, self.largest_index(), *ends) >= self.tuning.wide_from

        words = [*renderer.numbers, 0, *(view.offset for view in relative)]
        words += [side.stride(view) for side in (self.lines, self.lanes) for view in views]
        words += [*part_strides, *sizes.values()]
        for axis, extent, step in loops:
            words += [extent, *_reciprocal(extent), *(view.strides[axis] * step for view in views)]

        buffers = {index: view for index, view in enumerate(views) if view.buffer}
        pointers = {
            f"buffer{index}": f"global {'' if view in stored else 'const '}{stored_type(view.dtype)} *"
            for index, view in buffers.items()
        }
        word_type = np.uint64 if is_wide else np.uint32
        words += [0] * (not is_wide and len(words) % 2)  # the structure is aligned to 8 bytes
        table = np.concatenate([np.array(bases, np.int64).view(word_type), np.array(words, np.int64).astype(word_type)])
        is_by_value = self.is_tuned and table.nbytes + 8 * (len(pointers) + 1) <= self.tuning.argument_bytes
        elements = itertools.product(range(self.lines.size), range(self.lanes.size))
        macros = {
            "index_t": "ulong" if is_wide else "uint",
            "signed_index_t": "long" if is_wide else "int",
            "PLAIN": int(self.tuning.plain_general_kernels and not self.is_tuned),
            "IS_DOUBLE": int(sweep.real is DType.F64),
            "GROUP": self.group,
            "OPERANDS": len(views),
            "NUMBERS": len(renderer.numbers) + 1,
            "SIZES": ", ".join(sizes),
            "LOOPS": len(loops) if is_by_value else _MOST_LOOPS,
            "TABLE_BY_VALUE": int(is_by_value),
            "LINES": self.lines.size,
            "LANES": self.lanes.size,
            "BUFFERS": ", ".join(f"{type}{self.pointer_qualifier}{name}" for name, type in pointers.items()),
            "MOVE_TO_BASES": " ".join(f"buffer{index} += table->bases[{index}];" for index in buffers),
            **{name.upper(): sizes[name] if self.is_tuned else f"table->{name}" for name in fixed},
            "EACH_ELEMENT(FORMULAS)": [f"ELEMENT({line}, {lane}, FORMULAS)" for line, lane in elements],
            **renderer.macros,
            **defines,
        }
        source = [
            *(define(name, value) for name, value in macros.items()),
            kernel_file("numbers"),
            kernel_file("operands"),
            *(self._operand(index, view) for index, view in enumerate(views)),
            *map(kernel_file, self.includes),
            "",
        ]
        offsets = [Offset(index, view.buffer, view.dtype.itemsize) for index, view in buffers.items()]
        names = [view.buffer for view in buffers.values()]
        return Recipe(
            self.name,
            self.variant,
            "\n".join(source),
            pointers,
            table,
            names,
            groups,
            self.group,
            self.resident,
            is_by_value,
            offsets=offsets,
        )

    def _operand(self, index: int, view: View) -> str:
        lines, lanes = (side.size if side.stride(view) else 1 for side in (self.lines, self.lanes))
        transposed = lines > 1 and self.lines.stride(view) == 1
        if transposed:
            run = self._aligned(view, lines, self.lines)
        elif self.lanes.stride(view) != 1:
            run = 1
        elif self.lines.stride(view) == lanes:  # the lines follow each other
            run = self._aligned(view, lines * lanes, self.lanes, self.lines)
        else:
            run = self._aligned(view, lanes, self.lanes)
        size = view.dtype.itemsize
        word = WORDS[min(run, max(self.tuning.word_bytes // size, 1) if view.buffer else 8) * size]
        return f"OPERAND({index}, {stored_type(view.dtype)}, {word}, {lines}, {lanes}, {int(transposed)})"

    def _aligned(self, view: View, run: int, *along: Side) -> int:
        """The widest vector, dividing `run` elements, that is aligned in every tile."""
        within = [side.axis for side in along]
        jumps = [stride for axis, stride in enumerate(view.strides) if axis not in within]
        jumps += (digit.stride for digit in view.indexed)
        if self.sweep.parts > 1 and self.sweep.is_per_row(view):
            jumps.append(self.sweep.rows)
        return math.gcd(run, view.offset, *jumps)


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def _reciprocal(divisor: int) -> tuple[int, int]:
    """The multiplier and shift that divide a 31-bit number by `divisor`."""
    shift = (divisor - 1).bit_length()
    return 2**32 * (2**shift - divisor) // divisor + 1, shift


def define(name: str, value: object) -> str:
    return f"#define {name} " + (" \\\n    ".join(value) if isinstance(value, list) else str(value))
