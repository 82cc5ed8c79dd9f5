"""Run the paper's experiments, print the tables and draw the figures. It can be resumed."""

import argparse
import functools
from concurrent.futures import ProcessPoolExecutor, as_completed
from math import inf
from multiprocessing import get_context
from pathlib import Path

import torch
from tqdm import tqdm

from validation.ledger import Ledger
from validation.paper import plots, report, two_variables
from validation.paper.cells import CELLS, SIZES, Cell
from validation.paper.protocol import Experiment, Job, run_cell

_CHANGEABLE = ("batch", "steps", "trials")


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m validation.paper", description=__doc__)
    parser.add_argument("size", choices=SIZES, help="smoke needs no data; full needs a GPU")
    parser.add_argument("data", type=Path, nargs="?", help="holds mnist and cifar-10-batches-bin")
    names = [cell.name for cell in CELLS]
    parser.add_argument("--cells", nargs="+", choices=names, default=names, metavar="CELL")
    for name in _CHANGEABLE:
        parser.add_argument(f"--{name}", type=int, metavar="N", help="in place of the size's")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, help="processes; by default 2 for reduced on the CPU")
    parser.add_argument("--cifar-note", default="", help="printed under the CIFAR-10 plots")
    parser.add_argument("--results", type=Path, default=Path("ulr-output"), metavar="DIR")
    arguments = parser.parse_args(argv)
    if arguments.size != "smoke" and (arguments.data is None or not arguments.data.is_dir()):
        parser.error(f"{arguments.size} needs a folder that holds mnist and cifar-10-batches-bin")
    rows = min(CELLS[names.index(name)].scale(arguments.size).images[0] for name in arguments.cells)
    limits = {"jobs": (1, inf), "batch": (2, rows), "steps": (1, inf), "trials": (2, inf)}
    for name, (least, most) in limits.items():
        if (value := getattr(arguments, name)) is not None and not least <= value <= most:
            parser.error(f"--{name} must be from {least} to {most}; got {value}")
    return arguments


def _train(cells: list[Cell], job: Job, processes: int) -> None:
    if processes == 1:
        for cell in tqdm(cells, "Cells"):
            run_cell(cell, job)
        return
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        widest_first = sorted(cells, key=lambda cell: -cell.filters)
        pending = [pool.submit(run_cell, cell, job) for cell in widest_first]
        for future in tqdm(as_completed(pending), "Cells", len(pending)):
            future.result()


def _result(cell: Cell, job: Job) -> report.Result:
    experiment = Experiment(cell, job)
    outcomes = {method: experiment.outcome(method) for method in cell.methods}
    times = experiment.step_milliseconds({name: x.setting for name, x in outcomes.items()})
    return report.Result(cell, experiment.scale, experiment.ridge, outcomes, times)


def main(argv: list[str] | None = None) -> None:
    arguments = _arguments(argv)
    size, device = arguments.size, arguments.device
    arguments.results.mkdir(parents=True, exist_ok=True)
    stem = arguments.results / f"paper-{size}"
    shared = size == "reduced" and device == "cpu"
    data = None if size == "smoke" else arguments.data
    changes = tuple((name, n) for name in _CHANGEABLE if (n := getattr(arguments, name)))
    job = Job(size, data, device, stem.with_suffix(".jsonl"), 1 if shared else None, changes)
    cells = [cell for cell in CELLS if cell.name in arguments.cells]
    _train(cells, job, arguments.jobs or (2 if shared else 1))
    results = [_result(cell, job) for cell in tqdm(cells, "Timing")]

    ledger = Ledger(stem.with_name(f"{stem.name}-paths.jsonl"), ("method",))
    tuned = functools.partial(two_variables.tuned_path, steps=6 if size == "smoke" else 300)
    paths = {m: ledger.get((m,), functools.partial(tuned, m)) for m in two_variables.METHOD_NAMES}
    print(report.tables(results, paths))
    stem = stem.with_name(stem.name + "".join(f"-{name}-{n}" for name, n in changes))
    plots.draw(results, paths, stem, None if data is None else arguments.cifar_note)


if __name__ == "__main__":
    main()
