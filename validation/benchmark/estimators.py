"""The estimators' defaults against scikit-learn's MLPs, of the same width and behind a scaler."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm import trange

from ulr_array.datasets import load_dataset
from ulr_array.sklearn import ULRClassifier, ULRRegressor
from validation.benchmark.timing import SMOKE, Effort, table
from validation.versus_adam.data import california_table


def data_sets(mnist: Path | None) -> Iterator[tuple[str, Any]]:
    """Training inputs, test inputs, training targets and test targets."""
    yield "digits", train_test_split(*load_digits(return_X_y=True), random_state=0)
    if mnist is not None:
        if (mnist.parent / "california_housing.csv.gz").exists():
            columns, prices = california_table(mnist.parent)
            yield (
                "California",
                train_test_split(np.column_stack(list(columns.values())), prices, random_state=0),
            )
        (x, y), (test, wanted) = load_dataset(mnist)[:2]
        yield "MNIST", (x, test, y, wanted)


def _fit(estimator: Any, x: Any, test: Any, y: Any, wanted: Any) -> tuple[float, float]:
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(x, y)
    return time.perf_counter() - start, estimator.score(test, wanted)


def run(effort: Effort, mnist: Path | None) -> Iterator[str]:
    rows = []
    for name, split in data_sets(mnist):
        is_regression = split[2].dtype.kind == "f"
        mlp, ours = (
            (MLPRegressor, ULRRegressor) if is_regression else (MLPClassifier, ULRClassifier)
        )
        found = []
        for seed in trange(min(3, effort.rounds), desc=name, leave=False, disable=None):
            options: dict[str, Any] = {"random_state": seed} | (
                {"max_iter": 1} if effort is SMOKE else {}
            )
            theirs = make_pipeline(StandardScaler(), mlp(**options))
            found.append([*_fit(theirs, *split), *_fit(ours(**options), *split)])
        slow, their_score, fast, score = np.median(found, axis=0)
        times = [f"{slow:.2f}", f"{fast:.2f} ({slow / fast:.1f}×)"]
        rows.append([name, f"{their_score:.4f}", f"{score:.4f}", *times])
    header = ["Data", "MLP, score", "ULR, score", "MLP, s", "ULR, s"]
    yield table("Estimators with their defaults", header, rows)
