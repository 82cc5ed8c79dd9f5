"""`ulr-array oracle`: its arguments, and its exit status."""

import argparse
from pathlib import Path
from typing import Any

from ulr_array import testing
from ulr_array.testing._catalogue import SUPPORTS


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.lower().split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(
            f"needs rows x features x outputs, as in 64x16x3; got {text}"
        )
    return tuple(map(int, sizes))


def add_commands(commands: Any) -> None:
    oracle = commands.add_parser("oracle", help="check an implementation in another language")
    actions = oracle.add_subparsers(dest="action", required=True)
    export = actions.add_parser("export", help="write the cases and their expected results")
    check = actions.add_parser("check", help="grade DIR/answers; exit with 1 unless all pass")
    for action in (export, check):
        action.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument("--dtype", choices=("float64", "float32"), default="float64")
    export.add_argument(
        "--supports",
        nargs="+",
        choices=SUPPORTS,
        default=(),
        metavar="NAME",
        help=f"add cases for these: {', '.join(SUPPORTS)}",
    )
    export.add_argument(
        "--shapes", nargs="+", type=_shape, metavar="MxDxK", help="only these sizes"
    )
    export.add_argument("--strict", action="store_true", help="add cases that a plain solve fails")


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.folder
    if arguments.action == "check":
        report = testing.check_answers(folder)
        print(report)
        return int(not report.passed)
    names = testing.export_cases(
        folder, arguments.dtype, arguments.supports, arguments.shapes, strict=arguments.strict
    )
    print(f"Wrote {len(names)} cases to {folder / 'cases'}.")
    print(f"Answer each in {folder / 'answers'}, then run: ulr-array oracle check {folder}")
    return 0
