"""A ridge for each of many targets, against himalaya's RidgeCV."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from himalaya.backend import set_backend
from himalaya.ridge import RidgeCV

import ulr_array as ulr
from validation.benchmark.timing import SMOKE, Call, Effort, peak_megabytes, race, table

RIDGES = np.logspace(-4, 2, 13)


def run(effort: Effort, mnist: Path | None) -> Iterator[str]:
    m, d, k = (100, 8, 20) if effort is SMOKE else (2000, 300, 10_000)
    set_backend("numpy")  # it is global, and another suite leaves it on torch
    rng = np.random.default_rng(0)
    z = (rng.standard_normal((2 * m, d)) * np.arange(1, d + 1) ** -0.5).astype("f4")
    signal = z @ (rng.standard_normal((d, k)) * np.logspace(-1.5, 0.5, k)).astype("f4")
    y, truth = signal[:m] + rng.standard_normal((m, k), np.float32), signal[m:]
    z, test = z[:m], z[m:]

    def theirs() -> Any:
        batches = {"n_targets_batch": 1000, "n_targets_batch_refit": 1000}
        return RidgeCV(0.8 * m * RIDGES, fit_intercept=True, solver_params=batches).fit(z, y)

    select = partial(ulr.select_ridge, ridges=RIDGES, per_target=True)
    rivals: dict[str, Call] = {
        "himalaya, five folds": theirs,
        "`select_ridge`, leave-one-out": lambda: select(z, y).head,
        "`select_ridge`, from moments": lambda: select(ulr.moments(z, y)).head,
    }
    times = race(rivals, effort._replace(rounds=min(3, effort.rounds)))
    rows = [
        [
            name,
            f"{times[name] / 1e3:.2f} ({next(iter(times.values())) / times[name]:.1f}×)",
            f"{peak_megabytes(fit):.0f}",
            f"{np.mean((fit().predict(test) - truth) ** 2):.4f}",
        ]
        for name, fit in rivals.items()
    ]
    header = ["", "Seconds", "Peak MB", "Squared error against the truth"]
    yield table(f"A ridge for each target at {(m, d, k)}, NumPy", header, rows)
