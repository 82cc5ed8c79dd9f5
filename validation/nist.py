"""Correct digits on NIST's linear least-squares problems, at ridge=0."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np

import ulr_array as ulr
import ulr_reference

LINEAR = ("Norris", "Pontius", "NoInt1", "Longley", "Wampler1", "Wampler3")


def read(path: Path) -> tuple[Any, Any, dict[int, float]]:
    """Features, targets, and the certified coefficients by number; 0 is the intercept."""
    lines = path.read_text().splitlines()
    matches = (re.match(r"\s*B(\d+)\s+(\S+)", line) for line in lines[:60])
    certified = {int(match[1]): float(match[2]) for match in matches if match}
    table = np.loadtxt(lines[60:])
    y, x = table[:, 0], table[:, 1:]
    return (x if x.shape[1] > 1 else x ** np.arange(1, max(certified) + 1)), y, certified


def digits(path: Path, backend: ulr.Backend) -> tuple[float, bool]:
    """The correct digits of the worst coefficient, and whether the solve called itself reliable."""
    z, y, certified = read(path)
    out = ulr.reduced_objective(backend.asarray(z), backend.asarray(y), 0, intercept=0 in certified)
    found = np.r_[backend.to_numpy(out.head.bias), backend.to_numpy(out.head.weight)]
    return _correct_digits(found, certified), bool(out.reliable)


def reference_digits(path: Path) -> float:
    z, y, certified = read(path)
    head = ulr_reference.reduced_objective(z, y, 0, intercept=0 in certified).head
    return _correct_digits(np.r_[head.bias, head.weight], certified)


def _correct_digits(found: Any, certified: dict[int, float]) -> float:
    worst = max(abs(found[index] / value - 1) for index, value in certified.items())
    return -float(np.log10(max(worst, 1e-15)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.nist", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NIST's .dat files")
    parser.add_argument("--backend", default="numpy")
    arguments = parser.parse_args()
    for name in LINEAR:
        path = arguments.folder / f"{name}.dat"
        found, reliable = digits(path, ulr.get_backend(arguments.backend))
        verdict = "reliable" if reliable else "not reliable"
        print(
            f"{name:9} {found:4.1f} digits, {verdict}; the reference {reference_digits(path):4.1f}"
        )


if __name__ == "__main__":
    main()
