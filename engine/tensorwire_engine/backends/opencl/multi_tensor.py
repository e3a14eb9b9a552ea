"""Puts maps of one formula into one launch, as an optimizer's step over many small tensors needs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...compiler.sweep import Sweep
from .map import MapSkeleton
from .skeleton import GROUP, Recipe, define
from .tuning import Tuning

_MOST_BUFFERS = 127  # OpenCL promises 1,024 bytes of arguments, and the table is one more
_MOST_JOBS = 32  # keeps their tables inside the 64 KiB that it promises of constant memory


class _InPlaceMap(MapSkeleton):
    """A work-item loads its whole tile before it stores, so a destination may be the memory of a source."""

    pointer_qualifier = ""


def combined(sweeps: Sequence[Sweep], tuning: Tuning) -> Iterator[Recipe]:
    alike: dict[str, list[Recipe]] = {}
    in_buffers = replace(tuning, argument_bytes=0)
    for sweep in sweeps:
        recipe = _InPlaceMap(sweep, in_buffers).recipe()
        if recipe.groups * GROUP * _MOST_JOBS >= 2**31:  # a launch counts its work-items in 32 bits
            yield recipe
        else:
            alike.setdefault(recipe.prelude, []).append(recipe)
    for recipes in alike.values():
        if len(recipes) == 1:
            yield recipes[0]
        else:
            kernel = _JointKernel(recipes)
            for start in range(0, len(recipes), kernel.jobs):
                yield kernel.recipe(recipes[start : start + kernel.jobs])


class _JointKernel:
    """For recipes of one source. It always takes `jobs` of them, so that their number compiles nothing.

    Arguments are scarce, so a buffer is passed once: for all the jobs if they share it, as they do a learning rate, and
    for all the operands of a job that lie in it.
    """

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        pointers = recipes[0].pointers
        names, types = list(pointers), list(pointers.values())
        columns = list(zip(*(recipe.buffers for recipe in recipes), strict=True))
        self._shared = [place for place, column in enumerate(columns) if len(set(column)) == 1]
        firsts: dict[tuple[str, tuple[str, ...]], int] = {}
        origins = {
            place: firsts.setdefault((types[place], column), place)
            for place, column in enumerate(columns)
            if place not in self._shared
        }
        self._own = list(firsts.values())
        self.jobs = min((_MOST_BUFFERS - len(self._shared)) // max(len(self._own), 1), _MOST_JOBS)
        macros = {
            "JOBS": self.jobs,
            "EACH_JOB(DO)": " ".join(f"DO({job})" for job in range(self.jobs)),
            "SHARED_ARGUMENTS": " ".join(f"{types[place]}{names[place]}," for place in self._shared),
            "ARGUMENTS_OF(JOB)": " ".join(f"{types[place]}{names[place]}_##JOB," for place in self._own),
            "OWN_BUFFERS": " ".join(f"{types[place]}{names[place]} = {names[origins[place]]}_0;" for place in origins),
            "TAKE_BUFFERS_OF(JOB)": " ".join(f"{names[place]} = {names[origins[place]]}_##JOB;" for place in origins),
        }
        self._prelude = "".join(f"{define(name, value)}\n" for name, value in macros.items()) + recipes[0].prelude

    def recipe(self, recipes: Sequence[Recipe]) -> Recipe:
        first = recipes[0]
        spare = first._replace(groups=0, table=first.table[:0])
        padded = [*recipes, *[spare] * (self.jobs - len(recipes))]
        *first_groups, groups = itertools.accumulate((recipe.groups for recipe in padded), initial=0)
        *table_starts, _ = itertools.accumulate((len(recipe.table) for recipe in padded), initial=2 * self.jobs)
        directory = np.array([*first_groups, *table_starts], first.table.dtype)
        shared = [first.buffers[place] for place in self._shared]
        return first._replace(
            prelude=self._prelude,
            table=np.concatenate([directory, *(recipe.table for recipe in recipes)]),
            buffers=shared + [recipe.buffers[place] for recipe in padded for place in self._own],
            groups=groups,
            offsets=[
                offset._replace(word=start * first.table.itemsize // 8 + offset.word)
                for start, recipe in zip(table_starts, recipes, strict=False)
                for offset in recipe.offsets
            ],
        )
