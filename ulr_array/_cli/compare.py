"""`ulr-array train`: the same network, batches and optimiser, by ULR and by the plain method."""

import argparse
import dataclasses
import math
import tempfile
from typing import Any

import numpy as np
from tqdm import tqdm

import ulr_array as ulr
from ulr_array._cli.plots import plot_curves
from ulr_array._cli.tables import SUFFIXES, Problem, read_problem
from ulr_array._training.scaling import column_moments
from ulr_array.datasets import Dataset, load_dataset

_EVALUATIONS = 8
_STEPS, _TRIED_STEPS = 1200, (30, 100, 300, 1000, 3000)


def _problem(arguments: argparse.Namespace) -> Problem:
    path, task = arguments.data, arguments.task
    suffixes = set() if path is None else {suffix.lower() for suffix in path.suffixes[-2:]}
    is_array = path is None or path.is_dir() or path.suffix.lower() in (".npz", ".npy")
    if not is_array and (suffixes & SUFFIXES or arguments.target is not None):
        return read_problem(arguments)
    if arguments.target is not None or arguments.ignore or arguments.categorical:
        raise ValueError(
            "--target, --ignore and --categorical name the columns of a CSV, TSV or Parquet file"
        )
    data = load_dataset(path, task or ("classification" if arguments.loss == "logistic" else None))
    return Problem(data, "the targets are " + ("labels" if data.labels else "numbers"))


def compare(arguments: argparse.Namespace) -> None:
    backend, problem = ulr.get_backend(arguments.backend), _problem(arguments)
    data = problem.data
    if arguments.loss == "logistic" and len(data.labels or ()) < 2:
        raise ValueError("--loss logistic needs integer or text labels of at least two classes")
    # Found out now, and not after the training.
    arguments.output.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=arguments.output).close()

    name = "digits" if arguments.data is None else arguments.data.resolve().name
    task = (
        "regression" if data.labels is None else f"classification, with {len(data.labels)} classes"
    )
    reason = "--task says so" if arguments.task else f"{problem.reason}; --task overrides this"
    print(f"{name}: {len(data.train[0])} training and {len(data.test[0])} test rows")
    print(f"Task: {task}, as {reason}", *problem.notes, sep="\n")
    trainer = _Trainer(arguments, backend, data)
    steps = arguments.steps or (_STEPS if problem.columns is None else trainer.best_steps())
    sizes = "-".join(map(str, [data.train[0].shape[1], *arguments.widths]))
    print(f"MLP {sizes}, {arguments.loss} loss, {steps} steps, on {backend.name}", flush=True)

    optimizer = {"adam": "Adam", "sgd": "SGD"}[arguments.optimizer]
    runs = {f"ULR-{optimizer}": trainer.run(f"ULR-{optimizer}", "ulr", steps)}
    model_path, curves_path = arguments.output / "model.npz", arguments.output / "curves.png"
    extras = {"input_shift": data.shift, "input_scale": data.scale, "labels": data.labels}
    extras |= {"columns": problem.columns, "target": problem.target}
    ulr.save(model_path, dataclasses.replace(runs[f"ULR-{optimizer}"].model, **extras))
    failure = None
    try:
        runs[optimizer] = trainer.run(optimizer, "plain", steps)
    except FloatingPointError as error:
        failure = f"{optimizer:10}{error}"

    _report(runs, data)
    if failure:
        print(failure)
    plot_curves(runs, f"{name}, {arguments.loss} loss", curves_path)
    print(f"\nCurves: {curves_path}\nModel:  {model_path}")


def _report(runs: dict[str, ulr.Training], data: Dataset) -> None:
    errors = "" if data.labels else f"{'RMSE':>11}{'R²':>8}"
    print(f"\n{'':10}{'test loss':>10}{'accuracy':>10}{'time':>9}{errors}")
    for label, run in runs.items():
        last = run.evaluations[-1]
        accuracy = "-" if last.accuracy is None else f"{last.accuracy:.2%}"
        if not data.labels:
            squared = 2 * last.loss / data.test[1].shape[1]
            variance = float(np.mean(column_moments(data.test[1])[1])) or math.nan
            errors = f"{squared**0.5:11.5g}{1 - squared / variance:8.3f}"
        print(f"{label:10}{last.loss:10.4g}{accuracy:>10}{run.seconds:7.1f} s{errors}")


class _Trainer:
    """Trains on standardised targets, and gives its results in their own units."""

    def __init__(self, arguments: Any, backend: ulr.Backend, data: Dataset) -> None:
        self._arguments, self._backend, self._labels = arguments, backend, data.labels
        self._train, self._test = data.train, data.test
        self._shift, self._scale = np.zeros(1), 1.0
        if data.labels is None:
            self._shift, variance = column_moments(data.train[1])
            self._scale = float(np.mean(variance)) ** 0.5 or 1.0
            self._train, self._test = (
                (x, ((y - self._shift) / self._scale).astype(np.float32)) for x, y in data[:2]
            )

    def best_steps(self) -> int:
        """By a fifth of the training rows, since a small table is soon overfitted."""
        (x, y), best = self._train, (math.inf, 0)
        cut = max(1, len(x) // 5)
        for steps in _TRIED_STEPS:
            parts = (x[cut:], y[cut:]), (x[:cut], y[:cut])
            run = self._fit(f"Trying {steps} steps", "ulr", steps, *parts, None)
            if run.evaluations[-1].loss > 1.02 * best[0]:
                break
            best = min(best, (run.evaluations[-1].loss, steps))
        return best[1]

    def run(self, label: str, method: str, steps: int) -> ulr.Training:
        every = math.ceil(steps / _EVALUATIONS)
        run = self._fit(label, method, steps, self._train, self._test, every)
        if self._labels is not None:
            return run
        weight, bias = map(self._backend.to_numpy, (run.model.head.weight, run.model.head.bias))
        # An offset far larger than the spread needs float64.
        dtype: Any = np.float64 if np.abs(self._shift).max() > 100 * self._scale else np.float32
        arrays = (
            self._scale * weight.astype(dtype),
            (self._scale * bias.astype(float) + self._shift).astype(dtype),
        )
        return run._replace(
            model=dataclasses.replace(run.model, head=ulr.Head(*arrays, has_output_axis=True)),
            evaluations=[x._replace(loss=x.loss * self._scale**2) for x in run.evaluations],
        )

    def _fit(
        self, label: str, method: str, steps: int, train: Any, test: Any, every: int | None
    ) -> ulr.Training:
        arguments = self._arguments
        inputs, targets, test_inputs, test_targets = map(self._backend.asarray, (*train, *test))
        adam = arguments.optimizer == "adam"
        rate = arguments.learning_rate or (3e-3 if adam else 0.1)
        with tqdm(total=steps, desc=label, unit="step", leave=False, mininterval=0.5) as bar:

            def show(step: int, loss: float) -> None:
                bar.set_postfix(loss=f"{loss * self._scale**2:.4g}", refresh=False)
                bar.update()

            return ulr.train(
                ulr.MLP(arguments.widths),
                inputs,
                targets,
                classes=None if self._labels is None else len(self._labels),
                loss=arguments.loss,
                method=method,
                optimizer=ulr.Adam(rate) if adam else ulr.SGD(rate),
                steps=steps,
                batch_size=arguments.batch_size,
                ridge=arguments.ridge,
                mu=arguments.mu / self._scale**2,
                seed=arguments.seed,
                holdout=(test_inputs, test_targets),
                evaluate_every=every,
                callback=show,
            )
