"""Excess risk against n, where the best predictor is known.

Inputs are drawn from a fixed set of points, so risks are exact sums, and the kernel's eigenvalues
λ_j and eigenfunctions φ_j are known. The target is Σ c_j λ_j^r φ_j, plus bounded noise. The c_j²
put equal weight in each octave of λ. With r = ½ the target is only just in the kernel's space,
which is what the theorem assumes. With r = 1 it is smoother.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import ulr_array as ulr
import ulr_reference

POINTS, INPUTS, GAMMA, NOISE = 1000, 3, 0.25, 0.5


def _recipe(n: int, mini_batch: bool) -> dict[str, Any]:
    return ulr.sgd_recipe(n, mini_batch=mini_batch)._asdict()


def _larger_batches(n: int) -> dict[str, Any]:
    """Balances γ/b against a bias of (γT)⁻², for an excess risk of n^(−2/3)."""
    b = round(n ** (2 / 3))
    return _recipe(n, True) | {"batch_size": b, "steps": math.ceil(n / b)}


CURVES: dict[str, tuple[float, Callable[[int], dict[str, Any]]]] = {
    "b = √n, γ = 1": (0.5, lambda n: _recipe(n, True)),
    "b = 1, γ = 1/√n": (0.5, lambda n: _recipe(n, False)),
    "b = 1, γ = 1/√t": (0.5, lambda n: _recipe(n, False) | {"step": 1.0, "decay": 0.5}),
    "b = n^(2/3), γ = 1": (0.5, _larger_batches),
    "b = n^(2/3), γ = 1, smoother": (1.0, _larger_batches),
}


def _target(points: Any, smoothness: float) -> Any:
    values, vectors = np.linalg.eigh(ulr_reference.gaussian_kernel(points, points, GAMMA) / POINTS)
    values, vectors = values[values > 1e-6], vectors[:, values > 1e-6]
    octaves = np.gradient(np.log2(values))
    target = vectors @ (np.sqrt(octaves) * values**smoothness)
    return target / np.sqrt(np.mean(target**2))


def _excess_risk(points: Any, target: Any, n: int, seed: int, width: int, **options: Any) -> float:
    rng = np.random.default_rng([n, seed])
    rows = rng.integers(POINTS, size=n)
    x, y = points[rows], target[rows] + NOISE * rng.choice([-1, 1], n)
    features = ulr.RandomFeatures(width, GAMMA)
    options |= {"intercept": False, "shuffle": False, "seed": int(rng.integers(2**32))}
    run = ulr.train_sgd(features, x.astype(np.float32), y, **options)
    return float(np.mean((run.model.predict(points) - target) ** 2))


def run(sizes: list[int], plots: Path) -> dict[str, float]:
    """The fitted slope of each curve."""
    points, slopes = np.random.default_rng(0).normal(size=(POINTS, INPUTS)), {}
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, (smoothness, settings) in tqdm(CURVES.items(), "Rates", disable=None):
        target, risks = _target(points, smoothness), []
        for n in sizes:
            seeds = range(8 if n < 10**5 else 4 if n < 10**6 else 2)
            risks.append(
                np.mean([_excess_risk(points, target, n, s, **settings(n)) for s in seeds])
            )
        slopes[name] = float(np.polyfit(np.log(sizes), np.log(risks), 1)[0])
        axes.loglog(sizes, risks, marker="o", label=f"{name}: slope {slopes[name]:.2f}")
    axes.set(xlabel="n", ylabel="excess risk", title="One pass, M = √n")
    axes.legend()
    figure.savefig(plots / "random-features-rates.png", dpi=80)
    return slopes
