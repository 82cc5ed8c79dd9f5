"""The learning-rate search and the seeds, with every run kept so that the work can resume."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from validation.versus_adam.tasks import Cell

SEEDS = (0, 1, 2)
# A rate is 10^(level/2).
_FIRST_LEVELS, _LEVELS = (-5, -4, -3), range(-14, 5)

Record = dict[str, Any]
Key = tuple[str, str, int, str, int, int]  # a cell, a side, a level and a seed
_KEY_NAMES = ("task", "loss", "batch", "side", "level", "seed")


def rate_at(level: int) -> float:
    return float(10 ** (level / 2))


def read_runs(path: Path) -> dict[Key, Record]:
    runs = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            record = json.loads(line)
        except ValueError:  # cut short by an interruption, so it is run again
            continue
        runs[tuple(record[name] for name in _KEY_NAMES)] = record
    return runs


def append_run(path: Path, key: Key, record: Record) -> Record:
    """Returns the record as it will be read back, so that a resumed search decides alike."""
    named = dict(zip(_KEY_NAMES, key, strict=True)) | record
    text = json.dumps(named, separators=(",", ":"))
    rounded: Record = json.loads(text, parse_float=lambda digits: float(f"{float(digits):.5g}"))
    unfinished = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a") as file:
        file.write("\n" * unfinished + json.dumps(rounded, separators=(",", ":")) + "\n")
    return rounded


def tuned_runs(cell: Cell, side: str, get: Callable[[Key], Record]) -> tuple[int, list[Record]]:
    """The best level on validation, searched outward until it is inside, and each seed's run."""

    def validation(level: int) -> float:
        loss = float(get((*cell, side, level, SEEDS[0]))["validation"])
        return loss if loss == loss else float("inf")

    losses = {level: validation(level) for level in _FIRST_LEVELS}
    while True:
        best = min(sorted(losses), key=losses.__getitem__)
        missing = [n for n in (best - 1, best + 1) if n not in losses and n in _LEVELS]
        if not missing:
            return best, [get((*cell, side, best, seed)) for seed in SEEDS]
        losses[missing[0]] = validation(missing[0])
