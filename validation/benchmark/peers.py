"""`fit_head` for the squared loss, against scikit-learn's `Ridge` and himalaya."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from himalaya.backend import set_backend
from himalaya.kernel_ridge import KernelRidge
from himalaya.ridge import Ridge as HimalayaRidge
from sklearn.linear_model import Ridge
from tqdm import tqdm

import ulr_array as ulr
from validation.benchmark.squared import CPU_SHAPES, RIDGE, SMOKE_SHAPES, problem
from validation.benchmark.timing import SMOKE, Call, Comparison, Effort, Shape, race


def _himalaya(backend: str, z: Any, y: Any) -> Any:
    """With few rows its kernel form is the faster."""
    set_backend(backend)
    kind = KernelRidge if z.shape[0] <= z.shape[1] else HimalayaRidge
    return kind(alpha=RIDGE * len(z), fit_intercept=True).fit(z, y)


def _times(shape: Shape, effort: Effort) -> dict[str, float]:
    z, y = problem(shape, "numpy")
    rivals: dict[str, Call] = {
        "`Ridge`": partial(Ridge(alpha=RIDGE * len(z)).fit, z, y),
        "himalaya on NumPy": partial(_himalaya, "numpy", z, y),
        "himalaya on torch": partial(_himalaya, "torch", *problem(shape, "torch")),
        "`fit_head`": partial(ulr.fit_head, z, y, ridge=RIDGE),
    }
    expected = rivals["`fit_head`"]().predict(z)
    for name, fit in rivals.items():
        if np.linalg.norm(np.asarray(fit().predict(z)) - expected) > 1e-2 * np.linalg.norm(
            expected
        ):
            raise AssertionError(f"{name} disagrees with fit_head at {shape}")
    return race(rivals, effort._replace(rounds=min(effort.rounds, 3)))


def run(effort: Effort, mnist: Path | None) -> Iterator[Comparison]:
    shapes = SMOKE_SHAPES if effort is SMOKE else CPU_SHAPES
    progress = tqdm(shapes, "peers", leave=False, disable=None)
    yield Comparison("Fitting a ridge head, CPU", {s: _times(s, effort) for s in progress})
