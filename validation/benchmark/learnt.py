"""Features that a network has learnt, which are far worse conditioned than random ones."""

import itertools
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

import ulr_array as ulr
from ulr_array.datasets import load_dataset
from validation.benchmark import logistic, squared
from validation.benchmark.timing import SMOKE, Call, Comparison, Effort, race, table

CLASSES = 10
SAME_OBJECTIVE = 1e-6  # relative
SOLVERS = ("newton-cg", "newton-cholesky", "lbfgs")


def _objective(z: Any, labels: Any, ridge: float, weight: Any, bias: Any) -> float:
    weight = weight.astype(np.float64)
    scores = z.astype(np.float64) @ weight + bias
    losses = logsumexp(scores, axis=1) - scores[np.arange(len(z)), labels]
    return float(losses.mean() + ridge * np.sum(weight**2) / 2)


def logistic_regression(alpha: float, **options: Any) -> Any:
    """scikit-learn 1.10 takes `alpha`, and deprecates its inverse `C`."""
    has_alpha = "alpha" in LogisticRegression().get_params()
    return LogisticRegression(**({"alpha": alpha} if has_alpha else {"C": 1 / alpha}), **options)


def _sklearn(z: Any, labels: Any, ridge: float, solver: str, tolerance: float) -> tuple[Any, Any]:
    model = logistic_regression(ridge * len(z), solver=solver, tol=tolerance, max_iter=2000)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", ".*(line search|Line Search|ill-conditioned)")
        model.fit(z, labels)
    return model.coef_.T, model.intercept_


def _fastest_rival(z: Any, labels: Any, ridge: float, goal: float) -> tuple[str, Call]:
    """The solver, dtype and tolerance with which scikit-learn reaches `goal` soonest."""
    found: list[tuple[float, str, Call]] = []
    settings = list(itertools.product(SOLVERS, (z, z.astype(np.float64))))
    for solver, features in tqdm(settings, f"ridge {ridge:g}", leave=False, disable=None):
        for tolerance in np.logspace(-4, -8, 9):
            call = partial(_sklearn, features, labels, ridge, solver, tolerance)
            start = time.perf_counter()
            fitted = call()
            seconds = time.perf_counter() - start
            if any(seconds > rival[0] for rival in found):
                break  # a tighter tolerance would only take longer
            if _objective(z, labels, ridge, *fitted) <= goal:
                found.append((seconds, f"{solver}, {features.dtype}, tol={tolerance:.0e}", call))
                break
    return found[-1][1:]


def _fits(z: Any, labels: Any, ridge: float, effort: Effort) -> list[str]:
    ours = partial(ulr.fit_head, z, labels, ridge=ridge, loss="logistic", classes=CLASSES)
    objective, head = partial(_objective, z, labels, ridge), ours()
    least = objective(*_sklearn(z.astype(np.float64), labels, ridge, "newton-cholesky", 1e-10))
    name, rival = _fastest_rival(z, labels, ridge, least * (1 + SAME_OBJECTIVE))
    times = race({"theirs": rival, "ours": ours}, effort._replace(rounds=min(effort.rounds, 3)))
    return [
        f"{ridge:.2g}",
        name,
        f"{times['theirs'] / 1e3:.2f}",
        f"{times['ours'] / 1e3:.2f} ({times['theirs'] / times['ours']:.1f}×)",
        f"{objective(head.weight, head.bias) / least - 1:.0e}",
    ]


def _steps(z: Any, labels: Any, effort: Effort) -> Iterator[Comparison]:
    head = ulr.fit_head(z, labels, ridge=logistic.RIDGE, loss="logistic", classes=CLASSES)
    arrays = [z[:1024], labels[:1024], head.weight, head.bias]
    arrays.append(np.eye(CLASSES, dtype=np.float32)[labels[:1024]])
    tensors = [torch.from_numpy(np.ascontiguousarray(x)) for x in arrays]
    exact: dict[str, Call] = {"Autodiff": partial(squared.autodiff, tensors[0], tensors[4])}
    newton: dict[str, Call] = {"Dense autodiff": partial(logistic.autodiff, *tensors[:4])}
    for name, (x, y, weight, bias, one_hot) in (("torch", tensors), ("NumPy", arrays)):
        exact[name] = partial(ulr.reduced_objective, x, one_hot, squared.RIDGE)
        options: dict[str, Any] = {"classes": CLASSES, "previous": ulr.Head(weight, bias)}
        newton[name] = partial(
            ulr.reduced_objective,
            x,
            y,
            logistic.RIDGE,
            loss="logistic",
            prox=logistic.PROX,
            **options,
        )
    shape = (len(arrays[0]), z.shape[1], CLASSES)
    yield Comparison("Squared loss, learnt features", {shape: race(exact, effort)})
    yield Comparison("Logistic loss, learnt features", {shape: race(newton, effort)})


def run(effort: Effort, mnist: Path | None) -> Iterator[Comparison | str]:
    x, labels = load_dataset(mnist).train
    # Trained by the plain method, so that the features owe nothing to our solver.
    network, steps = (ulr.MLP([8]), 5) if effort is SMOKE else (ulr.MLP([256, 128]), 600)
    trained = ulr.train(
        network, x, labels, classes=CLASSES, loss="logistic", method="plain", steps=steps
    )
    z = trained.model.transform(x)
    yield from _steps(z, labels, effort)
    header = [
        "Ridge",
        "Fastest scikit-learn setting",
        "Its time, s",
        "`fit_head`, s",
        "Our excess objective",
    ]
    rows = [_fits(z, labels, 1e-1 if effort is SMOKE else logistic.RIDGE, effort)]
    yield table(
        f"Converged logistic fit, {len(z):,} rows of {z.shape[1]} learnt features", header, rows
    )
