"""Fits a sweep with reductions to kernels/reduce.cl."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...compiler.expression import DOT, Expr, Type
from ...compiler.sweep import Store, Sweep
from ...core.dtypes import DType
from .rendering import Renderer
from .skeleton import GROUP, Recipe, Side, Skeleton, power_of_two_above
from .tuning import Tuning

_MOST_STEPS = 256  # a longer chain of f32 additions drifts
_MOST_STEPS_IN_PARTS = 48  # once a row is cut, further parts cost little
_SHORT_ROW = 64
_FEWEST_IN_A_RUN = 4


class ReduceSkeleton(Skeleton):
    name = "reduce"

    def __init__(self, sweep: Sweep, tuning: Tuning) -> None:
        super().__init__(sweep, tuning)
        inner = len(sweep.dims) - 1
        self._rows_are_runs = inner in sweep.reduced
        if self.is_tuned and sweep.reduced and (self._rows_are_runs or math.prod(sweep.dims) >= tuning.row_lanes_from):
            self.lanes = max(self.widest(inner, self.streamed()), self._ragged_lanes(), key=lambda side: side.size)
        self._row_lanes = 1 if self._rows_are_runs else self.lanes.size
        self._rows = sweep.rows // self._row_lanes
        self._length = -(-sweep.row_length * self._row_lanes // self.lanes.size)
        self._is_ragged = self._rows_are_runs and bool(sweep.dims[inner] % self.lanes.size)
        self._team = self._choose_team()
        self._groups_per_part = -(-self._rows * self._team // GROUP)

    def is_large(self) -> bool:
        return math.prod(self.sweep.dims) >= self.tuning.tuned_reductions_from or super().is_large()

    def best_parts(self) -> int:
        tuning, steps = self.tuning, -(-self._length // self._team)
        resident, parts = tuning.compute_units * tuning.resident_groups, 1
        # Parts cost further launches, which pay only if the walk is long and the rows leave most of the device idle.
        if steps > tuning.longest_walk and 2 * self._groups_per_part <= resident:
            parts = min(resident // self._groups_per_part, steps // tuning.fewest_steps)
        if parts > 1 or steps > _MOST_STEPS:
            parts = max(parts, -(-steps // _MOST_STEPS_IN_PARTS))
        return -(-self._length // self._part_length(parts))

    def recipe(self) -> Recipe:
        sweep, renderer, team = self.sweep, self.renderer(), self._team
        steps = -(-self._length // team)
        is_short = self.is_tuned and self._rows_are_runs and sweep.parts == 1 and steps <= self.tuning.row_steps
        sizes = {
            "rows": self._rows,
            "length": self._length,
            "part_length": self._part_length(sweep.parts),
            "groups_per_part": self._groups_per_part,
            "team": team,
            "row_length": sweep.row_length,
            "rows_are_runs": int(self._rows_are_runs),
            "kept_rank": len(sweep.kept),
            "reduced_rank": len(sweep.reduced),
        }
        defines = {
            "IS_RAGGED": int(self._is_ragged),
            "ROW_LANES": self._row_lanes,
            "STEPS": steps if is_short else 0,
            "WHOLE_STEPS": self._length // team if is_short else 0,
            "TEAM": team if is_short else "table->team",
            "IS_TEAM_A_RUN": int(self.is_tuned and self._rows_are_runs),
            "IS_ALONE": int(self.is_tuned and team == 1 and not self._rows_are_runs),
            "STATE_BYTES": max(_state_bytes(node, sweep.real) for node in sweep.reductions),
            "UNROLLED_WALK": f'_Pragma("unroll {self.tuning.unrolled_steps if self.is_tuned else 1}")',
            "BODY": self._body(renderer),
        }
        loops = [self.loop(axis) for axis in (*reversed(sweep.kept), *reversed(sweep.reduced))]
        groups = self._groups_per_part * sweep.parts
        return self.assemble(renderer, defines, sizes, loops, groups, ["rows_are_runs", "kept_rank", "reduced_rank"])

    def _ragged_lanes(self) -> Side:
        """Where every row starts on a whole vector, as an odd vocabulary's logits do, its last may be incomplete."""
        sweep, axis = self.sweep, len(self.sweep.dims) - 1
        moving = [view for view in sweep.views if view.buffer and view.strides[axis]]
        if sweep.reduced != (axis,) or sweep.real is DType.F64 or not moving or sweep.row_length < _SHORT_ROW:
            return Side()
        lanes = min(self.tuning.word_bytes // max(view.dtype.itemsize for view in moving), 8)
        starts = (math.gcd(view.offset, *view.strides[:axis]) for view in moving)
        are_plain = all(view.strides[axis] == 1 and not view.indexed for view in moving)
        return Side(axis, lanes) if are_plain and not any(start % lanes for start in starts) else Side()

    def _part_length(self, parts: int) -> int:
        """A multiple of the team's size, which also keeps each part's accesses aligned."""
        return -(-self._length // (parts * self._team)) * self._team

    def _choose_team(self) -> int:
        tuning, work_items = self.tuning, self.tuning.compute_units * GROUP
        if self._rows_are_runs:
            # A small team spends least on merging. Only a few rows get larger ones, since each size is another kernel.
            fewest = GROUP if self._rows < tuning.compute_units // 2 else _FEWEST_IN_A_RUN
            wanted = max(-(-self._length // tuning.row_steps), fewest)
            return min(power_of_two_above(min(wanted, self._length)), GROUP)
        if self._length <= _SHORT_ROW and self._rows >= work_items:
            return 1  # as in pooling: one row for each work-item fills the device
        columns = min(tuning.columns * (1 + (self._row_lanes == 1)), power_of_two_above(self._rows))
        if self._length <= tuning.longest_walk * GROUP // tuning.fewest_columns:
            # One launch can do it, with more and narrower work-groups.
            while columns > tuning.fewest_columns and self._rows < columns * tuning.compute_units:
                columns //= 2
        return min(GROUP // columns, power_of_two_above(self._length // 4))

    def _body(self, renderer: Renderer) -> list[str]:
        sweep = self.sweep
        per_row = [store for store in sweep.stores if sweep.is_per_row(store.view)]
        body: list[str] = []
        known: dict[Expr, str] = {}
        for depth in range(max(sweep.depth.values()) + 1):
            reductions = [node for node in sweep.reductions if sweep.depth[node] == depth + 1]
            stores = [store for store in sweep.stores if sweep.depth[store.value] == depth and store not in per_row]
            states = {node: f"{renderer.names[node]}_state" for node in reductions}
            if reductions or stores:
                body += [f"START({state}, {_reducer(node)})" for node, state in states.items()]
                body += self._walk(renderer, stores, states, known)
                body += [f"MERGE({state}, {_reducer(node)})" for node, state in states.items()]
            known |= {node: f"{state}[lane]" for node, state in states.items()}
        loads = renderer.loads(renderer.loaded([store.value for store in per_row], known))
        return [*body, "ONCE_A_ROW {", *loads, *renderer.tile(per_row, known), "}"]

    def _walk(
        self, renderer: Renderer, stores: Sequence[Store], states: dict[Expr, str], known: dict[Expr, str]
    ) -> list[str]:
        uses = [arg for node in states for arg in node.args]
        roots = [*(store.value for store in stores), *uses]
        views = renderer.loaded(roots, known)
        ahead, declared = renderer.ahead_of_loop(roots, lambda view: self.is_tuned and self.sweep.is_per_row(view))
        once = [view for view in views if self.is_tuned and self.sweep.is_per_row(view)]
        takes = []
        for node, state in states.items():
            args = ", ".join(renderer.names[arg] for arg in node.args)
            if node.op == "merged_moments":
                takes.append(f"{state}[lane] = moments_merge({state}[lane], ((moments_State){{{args}}}));")
            elif node.data is DOT and node.type is Type.REAL:
                takes.append(f"{state}[lane] = {renderer.multiply_add(node.args[0], f'{state}[lane]')};")
            else:
                takes.append(f"{state}[lane] = {_reducer(node)}_take({state}[lane], seen, {args});")
        takes = [f"IF_IN_ROW {take}" for take in takes]
        each_step = renderer.loads([view for view in views if view not in once])
        each_step += ["IF_DUE", *renderer.tile(stores, known, uses, takes, declared)]
        return ["{", *renderer.loads(once), *ahead, "BEGIN_WALK", *each_step, "END_WALK", "}"]


def _state_bytes(node: Expr, real: DType) -> int:
    return 3 * real.itemsize if node.type is Type.MOMENTS else node.type.dtype(real).itemsize


def _reducer(node: Expr) -> str:
    return "moments" if node.type is Type.MOMENTS else f"{node.op}_{node.type.value}"
