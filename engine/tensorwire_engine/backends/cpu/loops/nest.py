"""Generates a sweep's whole loop nest over one tile. Values stay in registers from their loads to their stores.

A value that varies along the column axis is a vector, and any other is a scalar.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce

from ....core.layout import Dims
from .code import F32, F64, I1, I32, I64, VOID, Code, Value, Variable
from .functions import FUNCTIONS, across_lanes
from .interpreter import WORD
from .lanes import Lane, narrowed, widened
from .operands import Copy, Nest, Node, Operands

_CARRY_EVERY = 64  # turns
_NEUTRAL = {"add": 0, "mul": 1}
"""What a reduction takes in place of a term that it has had. A maximum or a minimum may take a term twice."""


def loop_nest(code: Code, nest: Nest) -> Value:
    """The only instruction of its routine. Its first word is the 0 that ends the routine, and its data follows."""
    _Writer(code, nest).write()
    if any(node.op == "store" and node.data.bypasses_cache for node in nest.nodes):
        code.call("llvm.x86.sse.sfence", VOID)
    return code.arguments[0] + WORD


class _Writer:
    def __init__(self, code: Code, nest: Nest) -> None:
        self._code, self._nest, self._nodes = code, nest, nest.nodes
        self._at = Operands(code, nest)
        self._has_kept_columns = nest.column in nest.inner and nest.column not in nest.reduced
        """Whether values that are computed once for each row go to tables, since a row's loop is over many columns."""
        self._walked = set(nest.inner) - {nest.column} if self._has_kept_columns else set(nest.inner)
        self._has_walks = not self._walked.isdisjoint(nest.reduced)
        self._true = code.constant(1, I1)
        self._in_tables: set[int] = set()
        self._table_index: Value | None = None

    def write(self) -> None:
        with self._loops(self._nest.outer):
            for depth in range(max(node.depth for node in self._nodes) + 1):
                self._walk(depth)

    @contextmanager
    def _loops(self, axes: Iterable[int]) -> Iterator[None]:
        steps = {**dict(self._nest.unrolled), self._nest.column: self._nest.lanes}
        with ExitStack() as stack:
            for axis in axes:
                is_ragged = axis in self._nest.ragged
                stack.enter_context(self._at.loop(axis, self._at.extent(axis), steps.get(axis, 1), is_ragged))
            yield

    def _walk(self, depth: int) -> None:
        """Does what `depth` earlier walks along the row have made possible: first once a row, then along it."""
        numbered = list(enumerate(self._nodes))
        outputs = [i for i, node in numbered if node.depth == depth and node.op != "reduce" and self._is_output(node)]
        along = [i for i in outputs if not self._walked.isdisjoint(self._nodes[i].axes)]
        reductions = [i for i, node in numbered if node.op == "reduce" and node.depth == depth + 1 and self._has_walks]
        once = [i for i in outputs if i not in along]
        totals: dict[tuple[int, int], Variable] = {}
        if once or reductions:
            with self._loops([self._nest.column] * self._has_kept_columns):
                self._write_outputs(once)
                for index in reductions:
                    self._start(index, totals)
            self._in_tables.update(i for i in (*once, *reductions) if self._nodes[i].table is not None)
        carried = {key: Variable(total.get().to(F64)) for key, total in totals.items() if self._carries(key[0])}
        if along or reductions:
            counter = Variable(self._code.constant(0))
            with self._loops(self._nest.inner):
                self._table_index = counter.get()
                self._write_outputs(along)
                for index in reductions:
                    self._accumulate(index, totals)
                counter.set(done := self._table_index + self._nest.lanes)
                if carried:
                    with self._code.rarely((done & _CARRY_EVERY * self._nest.lanes - 1).equals(0)):
                        for key, wide in carried.items():
                            wide.set(wide.get() + totals[key].get().to(F64))
                            totals[key].set(totals[key].get().like(0))
            self._in_tables.update(i for i in along if self._nodes[i].table is not None)
        for (index, number), total in totals.items():
            value = (
                (carried[index, number].get() + total.get().to(F64)).to(F32) if self._carries(index) else total.get()
            )
            self._finish(index, self._at.copies(self._nodes[index].axes)[number], value)

    def _carries(self, index: int) -> bool:
        return self._nest.carries and self._nodes[index].data[0] == "add_product"

    @staticmethod
    def _is_output(node: Node) -> bool:
        return node.op == "store" or node.table is not None

    def _write_outputs(self, indices: list[int]) -> None:
        for index in indices:
            node = self._nodes[index]
            for copy in self._at.copies(node.axes):
                if node.op == "store":
                    value = self._value(node.args[0], copy)
                    self._at.prefetch(node, copy)
                    self._at.store(node.data, copy, narrowed(value, node.lane, node.data.dtype))
                else:
                    node.lane.write(self._table_place(node, copy), self._value(index, copy))

    def _table_place(self, node: Node, copy: Copy) -> Value:
        """A table has an entry for each column, or for each turn of a walk if its node varies along the walk."""
        assert node.table is not None
        index = self._at.turns[self._nest.column].done if self._walked.isdisjoint(node.axes) else self._table_index
        assert index
        copies = [self._at.copy_key(node.axes, each) for each in self._at.copies(node.axes)]
        entry = index * len(copies) + copies.index(self._at.copy_key(node.axes, copy)) * self._nest.lanes
        return self._at.frame + self._at.word(node.table) + entry * node.lane.size

    def _start(self, index: int, totals: dict[tuple[int, int], Variable]) -> None:
        node = self._nodes[index]
        for number, copy in enumerate(self._at.copies(node.axes)):
            identity = self._value(node.args[-1], copy).spread(self._nest.lanes)
            if node.table is None:
                totals[index, number] = Variable(identity)
            else:
                node.lane.write(self._table_place(node, copy), identity)

    def _accumulate(self, index: int, totals: dict[tuple[int, int], Variable]) -> None:
        node = self._nodes[index]
        for number, copy in enumerate(self._at.copies(node.axes)):
            if node.table is None:
                total = totals[index, number]
                total.set(self._taken(node, copy, total.get()))
            else:
                place = self._table_place(node, copy)
                node.lane.write(place, self._taken(node, copy, node.lane.read(place, self._nest.lanes)))

    def _taken(self, node: Node, copy: Copy, total: Value) -> Value:
        """The accumulator, after the terms of every unrolled copy of the body."""
        for own in self._at.copies(self._nest.reduced, copy):
            total = self._with_term(node, own, total)
        return total

    def _with_term(self, node: Node, copy: Copy, total: Value) -> Value:
        take, merge = node.data
        terms = [self._value(arg, copy).spread(total.lanes) for arg in node.args[:-1]]
        for axis in self._nest.ragged if merge in _NEUTRAL else ():
            if axis in self._nest.reduced:
                terms = [self._at.is_new(axis, copy).select(term, _NEUTRAL[merge]) for term in terms]
        return FUNCTIONS[take](*terms, total)

    def _unrolled_reduction(self, node: Node, lanes: int) -> dict[Dims, Value]:
        """All its copies, by key. They advance tap by tap, so that what they share is needed only briefly."""
        at, copies = self._at, self._at.copies(node.axes)
        totals = [self._value(node.args[-1], copy).spread(lanes) for copy in copies]
        for tap in at.copies(self._nest.reduced):
            totals = [self._with_term(node, copy | tap, total) for copy, total in zip(copies, totals, strict=True)]
        return {at.copy_key(node.axes, copy): total for copy, total in zip(copies, totals, strict=True)}

    def _finish(self, index: int, copy: Copy, total: Value) -> None:
        node = self._nodes[index]
        result = across_lanes(node.data[1], total) if self._nest.column in self._nest.reduced else total
        self._at.hoisted((index, self._at.copy_key(node.axes, copy)), node.axes, lambda: result)

    def _value(self, index: int, copy: Copy) -> Value:
        node, at = self._nodes[index], self._at
        key = index, at.copy_key(node.axes, copy)
        if known := at.find(key, node.axes):
            return known  # type: ignore[no-any-return]
        if twin := dict(node.twins).get(key[1]):
            return self._value(index, at.copy_with(node.axes, twin))
        if node.op == "is_inside" and key[1] in node.data[2]:
            return self._true
        if index in self._in_tables:  # not hoisted, since a walk's table has an entry for each turn
            return at.hoisted(key, at.turns, lambda: node.lane.read(self._table_place(node, copy), self._nest.lanes))
        args = [] if node.op == "reduce" else [self._value(arg, copy) for arg in node.args]
        return at.hoisted(key, node.axes, lambda: self._computed(index, copy, args))

    def _computed(self, index: int, copy: Copy, args: list[Value]) -> Value:
        node, at = self._nodes[index], self._at
        lanes = self._nest.lanes if self._nest.column in node.axes else 1
        match node.op:
            case "constant":
                return _number(self._code.constant(node.data), node.lane)
            case "parameter":
                return _number(at.word(node.data), node.lane)
            case "position":
                return at.positions(node.data, copy, I32 if node.lane is Lane.REAL else I64).to(node.lane.scalar)
            case "is_inside":
                operand, extent, _ = node.data
                return FUNCTIONS["within"](at.positions(operand, copy, I32), at.word(extent).to(I32).spread(lanes))
            case "count":
                return reduce(operator.mul, map(at.extent, node.data), self._code.constant(1)).to(F64)
            case "reduce":  # its axes are all unrolled
                totals = at.hoisted(index, node.axes, lambda: self._unrolled_reduction(node, lanes))
                return totals[at.copy_key(node.axes, copy)]
            case "load":
                return self._loaded(node, copy, args)
        return FUNCTIONS[node.data](*[arg.spread(lanes) for arg in args])

    def _loaded(self, node: Node, copy: Copy, args: list[Value]) -> Value:
        """`args` are as `Step` describes them."""
        tests = [arg for arg in args[1:] if arg.is_truth]
        offset = args[-1] if len(args) > len(tests) + bool(tests) else None
        tests = [test for test in tests if test is not self._true]
        self._at.prefetch(node, copy)
        value = widened(self._at.load(node.data, copy, tests, offset), node.data.dtype, node.lane)
        if node.data.is_padding_exact:
            tests = [test for test in tests if test.lanes > 1]
        if not tests:
            return value
        is_inside = reduce(operator.and_, [test.spread(value.lanes) for test in tests])
        return is_inside.select(value, args[0].spread(value.lanes))


def _number(word: Value, lane: Lane) -> Value:
    bits = word.to(I64 if lane.size == 8 else I32)
    return bits < 0 if lane is Lane.TRUTH else bits.reinterpreted(lane.scalar) if lane.scalar in (F32, F64) else bits
