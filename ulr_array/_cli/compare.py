"""`ulr-array train`: one MLP, trained by ULR and by the plain method."""

import argparse
import dataclasses
import math
import tempfile
from typing import Any

from tqdm import tqdm

import ulr_array as ulr
from ulr_array._cli.plots import plot_curves
from ulr_array.datasets import Dataset, load_dataset

_EVALUATIONS = 8


def compare(arguments: argparse.Namespace) -> None:
    backend = ulr.get_backend(arguments.backend)
    data = load_dataset(arguments.data)
    if arguments.loss == "logistic" and len(data.labels or ()) < 2:
        raise ValueError("--loss logistic needs integer or text labels of at least two classes")
    # Found out now, and not after the training.
    arguments.output.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=arguments.output).close()

    name = "digits" if arguments.data is None else arguments.data.resolve().name
    task = (
        "regression, as the targets are floats"
        if data.labels is None
        else f"{len(data.labels)} classes"
    )
    print(f"{name}: {len(data.train[0])} training and {len(data.test[0])} test rows, {task}")
    sizes = "-".join(map(str, [data.train[0].shape[1], *arguments.widths]))
    print(f"MLP {sizes}, {arguments.loss} loss, on {backend.name}", flush=True)

    optimizer = {"adam": "Adam", "sgd": "SGD"}[arguments.optimizer]
    reversed_run = _train(f"ULR-{optimizer}", "ulr", arguments, backend, data)
    model_path, curves_path = arguments.output / "model.npz", arguments.output / "curves.png"
    extras = {"input_shift": data.shift, "input_scale": data.scale, "labels": data.labels}
    ulr.save(model_path, dataclasses.replace(reversed_run.model, **extras))
    runs = {f"ULR-{optimizer}": reversed_run}
    failure = None
    try:
        runs[optimizer] = _train(optimizer, "plain", arguments, backend, data)
    except FloatingPointError as error:
        failure = f"{optimizer:10}{error}"

    print(f"\n{'':10}{'test loss':>10}{'accuracy':>10}{'time':>9}")
    for label, run in runs.items():
        last = run.evaluations[-1]
        accuracy = "-" if last.accuracy is None else f"{last.accuracy:.2%}"
        print(f"{label:10}{last.loss:10.4g}{accuracy:>10}{run.seconds:7.1f} s")
    if failure:
        print(failure)
    plot_curves(runs, f"{name}, {arguments.loss} loss", curves_path)
    print(f"\nCurves: {curves_path}\nModel:  {model_path}")


def _train(
    label: str, method: str, arguments: Any, backend: ulr.Backend, data: Dataset
) -> ulr.Training:
    inputs, targets, test_inputs, test_targets = map(backend.asarray, (*data.train, *data.test))
    adam = arguments.optimizer == "adam"
    rate = arguments.learning_rate or (3e-3 if adam else 0.1)
    with tqdm(total=arguments.steps, desc=label, unit="step", leave=False, mininterval=0.5) as bar:

        def show(step: int, loss: float) -> None:
            bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
            bar.update()

        return ulr.train(
            ulr.MLP(arguments.widths),
            inputs,
            targets,
            classes=None if data.labels is None else len(data.labels),
            loss=arguments.loss,
            method=method,
            optimizer=ulr.Adam(rate) if adam else ulr.SGD(rate),
            steps=arguments.steps,
            batch_size=arguments.batch_size,
            ridge=arguments.ridge,
            mu=arguments.mu,
            seed=arguments.seed,
            holdout=(test_inputs, test_targets),
            evaluate_every=math.ceil(arguments.steps / _EVALUATIONS),
            callback=show,
        )
