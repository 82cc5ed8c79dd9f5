"""The bounds beside what happens, on features tanh(xθ) of real images."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm, trange

import ulr_array as ulr
from ulr_array import bounds
from ulr_array.datasets import load_dataset
from ulr_array.diagnostics import measure_batch_sizes, plot_batch_sizes

WIDTH, MOST_ROWS, RIDGE, BATCH = 32, 10_000, 2.0**-6, 128


class Problem:
    """Inputs of unit length, for which r = √d, ℓ = 1 and the Jacobian's constant is 4/√27."""

    def __init__(self, path: Path) -> None:
        data = load_dataset(path)
        x, self.labels = (array[:MOST_ROWS] for array in data.train)
        self.x, self.classes = x / np.linalg.norm(x, axis=1, keepdims=True), len(data.labels or ())
        self.x = self.x.astype(float)
        self.theta = np.random.default_rng(0).normal(scale=8, size=(x.shape[1], WIDTH))

    def given(self, ridge: float) -> bounds.Assumptions:
        constants = {"radius": WIDTH**0.5, "lipschitz": 1.0, "jacobian_lipschitz": 4 / 27**0.5}
        return bounds.Assumptions(rows=len(self.x), classes=self.classes, ridge=ridge, **constants)

    def solve(self, theta: Any, ridge: float, rows: Any = slice(None)) -> tuple[float, Any]:
        z = np.tanh(self.x[rows] @ theta)
        out = ulr.reduced_objective(z, self.labels[rows], ridge, classes=self.classes)
        return float(out.value), self.x[rows].T @ (out.grad * (1 - z * z))

    def measure(self, ridge: float, sizes: list[int], trials: int) -> Any:
        z = np.tanh(self.x @ self.theta)

        def pullback(rows: Any, grad: Any) -> list[Any]:
            return [self.x[rows].T @ (grad * (1 - z[rows] ** 2))]

        options: dict[str, Any] = {"batch_sizes": sizes, "pullback": pullback, "trials": trials}
        return measure_batch_sizes(z, self.labels, ridge, classes=self.classes, **options)

    def errors(self, ridge: float, measured: Any) -> list[list[float]]:
        """For each size: the mean squared error, the sharper bound and the paper's."""
        size, given = np.sum(self.solve(self.theta, ridge)[1] ** 2), self.given(ridge)
        both = bounds.mean_squared_error, bounds.paper.mean_squared_error
        return [
            [size * (m.bias**2 + m.variance), *(f(given, m.rows) for f in both)] for m in measured
        ]


def _converge(problem: Problem, steps: int, axes: Any) -> None:
    given, rng, theta = problem.given(RIDGE), np.random.default_rng(0), problem.theta
    step = bounds.paper.safe_step(bounds.smoothness(given))
    gap, sizes, errors, seen = problem.solve(theta, RIDGE)[0], [], [], range(1, steps + 1)
    for _ in trange(steps, desc="Convergence", disable=None):
        rows = rng.choice(given.rows, BATCH, replace=False)
        whole, part = (problem.solve(theta, RIDGE, i)[1] for i in (slice(None), rows))
        sizes.append(np.sum(whole**2))
        errors.append(float(np.linalg.norm(part - whole)))
        theta = theta - step * part
    run = {"gap": gap, "step": step}
    axes.loglog(seen, np.minimum.accumulate(sizes), label="measured")
    for label, module in (("sharper bound", bounds), ("Theorem 2.1", bounds.paper)):
        axes.loglog(
            seen, [module.convergence(given, BATCH, steps=k, **run) for k in seen], label=label
        )
    run["smoothness"] = bounds.smoothness(given)
    known = [bounds.convergence_for_batches(errors[:k], **run) for k in seen]
    axes.loglog(seen, known, label="bound from the run's errors")
    axes.set(xlabel="steps", ylabel="least ‖∇f‖² so far", title=f"m = {BATCH}, λ = {RIDGE:g}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.bounds", description=__doc__)
    parser.add_argument("data", type=Path, help="MNIST's folder")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plots", type=Path, default=Path("validation/results"), metavar="DIR")
    arguments = parser.parse_args(argv)
    problem, trials = Problem(arguments.data), arguments.trials
    n = len(problem.x)
    sizes, ridges = [2**i for i in range(3, n.bit_length() - 1)], 2.0 ** np.arange(-18, 7, 3)
    measured = problem.measure(RIDGE, sizes, trials)
    by_size = problem.errors(RIDGE, measured)
    by_ridge = [
        problem.errors(r, problem.measure(r, [BATCH], trials))[0]
        for r in tqdm(ridges, "Ridges", disable=None)
    ]

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    labels = ["measured", "sharper bound", "Eq. (2)"]
    left.loglog([bounds.sampling_factor(n, m) for m in sizes], by_size, marker=".", label=labels)
    left.set(xlabel="$q_m$", ylabel="E‖∇f_S − ∇f‖²", title=f"λ = {RIDGE:g}")
    middle.loglog(ridges, by_ridge, marker=".", label=labels)
    middle.set(xlabel="λ", title=f"m = {BATCH}")
    _converge(problem, arguments.steps, right)
    left.legend()
    right.legend()
    arguments.plots.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plots / "bounds.png", dpi=80)
    plot_batch_sizes(measured, arguments.plots / "batch-sizes.png")
    found, *limits = by_ridge[list(ridges).index(RIDGE)]
    print(f"Mean squared error {found:.2g}; sharper bound {limits[0]:.2g}; Eq. (2) {limits[1]:.2g}")


if __name__ == "__main__":
    main()
