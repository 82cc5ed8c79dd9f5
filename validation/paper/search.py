"""Tuning on the hold-out, by one rule for every method."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from validation.paper.cells import METHODS, Cell

Setting = tuple[int, ...]  # the step's exponent, then κ's if the method has one


class Grid(NamedTuple):
    base: int
    axes: tuple[range, ...]
    first: Setting

    def values(self, setting: Setting) -> dict[str, float]:
        rate, *prox = (float(self.base) ** exponent for exponent in setting)
        return {"rate": rate, "prox": prox[0] if prox else 0.0}


def grid_of(cell: Cell, method: str) -> Grid:
    """The paper's ranges. Adam's is as wide, and lower, as it moves each entry by its rate."""
    head, adam, *_ = METHODS[method]
    if not cell.filters:
        return Grid(10, (range(-4, 3),), (-2 if adam else 0,))
    if adam:
        return Grid(2, (range(-11, -2),), (-5 if cell.filters == 8 else -7,))
    if head == "paper" and cell.loss != "squared":
        return Grid(2, (range(-10, -1), range(-7, -1)), (-4, -7))
    return Grid(2, (range(-10, -1),), (-4,))


def best_setting(grid: Grid, loss_at: Callable[[Setting], float], whole_grid: bool) -> Setting:
    """Short of the whole grid, walk downhill to a setting that beats all its neighbours."""
    losses: dict[Setting, float] = {}
    pending = list(itertools.product(*grid.axes)) if whole_grid else [grid.first]
    while pending:
        loss = loss_at(pending[0])
        losses[pending[0]] = math.inf if math.isnan(loss) else loss
        # Ties go to the smaller step, which leads out of a region where every run diverges.
        best = min(sorted(losses), key=losses.__getitem__)
        neighbours = [
            (*best[:axis], best[axis] + move, *best[axis + 1 :])
            for axis, exponents in enumerate(grid.axes)
            for move in (-1, 1)
            if best[axis] + move in exponents
        ]
        pending = [x for x in (pending if whole_grid else neighbours) if x not in losses]
    return best
