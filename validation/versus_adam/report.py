"""Medians over seeds, and the tables made from them."""

import math
from typing import Any, NamedTuple

import numpy as np

from validation.benchmark.timing import table
from validation.ledger import Key, Record
from validation.versus_adam import search
from validation.versus_adam.clock import Cost
from validation.versus_adam.tasks import Cell
from validation.versus_adam.training import SIDES


class Curves(NamedTuple):
    """Test losses, (seeds, checkpoints). NaN where there was no refit, and infinite once dead."""

    rate: float
    steps: Any
    standing: Any
    refitted: Any
    step_seconds: float

    @property
    def final(self) -> float:
        return float(np.median(self.refitted[:, -1]))

    @property
    def final_standing(self) -> float:
        return float(np.median(self.standing[:, -1]))

    @property
    def best_known(self) -> Any:
        """Refitted where that was done, and otherwise as it stands."""
        return np.where(np.isnan(self.refitted), self.standing, self.refitted)


class Outcome(NamedTuple):
    cell: Cell
    adam: Curves
    ulr: Curves
    refit_seconds: float

    @property
    def ratio(self) -> float:
        return self.ulr.final / self.adam.final

    @property
    def time_share(self) -> float:
        """ULR's time to reach Adam's final loss, over Adam's. Each ends with one refit."""
        reached = self.ulr.steps[np.median(self.ulr.best_known, axis=0) <= self.adam.final]
        ours = reached[0] * self.ulr.step_seconds if len(reached) else math.inf
        theirs = self.adam.steps[-1] * self.adam.step_seconds
        return float((ours + self.refit_seconds) / (theirs + self.refit_seconds))


def _curves(cell: Cell, side: str, runs: dict[Key, Record], cost: Cost) -> Curves:
    level, records = search.tuned_runs(cell, side, runs.__getitem__)
    steps = max((record["at"] for record in records), key=len)

    def losses(name: str) -> Any:
        rows = [record[name] + [math.inf] * (len(steps) - len(record[name])) for record in records]
        return np.array(rows, dtype=float)

    rate = search.rate_at(level)
    return Curves(rate, np.array(steps), losses("standing"), losses("refitted"), cost.step[side])


def outcome(cell: Cell, runs: dict[Key, Record], cost: Cost) -> Outcome:
    adam, ulr = (_curves(cell, side, runs, cost) for side in SIDES)
    return Outcome(cell, adam, ulr, cost.refit)


def _row(found: Outcome) -> list[str]:
    cell, adam, ulr, ratio = found.cell, found.adam, found.ulr, found.ratio
    gain = f"{1 / ratio:,.0f}" if ratio < 0.1 else f"{1 / ratio:.1f}"
    return [
        cell.title,
        str(cell.batch),
        *(f"{side.final:.3g} ({side.final_standing:.3g})" for side in (adam, ulr)),
        f"**{gain}× lower**" if ratio < 2 / 3 else f"{ratio - 1:+.1%}",
        f"{ulr.final_standing / ulr.final - 1:+.1%}",
        f"{adam.rate:.1g}, {ulr.rate:.1g}",
        f"{1e3 * adam.step_seconds:.1f}, {1e3 * ulr.step_seconds:.1f}",
        f"{found.time_share:.2f}" if math.isfinite(found.time_share) else "never",
    ]


def _goals(outcomes: list[Outcome]) -> list[str]:
    real = [found for found in outcomes if found.cell.task.real]
    level = sum(found.ratio <= 1.03 for found in outcomes)
    sooner = sum(found.time_share <= 0.5 for found in outcomes)
    ready = sum(found.ulr.final_standing <= 1.05 * found.ulr.final for found in real)
    return [
        f"- Within 3% of Adam or better: {level} of {len(outcomes)} cells.",
        f"- Adam's final loss in half of Adam's time: {sooner} of {len(outcomes)}.",
        f"- With no refit, within 5% of the refitted loss: {ready} of {len(real)} on real data.",
    ]


def tables(outcomes: list[Outcome]) -> str:
    header = ["Task", "Batch", "Adam", "ULR", "ULR against Adam", "ULR with no refit"]
    header += ["Rates", "ms a step", "Time to Adam's loss"]
    parts = []
    for title, held_out in (("Development tasks", False), ("Held-out tasks", True)):
        if group := [found for found in outcomes if found.cell.task.held_out == held_out]:
            parts.append("\n".join([table(title, header, list(map(_row, group))), *_goals(group)]))
    return "\n\n".join(parts)
