"""Fits a sweep without reductions to kernels/map.cl."""

from __future__ import annotations

import math

from .skeleton import GROUP, Loop, Recipe, Side, Skeleton

_NARROW_TILE = 4  # elements
_MANY_TILES = 2**20


class MapSkeleton(Skeleton):
    name = "map"

    def recipe(self) -> Recipe:
        loops = self._choose_tile() if self.is_tuned else self._plain_loops()
        sweep, renderer = self.sweep, self.renderer()
        tiles = math.prod(loop.extent for loop in loops)
        loads = renderer.loads(renderer.loaded([store.value for store in sweep.stores], {}))
        # Where odd sizes rule out vectors, several small tiles keep as many loads in flight.
        is_narrow = self.is_tuned and self.lines.size * self.lanes.size < _NARROW_TILE and tiles >= _MANY_TILES
        repeats = _NARROW_TILE if is_narrow else 1
        defines = {"REPEATS": repeats, "BODY": [*loads, *renderer.tile(sweep.stores, {})]}
        groups = -(-tiles // (GROUP * repeats))
        return self.assemble(renderer, defines, {"tiles": tiles, "rank": len(loops)}, loops, groups, ["rank"])

    def largest_index(self) -> int:
        return super().largest_index() + GROUP * _NARROW_TILE

    def _plain_loops(self) -> list[Loop]:
        return [self.loop(axis) for axis in reversed(range(len(self.sweep.dims)))]

    def _choose_tile(self) -> list[Loop]:
        dims, streamed = self.sweep.dims, self.streamed()
        inner = len(dims) - 1
        self.lanes = self.widest(inner, streamed)
        transposed = [view for view in streamed if 1 in view.strides[:inner]]
        if transposed:
            self.lines = self.widest(transposed[0].strides.index(1), transposed)
            if self.lanes.size < dims[inner]:
                return self._transposing_loops()
            # The lanes span their axis, so neighbours along the lines are neighbours in the result too, for as long
            # as a tile is no more than a word of it.
            word = self.tuning.word_bytes // streamed[0].dtype.itemsize
            self.lines = self.lines._replace(size=math.gcd(self.lines.size, max(word // self.lanes.size, 1)))
        elif inner and any(view.strides[inner] and not view.strides[inner - 1] for view in self.sweep.sources):
            self.lines = Side(inner - 1, math.gcd(dims[inner - 1], self.tuning.shared_lines))
        return self._plain_loops()

    def _transposing_loops(self) -> list[Loop]:
        """Arranges neighbouring work-items in a rectangle, so that both sides are accessed in long runs."""
        near, far = [], []
        for side, most in ((self.lanes, self.tuning.transposing_lanes), (self.lines, self.tuning.transposing_lines)):
            assert side.axis is not None
            axis, extent, step = self.loop(side.axis)
            count = min((d for d in range(1, 8 * most + 1) if not extent % d), key=lambda d: _misfit(d, most))
            near.append(Loop(axis, count, step))
            far.append(Loop(axis, extent // count, step * count))
        others = [loop for loop in self._plain_loops() if loop.axis not in (self.lanes.axis, self.lines.axis)]
        return [*near, *sorted(far, key=lambda loop: loop.extent), *others]


def _misfit(count: int, wanted: int) -> float:
    """How badly `count` neighbouring work-items stand in for `wanted`. Too few waste more bandwidth than too many."""
    return count / wanted if count >= wanted else (wanted / count) ** 2
