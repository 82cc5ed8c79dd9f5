"""Test error against the number of features, and over batch size and step, after one pass."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

import ulr_array as ulr
from ulr_array.datasets import load_dataset

WIDTHS = 2.0 ** np.arange(-4, 5)  # times √n
BATCHES, STEPS = (1, 8, 64, 512, 4096), (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1, 4, 16)


class Data(NamedTuple):
    train: tuple[Any, Any]
    test: tuple[Any, Any]
    by_auc: bool = False

    def error(self, width: int, **options: Any) -> float:
        """NaN if the steps diverge."""
        (x, labels), (test, wanted) = self.train, self.test
        try:
            run = ulr.train_sgd(
                ulr.RandomFeatures(width), x, labels, classes=int(labels.max()) + 1, **options
            )
        except FloatingPointError:
            return math.nan
        scores = run.model.predict(test)
        if self.by_auc:
            return float(1 - roc_auc_score(wanted, scores[:, 1] - scores[:, 0]))
        return float(np.mean(scores.argmax(axis=1) != wanted))


def _table(x: Any, labels: Any, by_auc: bool) -> Data:
    x, test, labels, wanted = train_test_split(
        x.astype(np.float32), labels.astype(int), test_size=0.2, random_state=0
    )
    scaler = StandardScaler().fit(x)
    return Data((scaler.transform(x), labels), (scaler.transform(test), wanted), by_auc)


def mnist(path: Path) -> Data:
    return Data(*load_dataset(path)[:2])


def protein(path: Path) -> Data:
    """Under 1% of the rows are positive, so it is scored by AUC."""
    frame = pandas.read_parquet(path).drop(columns=["EXAMPLE_ID", "BLOCK_ID"])
    labels = frame.pop("target")
    return _table(frame.to_numpy(), labels.to_numpy(), by_auc=True)


def susy(path: Path) -> Data:
    """A million training rows from the start of the CSV file, whose first column is the label."""
    table = pandas.read_csv(path, header=None, nrows=1_250_000, dtype=np.float32).to_numpy()
    return _table(table[:, 1:], table[:, 0], by_auc=False)


def run(data_sets: dict[str, Data], plots: Path) -> dict[str, list[float]]:
    """The recipe's error at each of `WIDTHS`."""
    figure = Figure(figsize=(10, 3.4 * len(data_sets)), layout="constrained")
    panels, found = figure.subplots(len(data_sets), 2, squeeze=False), {}
    for (name, data), (left, right) in zip(data_sets.items(), panels, strict=True):
        root, measure = (
            ulr.sgd_recipe(len(data.train[0])).width,
            "1 − AUC" if data.by_auc else "test error",
        )
        widths = [max(1, round(root * factor)) for factor in WIDTHS]
        found[name] = [
            data.error(m, step=1.0, intercept=False) for m in tqdm(widths, name, disable=None)
        ]
        left.semilogx(widths, found[name], marker="o", label="recipe: b = √n, γ = 1")
        left.semilogx(widths, [data.error(m) for m in widths], marker="o", label="default step")
        left.axvline(root, color="grey", linestyle=":", label="M = √n")
        left.set(title=name, xlabel="M", ylabel=measure, ylim=(0, None))
        left.legend()
        grid = np.array(
            [
                [data.error(root, step=step, batch_size=b, intercept=False) for step in STEPS]
                for b in tqdm(BATCHES, name, disable=None)
            ]
        )
        right.imshow(np.log(grid + 1e-4), cmap="YlOrRd", aspect="auto", alpha=0.7)
        for (row, column), error in np.ndenumerate(grid):
            text = "diverges" if math.isnan(error) else f"{error:.3f}"
            right.text(column, row, text, ha="center", va="center", fontsize=8)
        right.set_xticks(range(len(STEPS)), [f"{step:.2g}" for step in STEPS])
        right.set_yticks(range(len(BATCHES)), list(map(str, BATCHES)))
        right.set(title=f"{measure} at M = √n", xlabel="step γ", ylabel="batch size b")
    figure.savefig(plots / "random-features-real.png", dpi=80)
    return found
