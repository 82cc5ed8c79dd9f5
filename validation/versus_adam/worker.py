"""The job of one process: one side of one cell."""

import functools
from pathlib import Path

from validation.benchmark.timing import threads
from validation.ledger import Record
from validation.versus_adam import search, training
from validation.versus_adam.data import Splits
from validation.versus_adam.tasks import TASKS, Cell


@functools.lru_cache(1)
def load(name: str, folder: Path) -> Splits:
    return TASKS[name].load(folder)


def tune(cell: Cell, side: str, folder: Path, results: Path) -> None:
    ledger = search.ledger(results)

    def run(level: int, seed: int) -> Record:
        data, rate = load(cell.name, folder), search.rate_at(level)
        with threads(1):
            return training.run(cell, data, side, rate, seed, cell.steps)

    search.tuned_runs(cell, side, lambda key: ledger.get(key, lambda: run(*key[-2:])))
