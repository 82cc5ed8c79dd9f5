"""The work of one cell: choose λ, tune each method on the first seed, then run the trials."""

import copy
import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from tqdm import tqdm

from validation.benchmark.timing import FULL, SMOKE, race, threads
from validation.ledger import Ledger, Record
from validation.paper import images, scoring
from validation.paper.cells import Cell
from validation.paper.search import Setting, best_setting, grid_of
from validation.paper.training import Start, Trainer, first_state

_NAMES = ("cell", "scale", "method", "kind", "run")


class Job(NamedTuple):
    size: str
    data: Path | None
    device: str
    results: Path
    threads: int | None
    changes: tuple[tuple[str, int], ...] = ()  # to the size's scale


class Outcome(NamedTuple):
    setting: Setting
    trials: list[Record]  # each has "loss" and "accuracy" at the scale's stops, and "skipped"


class Experiment:
    """Whatever the ledger already holds is not run again, and needs no data."""

    def __init__(self, cell: Cell, job: Job) -> None:
        changes: dict[str, Any] = dict(job.changes)
        self.cell, self.job, self.scale = cell, job, cell.scale(job.size)._replace(**changes)
        self._ledger = Ledger(job.results, _NAMES)
        self._starts: dict[int, Start] = {}

    @functools.cached_property
    def data(self) -> images.Splits:
        side, counts = self.scale.side, self.scale.images
        return images.load(self.cell.data, self.job.data, side, counts, self.job.device)

    def _key(self, method: str, kind: str, run: object = "") -> tuple[str, ...]:
        side, counts, batch, steps, _, evaluations, *_ = self.scale
        scale = "/".join(map(str, (side, *counts, batch, steps, evaluations)))
        return self.cell.name, scale, method, kind, str(run)

    @property
    def ridge(self) -> float:
        def choose() -> Record:
            self._starts[0] = first_state(self.cell, self.scale, self.data, 0, None)
            return {"exact": self._starts[0].ridge.hex()}

        return float.fromhex(self._ledger.get(self._key("", "ridge"), choose)["exact"])

    def _start(self, seed: int) -> Start:
        ridge = self.ridge
        if seed not in self._starts:
            self._starts[seed] = first_state(self.cell, self.scale, self.data, seed, ridge)
        return self._starts[seed]

    def _trainer(self, method: str, setting: Setting, seed: int) -> Trainer:
        given = grid_of(self.cell, method).values(setting)
        start, batch = self._start(seed), self.scale.batch
        return Trainer(self.cell, method, start, self.data.train, batch=batch, seed=seed, **given)

    def _train(self, method: str, setting: Setting, seed: int) -> tuple[list[nn.Module], int]:
        """The network at each stop after the first, up to any overflow; and the skipped solves."""
        trainer, networks = self._trainer(method, setting, seed), []
        title = f"{self.cell.name}, {method} at {setting}, seed {seed}"
        for step in tqdm(range(1, self.scale.steps + 1), title, leave=False, disable=None):
            trainer.step()
            if not trainer.is_finite():
                break
            if step in self.scale.stops:
                networks.append(copy.deepcopy(trainer.network))
                if trainer.method.keeps_refits and step < self.scale.steps:
                    trainer.refit()
        return networks, int(getattr(trainer.head, "skipped", 0))

    def _score(self, network: nn.Module | None, split: str) -> tuple[float, float]:
        if network is None:
            return math.inf, 0.0
        train, rows = scoring.rows_of(
            self.cell, network, self.data.train, getattr(self.data, split)
        )
        return scoring.score(self.cell, scoring.best_head(self.cell, train, self.ridge), rows)

    def outcome(self, method: str) -> Outcome:
        stops = len(self.scale.stops) - 1
        kept: dict[Setting, tuple[list[nn.Module], int]] = {}  # the best run is the first trial
        losses: dict[Setting, float] = {}

        def tune(setting: Setting) -> Record:
            networks, skipped = self._train(method, setting, 0)
            loss = self._score(networks[-1] if len(networks) == stops else None, "holdout")[0]
            if loss < min(losses.values(), default=math.inf):
                kept.clear()
                kept[setting] = networks, skipped
            return {"loss": loss}

        def loss_at(setting: Setting) -> float:
            key = self._key(method, "hold-out", setting)
            losses[setting] = self._ledger.get(key, lambda: tune(setting))["loss"]
            return losses[setting]

        def trial(seed: int) -> Record:
            networks, skipped = (seed == 0 and kept.get(best)) or self._train(method, best, seed)
            first = self._ledger.get(
                self._key("", "start", seed),
                lambda: {"score": self._score(self._start(seed).network, "test")},
            )
            later = [*networks, *[None] * (stops - len(networks))]
            loss, accuracy = zip(
                first["score"], *(self._score(x, "test") for x in later), strict=True
            )
            return {"loss": loss, "accuracy": accuracy, "skipped": skipped}

        best = best_setting(grid_of(self.cell, method), loss_at, self.scale.whole_grid)
        keys = [self._key(method, "test", (*best, seed)) for seed in range(self.scale.trials)]
        trials = [self._ledger.get(key, functools.partial(trial, n)) for n, key in enumerate(keys)]
        return Outcome(best, trials)

    def step_milliseconds(self, settings: dict[str, Setting]) -> dict[str, float]:
        """Runs share the machine, so their own clocks would mislead. This is timed apart."""

        def measure() -> Record:
            steps = {name: self._trainer(name, at, 0).step for name, at in settings.items()}
            with threads(self.job.threads):
                return {"ms": race(steps, SMOKE if self.job.size == "smoke" else FULL)}

        return dict(self._ledger.get(self._key("", "clock"), measure)["ms"])


def run_cell(cell: Cell, job: Job) -> None:
    experiment = Experiment(cell, job)
    with threads(job.threads):
        for method in cell.methods:
            experiment.outcome(method)
