"""The learning-rate search and the seeds."""

from collections.abc import Callable
from pathlib import Path

from validation.ledger import Key, Ledger, Record
from validation.versus_adam.tasks import Cell

SEEDS = (0, 1, 2)
# A rate is 10^(level/2).
_FIRST_LEVELS, _LEVELS = (-5, -4, -3), range(-14, 5)

_KEY_NAMES = ("task", "loss", "batch", "side", "level", "seed")


def rate_at(level: int) -> float:
    return float(10 ** (level / 2))


def ledger(path: Path) -> Ledger:
    return Ledger(path, _KEY_NAMES)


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
