"""Train with the default head and with tuned Adam, and compare them. It can be resumed."""

import argparse
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from tqdm import tqdm

from validation.versus_adam import clock, plots, report, search, training, worker
from validation.versus_adam.tasks import BATCHES, CELLS, TASKS

QUICK = ("smooth", "burgers", "california")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.versus_adam", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder laid out as in docs/benchmarks.md")
    parser.add_argument("--quick", action="store_true", help=f"{', '.join(QUICK)} at batch 256")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--batches", nargs="+", type=int, choices=BATCHES, default=BATCHES)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--no-clock", action="store_true", help="only train; the machine is busy")
    parser.add_argument("--results", type=Path, default=Path("ulr-output"), metavar="DIR")
    arguments = parser.parse_args(argv)
    names, batches = (QUICK, [256]) if arguments.quick else (arguments.tasks, arguments.batches)
    cells = [
        cell for name in names for cell in CELLS if cell.name == name and cell.batch in batches
    ]
    arguments.results.mkdir(parents=True, exist_ok=True)
    results = arguments.results / "versus-adam.jsonl"

    jobs = [(cell, side, arguments.data, results) for cell in cells for side in training.SIDES]
    if arguments.jobs == 1:
        for job in tqdm(jobs, "Training"):
            worker.tune(*job)
    else:
        with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
            pending = [pool.submit(worker.tune, *job) for job in jobs]
            for future in tqdm(as_completed(pending), "Training", len(pending)):
                future.result()
    if arguments.no_clock:
        return
    costs = clock.costs(
        cells, lambda name: worker.load(name, arguments.data), results.with_suffix(".json")
    )
    runs = search.ledger(results).runs
    outcomes = [report.outcome(cell, runs, costs[cell]) for cell in cells]
    print(report.tables(outcomes))
    plots.draw(outcomes, arguments.results)


if __name__ == "__main__":
    main()
