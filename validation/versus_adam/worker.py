"""The job of one process: one side of one cell."""

import functools
from pathlib import Path

from validation.benchmark.timing import threads
from validation.versus_adam import search, training
from validation.versus_adam.data import Splits
from validation.versus_adam.tasks import TASKS, Cell


@functools.lru_cache(1)
def load(name: str, folder: Path) -> Splits:
    return TASKS[name].load(folder)


def tune(cell: Cell, side: str, folder: Path, results: Path) -> None:
    runs = search.read_runs(results)

    def get(key: search.Key) -> search.Record:
        if key not in runs:
            rate, seed = search.rate_at(key[-2]), key[-1]
            with threads(1):
                record = training.run(cell, load(cell.name, folder), side, rate, seed, cell.steps)
            runs[key] = search.append_run(results, key, record)
        return runs[key]

    search.tuned_runs(cell, side, get)
