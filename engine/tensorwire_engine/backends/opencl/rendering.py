"""Writes formulas as OpenCL C. Only our own names and constants reach the source; a descriptor's numbers do not."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ...compiler.expression import APPROXIMATE, FUSED, REDUCTIONS, SMALL, Expr, Type, WindowedTerm, nodes
from ...compiler.sweep import Store, Sweep
from ...compiler.view import View
from ...core.dtypes import DType

C_TYPES = {Type.REAL: "real", Type.WHOLE: "long", Type.TRUTH: "bool"}

_OPERATIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "abs": "fabs({})",
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
    "pow": "pow({}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "!{}",
    "select": "{} ? {} : {}",
    "cast": "{}",
    "quotient": "QUOTIENT({}, {})",
    "floor_div": "floor_div_real({}, {})",
    "remainder": "remainder_real({}, {})",
    "philox": "philox({}, {}, {})",
    "round_bf16": "widen_bf16(narrow_bf16({}))",
    "round_f16": "widen_f16(narrow_f16({}))",
    **{name: name + "({})" for name in ("exp", "expm1", "log", "log1p", "sqrt", "rint", "floor")},
    **{name: name + "({})" for name in ("sin", "cos", "tanh", "erf", "erfc")},
}
_WHOLE_OPERATIONS = {  # unsigned, because signed overflow is undefined
    "add": "(ulong){} + (ulong){}",
    "sub": "(ulong){} - (ulong){}",
    "mul": "(ulong){} * (ulong){}",
    "neg": "-(ulong){}",
    "abs": "abs({})",
    "max": "max({}, {})",
    "min": "min({}, {})",
    "pow": "pow_s64({}, {})",
    "floor_div": "floor_div_s64({}, {})",
    "remainder": "remainder_s64({}, {})",
}
_FIRST_ELEMENT = "enum { line = 0, lane = 0 };"
_MOMENT_FIELDS = ("count", "mean", "spread")


def stored_type(dtype: DType) -> str:
    return "truth" if dtype is DType.BOOL else dtype.value


def widened(node: Expr, item: str) -> str:
    dtype = node.data.dtype
    if node.type is Type.BITS:
        return item
    if dtype.is_floating or (dtype in (DType.S8, DType.U8) and node.type is Type.REAL):
        return f"widen_{dtype}({item})"
    return f"({item} != 0)" if dtype is DType.BOOL or node.type is Type.TRUTH else item


class Renderer:
    """Numbers a sweep's operands, parameters and nodes, and writes statements in terms of them."""

    def __init__(self, sweep: Sweep, varies: Callable[[View], bool]) -> None:
        """`varies` says whether an operand has more than one element in a work-item's tile."""
        self.operands = {view: index for index, view in enumerate(sweep.views)}
        self.names = {node: f"t{index}" for index, node in enumerate(sweep.nodes)}
        self.macros: dict[str, list[str]] = {}
        self.numbers: list[int] = []
        self._real = sweep.real.numpy
        self._numbers_of: dict[Expr, int] = {}
        self._uniform: set[Expr] = set()
        for node in sweep.nodes:
            is_own = node.op in (*REDUCTIONS, "hole") or (node.view and varies(node.view))
            if not is_own and self._uniform.issuperset(node.args):
                self._uniform.add(node)
            self._numbers_of[node] = len(self.numbers)
            if node.op == "gather":
                self.numbers += [number for digit in node.data.indexed for number in digit]
            elif node.op == "parameter":
                with np.errstate(over="ignore"):
                    value = (self._real.type if node.type is Type.REAL else np.int64)(node.data)
                self.numbers += struct.unpack(f"<{value.itemsize // 4}I", value.tobytes())

    def loaded(self, roots: Sequence[Expr], known: Mapping[Expr, str]) -> list[View]:
        """The views that these formulas read."""
        return list(dict.fromkeys(node.data for node in nodes(roots, known.__contains__) if node.op == "load"))

    def loads(self, views: Sequence[View]) -> list[str]:
        return [f"LOAD({self.operands[view]})" for view in views]

    def tile(
        self,
        stores: Sequence[Store],
        known: Mapping[Expr, str],
        uses: Sequence[Expr] = (),
        then: Sequence[str] = (),
        declared: Collection[Expr] = (),
    ) -> list[str]:
        """For each element of a loaded tile, computes `stores` and `uses` and runs `then`; at last, stores.

        What is the same for all of them is computed once: compilers do not see that across a branch.
        """
        needed = nodes([*(store.value for store in stores), *uses], known.__contains__)
        targets = [self.operands[store.view] for store in stores]
        macro = f"FORMULAS_{len(self.macros)}"
        values = {node: self._declaration(node, known) for node in needed if node not in declared}
        once = [value for node, value in values.items() if node in self._uniform]
        for node in filter(self._is_gathered_whole, needed):
            once.append(f"GATHER({self.operands[node.data]}, {self.names[node]}_tile, {', '.join(self._reach(node))})")
        self.macros[macro] = [
            *(value for node, value in values.items() if node not in self._uniform),
            *(f"ITEM({target}) = {self._narrowed(store)};" for target, store in zip(targets, stores, strict=True)),
            *then,
        ]
        each = [*(f"BLANK({o})" for o in targets), f"EACH_ELEMENT({macro})", *(f"STORE({o})" for o in targets)]
        return ["{", _FIRST_ELEMENT, *once, *each, "}"]

    def ahead_of_loop(self, roots: Sequence[Expr], is_steady: Callable[[View], bool]) -> tuple[list[str], set[Expr]]:
        """Computes what is the same for every element of every step, and says which nodes those are."""
        steady: dict[Expr, None] = {}
        for node in nodes(roots, lambda node: node.op in REDUCTIONS):
            if node in self._uniform and steady.keys() >= set(node.args) and (not node.view or is_steady(node.view)):
                steady[node] = None
        return [_FIRST_ELEMENT, *(self._declaration(node, {}) for node in steady)], set(steady)

    def assignment(self, variable: str, formula: Expr, known: Mapping[Expr, str]) -> list[str]:
        """For a tile of one element."""
        loads = self.loads(self.loaded([formula], known))
        return [*loads, *self.tile([], known, [formula], [f"{variable} = {self.names[formula]};"])]

    def multiply_add(self, term: Expr, addend: str) -> str:
        """One instruction, if the term is a plain product of reals."""
        if term.op == "mul" and term.type is Type.REAL and not WindowedTerm.of(term):
            return f"mad({self.names[term.args[0]]}, {self.names[term.args[1]]}, {addend})"
        return f"{self.names[term]} + {addend}"

    def moving_along(self, axes: Collection[int]) -> str:
        """A bit for each of the first 64 operands that has a stride along these axes."""
        moving = (index for view, index in self.operands.items() if any(view.strides[axis] for axis in axes))
        return f"{sum(1 << index for index in moving if index < 64)}UL"

    def address(self, view: View) -> str:
        operand = self.operands[view]
        return f"POINTER({operand}, at[{operand}])"

    def is_inside(self, window: Expr, also: str) -> str:
        """For a load, or a gather whose indices are all coordinates."""
        bounds = zip(itertools.count(self._numbers_of[window], 2), window.args[1:])
        return " & ".join([also, *(f"(at[{self.operands[own.data]}] < table->numbers[{at}])" for at, own in bounds)])

    def _declaration(self, node: Expr, known: Mapping[Expr, str]) -> str:
        return f"{self._type(node)} {self.names[node]} = {known.get(node) or self._value(node)};"

    def _type(self, node: Expr) -> str:
        if node.type is Type.BITS:
            source = next((view for own in nodes([node]) if own.type is Type.BITS and (view := own.view)), None)
            return stored_type(source.dtype) if source else "uchar"  # the constant 0
        return C_TYPES.get(node.type, "moments_State")

    def _value(self, node: Expr) -> str:
        args = [self.names[arg] for arg in node.args]
        match node.op:
            case "load":
                return widened(node, f"ITEM({self.operands[node.data]})")
            case "gather":
                return self._gathered(node)
            case "position":
                return f"POSITION({self.operands[node.data]})"
            case "parameter":
                return f"{node.type.name}_PARAMETER({self._numbers_of[node]})"
            case "constant" if node.type is Type.REAL:
                return f"REAL_CONSTANT({self._real.type(node.data).view(f'u{self._real.itemsize}'):#x}u)"
            case "constant":
                return f"{int(node.data)}L"
            case "mul" if term := WindowedTerm.of(node):
                return f"{self._reach(term.window)[0]} ? {args[0]} * {args[1]} : 0"
            case "add" if node.data == FUSED:
                return self.multiply_add(node.args[0], args[1])
            case "floor" if node.data == SMALL:
                return f"small_floor({args[0]})"
            case "div" | "sqrt" if node.data == APPROXIMATE:
                return f"approximate_{node.op}({', '.join(args)})"
            case "philox" if node.args[0].op == "position":
                return f"PHILOX_AT({self.operands[node.args[0].data]}, {args[1]}, {args[2]})"
            case "field":
                return f"{args[0]}.{_MOMENT_FIELDS[node.data]}"
            case op if node.type is Type.WHOLE and op in _WHOLE_OPERATIONS:
                return _WHOLE_OPERATIONS[op].format(*args)
        return _OPERATIONS[node.op].format(*args)

    def _reach(self, node: Expr) -> tuple[str, str]:
        """Whether a gather's indices are inside their axes, and how far they move it."""
        checks, moves = [], []
        for number, index in zip(itertools.count(self._numbers_of[node], 2), node.args[1:]):
            # As unsigned, a negative index is too large. A coordinate is known to fit the cheaper index type.
            unsigned = "index_t" if index.op == "position" else "ulong"
            checks.append(f"(({unsigned}){self.names[index]} < table->numbers[{number}])")
            moves.append(f"(index_t){self.names[index]} * table->numbers[{number + 1}]")
        return " & ".join(checks), " + ".join(moves)

    def _gathered(self, node: Expr) -> str:
        operand, (is_inside, moves) = self.operands[node.data], self._reach(node)
        if self._is_gathered_whole(node):
            item = f"{self.names[node]}_tile.items[SLOT({operand})]"
        else:
            item = f"*POINTER({operand}, OFFSET({operand}, line, lane) + {moves})"
        return f"{is_inside} ? {widened(node, item)} : {self.names[node.args[0]]}"

    def _is_gathered_whole(self, node: Expr) -> bool:
        return node.op == "gather" and node not in self._uniform and self._uniform.issuperset(node.args)

    def _narrowed(self, store: Store) -> str:
        name, type, dtype = self.names[store.value], store.value.type, store.view.dtype
        if type is Type.BITS or (type is Type.TRUTH and not dtype.is_floating):
            return name
        if dtype is DType.BOOL:
            return f"{name} != 0"
        return f"{'saturate' if type is Type.WHOLE and not dtype.is_floating else 'narrow'}_{dtype}({name})"
