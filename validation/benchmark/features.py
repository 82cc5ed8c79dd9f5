"""One pass of SGD on random features, against RBFSampler and SGDRegressor."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import make_pipeline

import ulr_array as ulr
from ulr_array.sklearn import RandomFeatureRegressor
from validation.benchmark.timing import SMOKE, Call, Effort, peak_megabytes, race, table

INPUTS, TEST_ROWS = 18, 10_000


def _data(rows: int, rng: np.random.Generator) -> tuple[Any, Any]:
    x = rng.standard_normal((rows, INPUTS), np.float32)
    signal = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + np.cos(x[:, 3:].mean(axis=1) * 3)
    return x, signal + 0.3 * rng.standard_normal(rows, np.float32)


def run(effort: Effort, mnist: Path | None) -> Iterator[str]:
    n, width = (2000, 20) if effort is SMOKE else (10**6, 1000)
    rng, gamma = np.random.default_rng(0), 1 / INPUTS
    (x, y), (test, wanted) = _data(n, rng), _data(TEST_ROWS, rng)
    sampler = RBFSampler(gamma=gamma, n_components=width, random_state=0)
    theirs = make_pipeline(sampler, SGDRegressor(max_iter=1, tol=None, random_state=0))

    def ours(*data: Any) -> ulr.Model:
        return ulr.train_sgd(ulr.RandomFeatures(width, gamma), *data).model

    rivals: dict[str, Call] = {
        "RBFSampler and SGDRegressor": partial(theirs.fit, x, y),
        "train_sgd": partial(ours, x, y),
        "RandomFeatureRegressor": partial(
            RandomFeatureRegressor(width, gamma=gamma, solver="sgd", max_iter=1).fit, x, y
        ),
    }
    cells = {
        name: [
            f"{np.mean((call().predict(test) - wanted) ** 2):.3f}",
            f"{peak_megabytes(call):.0f}",
        ]
        for name, call in rivals.items()
    }
    if torch.cuda.is_available():
        on_gpu = [torch.tensor(array, device="cuda") for array in (x, y, test, wanted)]
        rivals["train_sgd, torch CUDA"] = call = partial(ours, *on_gpu[:2])
        error = (call().predict(on_gpu[2]) - on_gpu[3]).square().mean()
        cells["train_sgd, torch CUDA"] = [f"{error:.3f}", ""]
    times = race(rivals, effort._replace(rounds=min(3, effort.rounds)))
    baseline = next(iter(times.values()))
    rows = [
        [name, f"{t / 1e3:.2f} ({baseline / t:.1f}×)", *cells[name]] for name, t in times.items()
    ]
    header = ["Method", "Time, s", "Test MSE", "MB beyond the data"]
    yield table(f"One pass over {n:,} × {INPUTS} float32 rows, M = {width:,}", header, rows)
