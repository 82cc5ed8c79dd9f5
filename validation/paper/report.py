"""The paper's figures beside ours, as Markdown tables."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from validation.benchmark.timing import table
from validation.ledger import Record
from validation.paper.cells import Cell, Scale
from validation.paper.protocol import Outcome
from validation.paper.search import grid_of

# The fall in final test loss from SGO to ULR-SGO, in per cent. The text gives the ends of each
# loss's range; the other cells lie between them.
_REPORTED = {
    "mnist-128-squared": (44, 44),
    "cifar-128-squared": (9, 9),
    "mnist-8-logistic": (47, 47),
    "mnist-128-logistic": (2, 2),
}
_RANGES = {"squared": (9, 44), "logistic": (2, 47)}
_SLOWER_IN_THE_PAPER = "mnist-128-logistic"
_LEGEND = (
    "Each entry is the mean final test loss and accuracy, with the exponents of the tuned step and "
    "κ in brackets. † marks a step at the edge of its grid."
)


class Result(NamedTuple):
    cell: Cell
    scale: Scale
    ridge: float
    outcomes: dict[str, Outcome]
    milliseconds: dict[str, float]  # of a step

    def losses(self, method: str) -> Any:
        """(trials, stops)."""
        return np.array([trial["loss"] for trial in self.outcomes[method].trials])

    def seconds(self, method: str) -> Any:
        return np.array(self.scale.stops) * self.milliseconds[method] / 1e3

    def at_equal_time(self, *methods: str) -> list[Any]:
        """Each trial's loss when the quickest of these methods ends, by interpolation."""
        end = min(self.seconds(method)[-1] for method in methods)
        return [
            np.array([np.interp(end, self.seconds(method), x) for x in self.losses(method)])
            for method in methods
        ]

    @property
    def name(self) -> str:
        return f"{self.cell.title}, {self.cell.loss}"


class Fall(NamedTuple):
    """In per cent of the baseline's mean, with the half-width of a 90% interval."""

    mean: float
    margin: float

    @staticmethod
    def between(baseline: Any, other: Any) -> "Fall":
        """The trials are paired, since a seed fixes the first network and the batches."""
        with np.errstate(invalid="ignore"):  # a run that overflowed has an infinite loss
            falls = 100 * (baseline - other) / baseline.mean()
            error = falls.std(ddof=1) / math.sqrt(len(falls))
        return Fall(float(falls.mean()), float(stats.t.ppf(0.95, len(falls) - 1) * error))

    def __str__(self) -> str:
        return f"{self.mean:.1f} ± {self.margin:.1f}%".replace("-", "−")

    def verdict(self, least_claimed: float = 0) -> str:
        if self.mean - self.margin > 0:
            return "Yes" if self.mean + self.margin >= least_claimed else "Yes, but by less"
        if self.mean + self.margin < 0:
            return "No: it is higher"
        return "No: level" if self.mean + self.margin < least_claimed else "Undecided"


def _by_iteration(results: list[Result]) -> str:
    rows = []
    for result in results:
        low, high = _REPORTED.get(result.cell.name, _RANGES[result.cell.loss])
        fall = Fall.between(*(result.losses(method)[:, -1] for method in ("SGO", "ULR-SGO")))
        claimed = f"{low}%" if low == high else f"{low}–{high}%"
        stronger = Fall.between(*(result.losses(m)[:, -1] for m in ("SGO-refit", "ULR-SGO")))
        rows.append([result.name, claimed, str(fall), fall.verdict(low), str(stronger)])
    header = ["Network and loss", "The paper's fall", "Ours", "Is ULR-SGO lower?", "From SGO-refit"]
    return table("Figures 2 and 3: final test loss, ULR-SGO against SGO", header, rows)


def _by_the_clock(results: list[Result]) -> str:
    rows = []
    for result in results:
        fall, times = Fall.between(*result.at_equal_time("SGO", "ULR-SGO")), result.milliseconds
        claimed = "higher" if result.cell.name == _SLOWER_IN_THE_PAPER else "lower"
        cost = f"{times['ULR-SGO'] / times['SGO']:.2f}×"
        rows.append([result.name, claimed, cost, str(fall), fall.verdict()])
    header = ["Network and loss", "In the paper", "A step costs", "Our fall", "Is ULR-SGO lower?"]
    return table("Figure 4: test loss at equal time", header, rows)


def _ordinary(result: Result) -> str:
    pairs = [("ULR-SGO", "SGO"), ("ULR-Adam", "Adam"), ("Adam", "SGO"), ("ULR-Adam", "ULR-SGO")]
    pairs += [("ULR-SGO", "SGO-random"), ("ULR-Adam", "Adam-random")]
    rows = []
    for method, baseline in pairs:
        fall = Fall.between(result.losses(baseline)[:, -1], result.losses(method)[:, -1])
        rows.append([f"{method} against {baseline}", str(fall), fall.verdict()])
    return table("Figure 5: the ordinary LeNet-5", ["Pair", "Our fall", "Is it lower?"], rows)


def _every_method(results: list[Result], title: str) -> str:
    methods = list(results[0].outcomes)

    def entry(result: Result, method: str) -> str:
        final, (setting, trials) = result.losses(method)[:, -1], result.outcomes[method]
        best = min(result.losses(other)[:, -1].mean() for other in result.outcomes)
        loss = f"**{final.mean():.4f}**" if final.mean() == best else f"{final.mean():.4f}"
        accuracy = np.mean([trial["accuracy"][-1] for trial in trials])
        axis = grid_of(result.cell, method).axes[0]
        edge = "†" * (setting[0] in (axis[0], axis[-1]))
        skipped = sum(trial["skipped"] for trial in trials)
        exponents = ", ".join(map(str, setting)).replace("-", "−")
        return f"{loss}, {accuracy:.1%} ({exponents}{edge})" + f", {skipped} skipped" * (
            skipped > 0
        )

    rows = [
        [r.name, f"{math.log2(r.ridge):.0f}".replace("-", "−"), *(entry(r, m) for m in methods)]
        for r in results
    ]
    return table(title, ["Network and loss", "log₂ λ", *methods], rows)


def tables(results: list[Result], paths: dict[str, Record]) -> str:
    kernels = [result for result in results if result.cell.filters]
    arrivals = [[name, f"{p['arrival']:.0f}", str(p["exponent"])] for name, p in paths.items()]
    parts = [table("Figure 1: two variables", ["Method", "Steps to 1%", "log₂ step"], arrivals)]
    if kernels:
        parts += [_by_iteration(kernels), _by_the_clock(kernels)]
        parts.append(_every_method(kernels, "Every method on the kernel networks"))
    for result in results:
        if not result.cell.filters:
            parts += [_ordinary(result), _every_method([result], "Every method on LeNet-5")]
    return "\n".join([*parts, _LEGEND])
