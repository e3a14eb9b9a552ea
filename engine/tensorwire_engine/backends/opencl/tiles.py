"""The tiles in which a product can be cut, what each costs, and the choice among them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

Loop = Literal["wgmma", "mma", "portable"]
"""The inner loop of a product."""

_LAUNCH_NS = 5200  # of the launch that adds the parts
_PARTIAL_SUM_NS = 0.002  # to write one and read it back
_MOST_PARTIAL_SUMS = 2**25


class Tile(NamedTuple):
    m: int
    n: int
    group: int
    """The work-items of a work-group."""
    resident: int
    """Work-groups that a compute unit should hold at once. It bounds their registers."""
    stages: int = 2
    overlap: bool = False
    """Whether one stage's products still run while the next one's start."""
    depth: int = 0
    """The length of a stage along k. On tensor cores it is 128 bytes."""
    teams: int = 1
    is_persistent: bool = False
    """Whether one work-group on each compute unit takes tile after tile: see kernels/persistent_product.cl."""

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.stages}{'p' * self.is_persistent}"


class Timing(NamedTuple):
    """A tile's nanoseconds for each stage of k and for all the rest: on a busy compute unit, and on an idle one."""

    step: float
    rest: float
    lone_step: float
    lone_rest: float


Table = Mapping[Loop, Mapping[Tile, Timing]]

PLAIN_TILE = Tile(64, 64, 256, 3, depth=16)

DEFAULT_TABLE: Table = {
    "wgmma": {
        Tile(128, 128, 384, 1, stages=6, is_persistent=True): Timing(300, 1560, 220, 9790),
        Tile(64, 128, 384, 1, stages=8, is_persistent=True): Timing(200, 800, 220, 8630),
        Tile(128, 256, 256, 1, stages=4, overlap=True): Timing(710, 3540, 320, 9820),
        Tile(128, 192, 256, 1, stages=5, overlap=True): Timing(540, 3140, 530, 8780),
        Tile(128, 128, 256, 2, stages=3): Timing(390, 1650, 480, 8130),
        Tile(128, 128, 128, 3, stages=2): Timing(430, 1310, 640, 8160),
        Tile(128, 64, 128, 4, stages=2): Timing(270, 710, 480, 7280),
        Tile(64, 128, 128, 3, stages=3): Timing(230, 770, 340, 7140),
        Tile(64, 64, 128, 2, stages=6, overlap=True): Timing(160, 650, 190, 6520),
        Tile(128, 32, 128, 5, stages=2): Timing(210, 480, 390, 7150),
    },
    "mma": {
        Tile(128, 128, 128, 2, stages=3): Timing(610, 1930, 730, 8000),
        Tile(128, 64, 128, 3, stages=3): Timing(350, 1030, 360, 7800),
        Tile(64, 64, 128, 3, stages=4): Timing(230, 950, 260, 7100),
        Tile(64, 64, 128, 3, stages=3): Timing(260, 950, 300, 7100),  # for 48 KiB of local memory; a guess at its times
    },
    "portable": {
        Tile(128, 128, 256, 2, depth=8): Timing(760, 2760, 870, 6600),
        Tile(128, 64, 256, 2, depth=16): Timing(805, 1700, 805, 7900),
        PLAIN_TILE: Timing(550, 680, 590, 4700),
        Tile(32, 32, 256, 4, depth=32, teams=4): Timing(375, 640, 380, 5900),
    },
}
"""The `wgmma` timings are a fit to 75 products of common models on an H200. The others were measured on an H100."""

CPU_TABLE: Table = {"portable": {PLAIN_TILE: DEFAULT_TABLE["portable"][PLAIN_TILE]}}
"""PoCL may take minutes to compile the other tiles."""


class Shape(NamedTuple):
    batches: int
    m: int
    n: int
    k: int

    def tiles(self, tile: Tile) -> int:
        return self.batches * -(-self.m // tile.m) * -(-self.n // tile.n)


def fastest(
    shape: Shape, timings: Mapping[Tile, Timing], units: int, fewest_parts: int, depth: int = 0
) -> tuple[Tile, int]:
    """A tile, and into how many parts to cut k. `depth` serves the tiles that have none."""
    sums = shape.batches * shape.m * shape.n

    def choices() -> Iterator[tuple[float, Tile, int]]:
        for tile, timing in timings.items():
            tiles, steps = shape.tiles(tile), -(-shape.k // (tile.depth or depth))
            to_fill = (load * units // tiles for load in {1, 2, tile.resident, 2 * tile.resident})
            for wanted in {fewest_parts, *(min(parts, _MOST_PARTIAL_SUMS // sums) for parts in (2, 3, 4, *to_fill))}:
                own_steps = -(-steps // max(wanted, fewest_parts))
                parts = -(-steps // own_steps)
                load = -(-tiles * parts // units)
                among_many = load * (own_steps * timing.step + timing.rest)
                time = max(among_many + timing.lone_rest - timing.rest, own_steps * timing.lone_step + timing.lone_rest)
                yield time + (parts > 1) * (_LAUNCH_NS + parts * sums * _PARTIAL_SUM_NS), tile, parts

    return min(choices())[1:]
