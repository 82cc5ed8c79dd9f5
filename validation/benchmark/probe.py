"""A linear probe, against scikit-learn's cross-validated logistic regression. Each runs once."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss

import ulr_array as ulr
from validation.benchmark.timing import SMOKE, Call, Effort, table


def embeddings(n: int, d: int, k: int) -> tuple[Any, Any]:
    """Overlapping classes, in features whose variances fall as 1/rank, as a network's do."""
    rng = np.random.default_rng(7)
    mixing = np.linalg.qr(rng.normal(size=(d, d)))[0] * np.arange(1, d + 1)[:, None] ** -0.5
    centres, labels = rng.normal(size=(k, d)) * 4 / d**0.5, rng.integers(k, size=n)
    spread = rng.uniform(0.7, 1.3, size=(n, 1)) * rng.standard_normal((n, d), np.float32)
    return (centres[labels] + spread).astype("f4") @ (4 * mixing).astype("f4") + 0.3, labels


def run(effort: Effort, mnist: Path | None) -> Iterator[str]:
    n, d, k = (300, 8, 3) if effort is SMOKE else (50_000, 768, 100)
    (z, test_z), (y, test_y) = (np.split(x, [n]) for x in embeddings(2 * n, d, k))
    batches = [(z[i : i + 256], y[i : i + 256]) for i in range(0, n, 256)]

    def theirs() -> Any:
        with warnings.catch_warnings(action="ignore"):  # of its defaults, and of its step limit
            return LogisticRegressionCV().fit(z, y).decision_function

    rivals: dict[str, Call] = {
        "`LogisticRegressionCV`": theirs,
        "`linear_probe`": lambda: ulr.linear_probe(np.asarray, batches).head.predict,
        "`linear_probe`, squared loss": lambda: (
            ulr.linear_probe(np.asarray, batches, loss="squared").head.predict
        ),
    }
    rows, times = [], []
    for name, fit in rivals.items():
        began = time.perf_counter()
        predict = fit()
        times.append(time.perf_counter() - began)
        scores = predict(test_z).astype(float)
        loss = "" if "squared" in name else f"{log_loss(test_y, softmax(scores, axis=1)):.3f}"
        accuracy = np.mean(scores.argmax(1) == test_y)
        rows.append(
            [name, f"{times[-1]:.1f} ({times[0] / times[-1]:.0f}×)", f"{accuracy:.2%}", loss]
        )
    yield table(
        f"A linear probe at {(n, d, k)}", ["", "Seconds", "Test accuracy", "Test loss"], rows
    )
