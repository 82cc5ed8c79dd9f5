"""Separable nonlinear least squares on NIST's problems: optimise only the nonlinear parameters.

    python -m examples.separable FOLDER      # NIST's .dat files

Each model is a sum of terms, and each term is a linear coefficient times a curve. The curves are
the features, and the coefficients the head.
"""

import itertools
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import cos, exp, pi, sin

import ulr_array as ulr


class Model(NamedTuple):
    """Parameters are numbered as NIST numbers them: b[1] is the first."""

    curves: Callable[[Any, Any], list[Any]]
    linear: list[int]
    swappable: tuple[list[int], ...] = ()  # terms of one form, whose order means nothing


def _waves(x: Any, *periods: Any) -> list[Any]:
    return [wave(2 * pi * x / period) for period in periods for wave in (cos, sin)]


_RISE = Model(lambda x, b: [-torch.expm1(-b[2] * x)], [1])
_PEAKS = Model(
    lambda x, b: [exp(-b[2] * x), *(exp(-(((x - b[i]) / b[i + 1]) ** 2)) for i in (4, 7))],
    [1, 3, 6],
    ([3, 4, 5], [6, 7, 8]),
)
_DECAYS = Model(
    lambda x, b: [exp(-b[i] * x) for i in (2, 4, 6)], [1, 3, 5], ([1, 2], [3, 4], [5, 6])
)
MODELS = {
    "Misra1a": _RISE,
    "BoxBOD": _RISE,
    "Gauss1": _PEAKS,
    "Gauss3": _PEAKS,
    "Lanczos2": _DECAYS,
    "Lanczos3": _DECAYS,
    "MGH17": Model(
        lambda x, b: [x**0, exp(-b[4] * x), exp(-b[5] * x)], [1, 2, 3], ([2, 4], [3, 5])
    ),
    "ENSO": Model(
        lambda x, b: [x**0, *_waves(x, 12, b[4], b[7])],
        [1, 2, 3, 5, 6, 8, 9],
        ([4, 5, 6], [7, 8, 9]),
    ),
}


def read(path: Path) -> tuple[Any, Any, Any]:
    """x, y, and as rows the two starts and the certified values, after an unused b[0]."""
    lines = path.read_text().splitlines()
    rows = [line.split()[2:5] for line in lines[:60] if re.match(r"\s*b\d+ =", line)]
    y, x = torch.from_numpy(np.loadtxt(lines[60:])).T
    return x, y, np.array([[1, 1, 1], *rows], dtype=float).T


def fit(model: Model, x: Any, y: Any, start: Any, reduced: bool) -> tuple[Any, int]:
    """The parameters that BFGS ends at, with no tolerance, and its count of evaluations."""
    free = [i for i in range(1, len(start)) if not (reduced and i in model.linear)]

    # BFGS's first step has a length of about 1. In these units it changes each by a tenth at most.
    units = start[free] / 10

    def evaluate(moved: Any) -> tuple[float, Any, Any]:
        b = torch.tensor(start)
        b[free] += torch.tensor(units * moved)
        features = torch.stack(model.curves(x, b.requires_grad_()), dim=1)
        found = b.detach().clone()
        if not features.square().sum().isfinite():
            return np.inf, np.zeros(len(free)), found.numpy()
        if reduced:
            out = ulr.reduced_objective(features.detach(), y, ridge=0, intercept=False)
            value, found[model.linear] = out.value, out.head.weight
            features.backward(out.grad)
        else:
            value = (features @ b[model.linear] - y).square().mean() / 2
            value.backward()
        return value.item(), units * b.grad.numpy()[free], found.numpy()

    # A trial step may make two curves coincide, or overflow. The line search rejects it.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        result = minimize(
            lambda at: evaluate(at)[:2], np.zeros(len(free)), jac=True, options={"gtol": 0}
        )
        return evaluate(result.x)[2], result.nfev


def certified_digits(model: Model, found: Any, certified: Any) -> float:
    """Of the worst parameter, in the best order of the terms."""
    errors, places = [], list(itertools.chain(*model.swappable))
    for terms in itertools.permutations(model.swappable):
        ordered = found.copy()
        ordered[places] = found[list(itertools.chain(*terms))]
        errors.append(np.abs(ordered / certified - 1).max())
    return float(np.clip(-np.log10(np.nan_to_num(min(errors), nan=1) + 1e-11), 0, None))


def main(folder: Path) -> dict[str, list[tuple[float, int]]]:
    """The digits and the evaluations from each start."""
    runs: dict[str, list[tuple[float, int]]] = {"reduced": [], "unreduced": []}
    for name, model in MODELS.items():
        x, y, (*starts, certified) = read(folder / f"{name}.dat")
        for number, start in enumerate(starts, 1):
            for side, results in runs.items():
                found, evaluations = fit(model, x, y, start, side == "reduced")
                results.append((certified_digits(model, found, certified), evaluations))
            last = (f"{side} {r[-1][0]:4.1f} digits in {r[-1][1]:4}" for side, r in runs.items())
            print(f"{name:8} start {number}:", "; ".join(last))
    for side, results in runs.items():
        digits, evaluations = np.array(results).T
        print(
            f"{side}: {np.sum(digits < 6)} short of 6 digits, {evaluations.sum():.0f} evaluations"
        )
    return runs


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m examples.separable FOLDER")
    main(Path(sys.argv[1]))
