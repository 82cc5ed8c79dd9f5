"""Does logistic ULR, with its defaults, diverge at any learning rate where the plain method holds?

A run has diverged if it overflows, or ends with a worse test loss than it began with, both after
a refit of the head. Finished runs are kept in the results file, so the command can be resumed.
"""

import argparse
import functools
import itertools
import json
import math
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import ulr_array as ulr
from ulr_array.datasets import load_dataset

BATCHES = (32, 256, 2048)
RATES = {"Adam": (1e-4, 1e-3, 1e-2, 1e-1, 1.0), "SGD": (1e-3, 1e-2, 1e-1, 0.3, 1.0, 3.0)}
METHODS = {"plain": "plain", "ulr": "ULR"}

_load = functools.lru_cache(maxsize=1)(load_dataset)


class Cell(NamedTuple):
    data: str
    optimizer: str
    batch: int
    rate: float
    method: str


def run_cell(cell: Cell, folder: Path, steps: int) -> dict[str, Any]:
    data = _load(folder)
    with threadpool_limits(1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ulr.UnreliableWarning)
        try:
            first, last = ulr.train(
                ulr.MLP([128, 64]),
                *data.train,
                classes=len(data.labels or ()),
                loss="logistic",
                method=cell.method,
                memory=0,
                optimizer=getattr(ulr, cell.optimizer)(cell.rate),
                steps=steps,
                batch_size=cell.batch,
                holdout=data.test,
                evaluate_every=steps,
            ).evaluations
            scores = {"first": round(first.loss, 4), "last": round(last.loss, 4)}
        except FloatingPointError:
            scores = {}
    return cell._asdict() | scores | {"warnings": len(caught)}


def diverged(row: dict[str, Any]) -> bool:
    return "last" not in row or not row["last"] <= row["first"]


def plot(rows: dict[Cell, dict[str, Any]], names: list[str], path: Path) -> None:
    figure = Figure(figsize=(10, 4.4 * len(names)), layout="constrained")
    panels = figure.subplots(2 * len(names), len(BATCHES), sharey="row").ravel()
    for axes, key in zip(panels, itertools.product(names, RATES, BATCHES), strict=True):
        rates = RATES[key[1]]
        for method, label in METHODS.items():
            found = [rows[Cell(*key, rate, method)] for rate in rates]
            losses = [math.nan if diverged(row) else row["last"] for row in found]
            (line,) = axes.semilogx(rates, losses, marker="o", label=label)
            lost = [row["rate"] for row in found if diverged(row)]
            height = [0.95 if method == "plain" else 0.87] * len(lost)
            axes.plot(lost, height, "x", c=line.get_color(), transform=axes.get_xaxis_transform())
        axes.set(title="{}, {}, batch {}".format(*key), xlabel="learning rate")
        axes.set_ylabel("test loss" if key[2] == BATCHES[0] else "")
    panels[0].legend(title="×: diverged")
    figure.savefig(path, dpi=80)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation.stability", description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders of IDX files, or .npz files")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--results", type=Path, default=Path("validation/results/stability.jsonl"))
    arguments = parser.parse_args(argv)
    folders, results = {path.name: path for path in arguments.data}, arguments.results
    results.parent.mkdir(parents=True, exist_ok=True)
    stored = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    rows = {
        Cell(*(row[f] for f in Cell._fields)): row
        for row in stored
        if row["steps"] == arguments.steps
    }
    cells = [
        Cell(name, optimizer, batch, rate, method)
        for name, optimizer, batch in itertools.product(folders, RATES, BATCHES)
        for rate, method in itertools.product(RATES[optimizer], METHODS)
    ]
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        pending = {
            pool.submit(run_cell, c, folders[c.data], arguments.steps): c
            for c in cells
            if c not in rows
        }
        for future in tqdm(as_completed(pending), total=len(pending), unit="run"):
            row = rows[pending[future]] = future.result() | {"steps": arguments.steps}
            with results.open("a") as file:
                print(json.dumps(row), file=file)
    plot(rows, list(folders), results.with_suffix(".png"))

    held = [c for c in cells if c.method == "plain" and not diverged(rows[c])]
    ours = [c for c in cells if c.method == "ulr" and not diverged(rows[c])]
    failures = [c for c in held if c._replace(method="ulr") not in ours]
    print(
        f"Of {len(cells) // 2} settings the plain method held in {len(held)}, ULR in {len(ours)}."
    )
    print(f"ULR diverged where the plain method held in {len(failures)}.")
    for cell in failures:
        print(" ", *cell[:-1])
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
