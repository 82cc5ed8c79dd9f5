"""What a step and a refit cost, measured with nothing else running.

Runs share the machine, so their own clocks would mislead. A run's time is its steps at this cost.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from validation.benchmark.timing import threads
from validation.versus_adam.data import Splits
from validation.versus_adam.tasks import Cell
from validation.versus_adam.training import SIDES, Trainer

_RATE, _ROUNDS = 10**-2.5, 5


class Cost(NamedTuple):
    step: dict[str, float]  # mean seconds, by side
    refit: float


def _measure(cell: Cell, data: Splits) -> Cost:
    """The sides take turns through the first eighth of a run."""
    trainers = {side: Trainer(cell, data, side, _RATE, 0, cell.steps) for side in SIDES}
    count = max(1, cell.steps // (8 * _ROUNDS))
    times: dict[str, list[float]] = {side: [] for side in SIDES}
    for _ in range(_ROUNDS):
        for side, trainer in trainers.items():
            start = time.perf_counter()
            for _ in range(count):
                trainer.step()
            times[side].append((time.perf_counter() - start) / count)
    start = time.perf_counter()
    trainers["adam"].refit()
    refit = time.perf_counter() - start
    return Cost({side: sorted(each)[_ROUNDS // 2] for side, each in times.items()}, refit)


def costs(cells: list[Cell], load: Callable[[str], Splits], path: Path) -> dict[Cell, Cost]:
    """On one thread. They are kept in `path`, and measured only if they are not there."""
    names = {cell: " ".join(map(str, cell)) for cell in cells}
    kept = json.loads(path.read_text()) if path.exists() else {}
    with threads(1):
        for cell in tqdm([cell for cell in cells if names[cell] not in kept], "Timing"):
            kept[names[cell]] = _measure(cell, load(cell.name))
            path.write_text(json.dumps(kept) + "\n")
    return {cell: Cost(*kept[names[cell]]) for cell in cells}
