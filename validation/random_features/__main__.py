"""Plot the rates of SGD on random features; or, given data, its error on those."""

import argparse
from pathlib import Path

from validation.random_features import rates, real

READERS = {"MNIST": real.mnist, "protein": real.protein, "SUSY": real.susy}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m validation.random_features", description=__doc__
    )
    parser.add_argument("--mnist", type=Path, metavar="DIR")
    parser.add_argument("--protein", type=Path, metavar="FILE", help="Parquet; needs pyarrow")
    parser.add_argument("--susy", type=Path, metavar="FILE", help="SUSY.csv, gzipped or not")
    parser.add_argument("--plots", type=Path, default=Path("validation/results"), metavar="DIR")
    arguments = parser.parse_args()
    arguments.plots.mkdir(parents=True, exist_ok=True)
    paths = {name: path for name in READERS if (path := getattr(arguments, name.lower()))}
    if not paths:
        sizes = [round(10 ** (power / 2)) for power in range(6, 13)]
        for name, slope in rates.run(sizes, arguments.plots).items():
            print(f"{name}: slope {slope:.2f}")
        return
    data_sets = {name: READERS[name](path) for name, path in paths.items()}
    for name, errors in real.run(data_sets, arguments.plots).items():
        pairs = zip(real.WIDTHS, errors, strict=True)
        print(f"{name}: " + ", ".join(f"{error:.3f} at {factor:g}√n" for factor, error in pairs))


if __name__ == "__main__":
    main()
