"""Wiberg's matrix factorisation: in M ≈ U V, eliminate V and optimise U alone.

U is the features and V the head. With missing entries each column of M has its own rows, so it is
a task of its own, on the same features.
"""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

import ulr_array as ulr


def complete_fit(left: Any, matrix: Any) -> tuple[float, Any, Any]:
    """Half the squared error at the best right factor, its gradient in `left`, and that factor."""
    out = ulr.reduced_objective(left, matrix, ridge=0, intercept=False)
    return len(left) * float(out.value), len(left) * out.grad, out.head.weight


def partial_fit(left: Any, matrix: Any, ridge: float = 1e-12) -> tuple[float, Any, Any]:
    """The same, where NaN marks a missing entry."""
    seen = ~np.isnan(matrix.T)
    features = np.broadcast_to(left, (len(seen), *left.shape))
    out = ulr.reduced_objective(
        features, matrix.T, ridge, sample_weight=seen, task_axes=1, intercept=False
    )
    counts = seen.sum(axis=1)  # each task's value is a mean over its own rows
    return float(counts @ out.value), np.tensordot(counts, out.grad, 1), out.head.weight.T


def wiberg(matrix: Any, left: Any, solves: int) -> list[Any]:
    """L-BFGS on the reduced objective. Returns U V after each solve."""
    fit, products = partial_fit if np.isnan(matrix).any() else complete_fit, []

    def value_and_gradient(flat: Any) -> tuple[float, Any]:
        value, gradient, right = fit(flat.reshape(left.shape), matrix)
        products.append(flat.reshape(left.shape) @ right)
        return value, gradient.ravel()

    options = {"maxfun": solves, "ftol": 1e-15, "gtol": 1e-9, "maxcor": 30}
    minimize(value_and_gradient, left.ravel(), jac=True, method="L-BFGS-B", options=options)
    return products[:solves]


def alternating_least_squares(matrix: Any, left: Any, solves: int) -> list[Any]:
    products = []
    for _ in range(solves // 2):
        right = partial_fit(left, matrix)[2]
        products.append(left @ right)
        left = partial_fit(right.T, matrix.T)[2].T
        products.append(left @ right)
    return products


def planted(rng: np.random.Generator, rank: int, share: float) -> tuple[Any, Any]:
    """A 40 × 60 matrix, and a copy that shows this share of it, and enough of each line."""
    truth = rng.normal(size=(40, rank)) @ rng.normal(size=(rank, 60))
    draws = rng.uniform(size=truth.shape)
    places = np.minimum(*(draws.argsort(axis).argsort(axis) for axis in (0, 1)))
    return truth, np.where((draws < share) | (places < 2 * rank), truth, np.nan)


def excess_over_svd(rng: np.random.Generator, rank: int) -> float:
    """How far, relatively, the squared error for a complete matrix ends above the least."""
    matrix = rng.normal(size=(40, 60)) * 0.9 ** np.arange(60)
    product = wiberg(matrix, rng.normal(size=(40, rank)), 500)[-1]
    return float(
        np.sum((product - matrix) ** 2) / np.sum(np.linalg.svdvals(matrix)[rank:] ** 2) - 1
    )


def recovery_errors(seed: int, share: float, solves: int) -> dict[str, Any]:
    """Each method's relative error in the whole matrix after each solve, from the same start."""
    truth, matrix = planted(np.random.default_rng(seed), 3, share)
    start = np.linalg.svd(np.nan_to_num(matrix))[0][:, :3] * 40**0.5
    runs = {"Wiberg": wiberg, "ALS": alternating_least_squares}
    return {
        name: np.linalg.norm(run(matrix, start, solves) - truth, axis=(1, 2))
        / np.linalg.norm(truth)
        for name, run in runs.items()
    }


def main(trials: int = 10, solves: int = 400, plot: Path = Path("ulr-output/wiberg.png")) -> None:
    print(f"Complete data: {excess_over_svd(np.random.default_rng(0), 5):.0e} above the SVD")
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, share in zip(figure.subplots(1, 2, sharey=True), (0.5, 0.25), strict=True):
        runs = [recovery_errors(seed, share, solves) for seed in range(trials)]
        for index, name in enumerate(runs[0]):
            needed = [1 + np.argmax(run[name] < 1e-6) for run in runs if run[name][-1] < 1e-6]
            typical = f", in a median of {np.median(needed):.0f} solves" if needed else ""
            print(f"{share:.0%} seen: {name} recovers {len(needed)} of {trials}{typical}")
            lines = [axes.semilogy(run[name], f"C{index}", linewidth=0.8)[0] for run in runs]
            lines[0].set_label(name)
        axes.set(title=f"Rank 3, {share:.0%} seen", xlabel="solves", ylabel="relative error")
        axes.legend()
    plot.parent.mkdir(exist_ok=True)
    figure.savefig(plot, dpi=72)


if __name__ == "__main__":
    main()
