"""Arguments, and errors in one line."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ulr_array as ulr
from ulr_array._backends import LIBRARIES, describe
from ulr_array._cli import oracle

_DEMO_MODULES = ("matplotlib", "sklearn", "tqdm")


def _number(kind: type, positive: bool) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf or (positive and value == 0):
            what = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(
                f"needs {what} {'>' if positive else '>='} 0; got {text}"
            )
        return value

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ulr-array", description="Ultimate Layer Reversal.")
    parser.add_argument("--version", action="version", version=ulr.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the backends and devices found")
    oracle.add_commands(commands)
    train = commands.add_parser("train", help="train an MLP by ULR and by the plain method")
    train.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        type=Path,
        help="a folder of IDX files, CIFAR-10 or an .npz file; without it, scikit-learn's digits",
    )
    count, amount = _number(int, True), _number(float, False)

    def option(name: str, default: Any, text: str, **settings: Any) -> None:
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        train.add_argument(name, default=default, help=f"{text} (default: {shown})", **settings)

    option("--backend", "auto", "numpy, cupy, torch, torch:cuda or jax")
    option("--loss", "squared", "the loss", choices=("squared", "logistic"))
    option("--optimizer", "adam", "for both methods", choices=("adam", "sgd"))
    train.add_argument(
        "--learning-rate",
        type=_number(float, True),
        metavar="X",
        help="for both methods (default: 0.003 for adam, 0.1 for sgd)",
    )
    option("--widths", [256, 128], "of the hidden layers", type=count, nargs="+", metavar="N")
    option("--steps", 1200, "batches to train on", type=count, metavar="N")
    option("--batch-size", 512, "rows in a batch", type=count, metavar="N")
    train.add_argument(
        "--ridge",
        type=amount,
        metavar="X",
        help="fix the penalty on the head, and solve each batch alone (default: self-tuning)",
    )
    option("--mu", 0.0, "penalty on the hidden layers", type=amount, metavar="X")
    option(
        "--seed", 0, "for the first weights and the batches", type=_number(int, False), metavar="N"
    )
    option("--output", Path("ulr-output"), "folder for the results", type=Path, metavar="DIR")
    return parser


def _info() -> None:
    print(f"ulr-array {ulr.__version__}")
    for library in LIBRARIES:
        try:
            version, devices = describe(library)
        except (ImportError, OSError, RuntimeError) as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == library
            print(f"{library:7}{'not installed' if absent else f'failed: {_one_line(error)}'}")
        else:
            print(f"{library:7}{version:14}{', '.join(devices) or 'no device'}")
    print(f"auto   {ulr.get_backend().name}")


def _one_line(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith(_DEMO_MODULES):
        return f"{error.name} is missing; install ulr-array with its [demo] extra"
    return " ".join(str(error).split()) or type(error).__name__


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "info":
            _info()
        elif arguments.command == "oracle":
            return oracle.run(arguments)
        else:
            from ulr_array._cli.compare import compare

            compare(arguments)
    except (ValueError, OSError, ImportError, FloatingPointError, MemoryError) as error:
        print(f"ulr-array: error: {_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ulr-array: interrupted", file=sys.stderr)
        return 130
    return 0
