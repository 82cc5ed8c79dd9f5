"""Leave-one-out over 41 ridges, against scikit-learn's RidgeCV."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeCV

import ulr_array as ulr
from validation.benchmark.timing import SMOKE, Call, Effort, race, table

RIDGES = 2.0 ** np.arange(-40, 1)


def run(effort: Effort, mnist: Path | None) -> Iterator[str]:
    m, d, k = (200, 8, 2) if effort is SMOKE else (60_000, 512, 10)
    rng, rows = np.random.default_rng(0), []
    for dtype in ("float32", "float64"):
        z = rng.standard_normal((m, d)).astype(dtype)
        y = (z @ rng.standard_normal((d, k)) / d**0.5 + rng.standard_normal((m, k))).astype(dtype)
        theirs = partial(RidgeCV(RIDGES * m).fit, z, y)
        ours = partial(ulr.select_ridge, z, y, ridges=RIDGES)
        if not np.isclose(-theirs().best_score_ * k / 2, ours().scores.min(), rtol=1e-4):
            raise AssertionError(f"select_ridge disagrees with RidgeCV in {dtype}")
        rivals: dict[str, Call] = {"RidgeCV": theirs, "select_ridge": ours}
        rivals["GCV"] = partial(
            lambda z, y: ulr.select_ridge(ulr.moments(z, y), ridges=RIDGES), z, y
        )
        baseline, *others = race(rivals, effort._replace(rounds=min(3, effort.rounds))).values()
        times = [f"{time / 1e3:.2f} ({baseline / time:.1f}×)" for time in others]
        rows.append([dtype, f"{baseline / 1e3:.2f}", *times])
    header = ["Input", "RidgeCV, s", "Leave-one-out, s", "Moments and GCV, s"]
    yield table(f"41 ridges at {(m, d, k)}, NumPy", header, rows)
