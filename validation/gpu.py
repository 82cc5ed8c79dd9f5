"""Run everything that needs a CUDA GPU, and keep each stage's output. It resumes after a pass."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import ulr_array as ulr
from validation.benchmark.__main__ import SUITES

BACKENDS = ("cupy", "torch:cuda", "jax:gpu")
_WITH_A_GPU_TABLE = ("squared", "logistic", "head", "features")
# A GPU backend that cannot be opened then fails its tests, where it would have skipped them.
_SETTINGS = {"ULR_TEST_GPU": "1", "ULR_TEST_ALL": "1"}


def missing_backends() -> list[str]:
    causes = []
    for name in BACKENDS:
        try:
            ulr.get_backend(name)
        except (ImportError, ValueError) as error:
            causes.append(f"{name}: {error}")
    return causes


def stages(data: Path | None, folder: Path) -> dict[str, list[str]]:
    """The arguments to Python for each, quickest first."""
    on_gpu = "cupy or cuda or gpu"
    found = {"versions": ["-m", "ulr_array", "info"], "tests": ["-m", "pytest", "-q", "-rs"]}
    for suite in (name for name in SUITES if name in _WITH_A_GPU_TABLE):
        found[suite] = ["-m", "validation.benchmark", "--only", suite, "--plots", str(folder)]
    found["stress"] = [
        "-m",
        "pytest",
        "-q",
        "tests/stress",
        "--hypothesis-profile=stress",
        "-k",
        on_gpu,
    ]
    if data is not None:
        found["paper"] = ["-m", "validation.paper", "full", str(data), "--results", str(folder)]
    return found


def run(commands: dict[str, list[str]], folder: Path) -> list[str]:
    """Run the stages that have not passed yet, and return those that fail."""
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, arguments in commands.items():
        passed, log = folder / f"{name}.passed.txt", folder / f"{name}.txt"
        if passed.exists():
            print(f"{name}: passed earlier; delete {passed} to run it again")
            continue
        print(f"{name}: writing to {log}", flush=True)
        with log.open("w") as output:
            done = subprocess.run(
                [sys.executable, *arguments], stdout=output, env=os.environ | _SETTINGS
            )
        if done.returncode == 0:
            log.replace(passed)
        else:
            failed.append(name)
    return failed


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.gpu", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="for the paper's full protocol")
    parser.add_argument("--results", type=Path, default=Path("ulr-output/gpu"), metavar="DIR")
    arguments = parser.parse_args(argv)
    if causes := missing_backends():
        sys.exit("\n".join(["Nothing was run, since every GPU backend is needed.", *causes]))
    if failed := run(stages(arguments.data, arguments.results), arguments.results):
        sys.exit(f"Failed: {', '.join(failed)}. Their output is in {arguments.results}.")


if __name__ == "__main__":
    main()
