"""From a table to the rows that `train` learns from."""

import argparse
import collections
from typing import Any, NamedTuple

import numpy as np

from ulr_array._io.table import Table
from ulr_array._training.columns import Column, encoded, folded, listed
from ulr_array.datasets import Dataset
from ulr_array.datasets._rows import held_out_rows, standardised

SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq"}
_MOST_CLASSES, _MOST_INPUTS = 1000, 10**9
_FEW_VALUES, _LARGEST_CODE = 20, 100


class Problem(NamedTuple):
    data: Dataset
    reason: str  # for the task
    columns: tuple[Column, ...] | None = None
    target: str | None = None
    notes: tuple[str, ...] = ()


def _looks_like_labels(numbers: Any) -> bool:
    values = np.unique(numbers)
    if np.any(values != np.round(values)):
        return False
    are_codes = len(values) <= _FEW_VALUES and np.abs(values).max() < _LARGEST_CODE
    return len(values) <= 2 or bool(are_codes and len(numbers) >= 5 * len(values))


def _labels(texts: Any) -> Any:
    """Each text in its commonest spelling."""
    spellings: dict[str, str] = {}
    for text, _ in collections.Counter(texts).most_common():
        spellings.setdefault(folded(text), text)
    return np.array([spellings[folded(text)] for text in texts])


def _targets(table: Table, place: int, task: str | None) -> tuple[Any, Any, str]:
    """The targets, the rows that have one, and the reason for the task."""
    name, kind = table.names[place], table.kind(place)
    if kind != "number" and task == "regression":
        raise ValueError(f"--task regression needs numbers, but column {name!r} holds text")
    cells = table.cells(place, "number" if kind == "number" else "category")
    rows = np.flatnonzero(~np.isnan(cells) if kind == "number" else cells != "")
    if not rows.size:
        raise ValueError(f"{table.path} has no rows with a value in column {name!r}")
    y, count = cells[rows], len(set(cells[rows]))
    if kind != "number":
        y, reason = _labels(y), f"{name} holds text"
    else:
        is_whole = bool(np.all(y == np.round(y)) and np.abs(y).max() < 2**53)
        reason = f"{name} holds {count:,} different {'whole ' * is_whole}numbers"
        if task == "regression" or (task is None and not _looks_like_labels(y)):
            return y, rows, reason
        y = y.astype(np.int64) if is_whole else np.array([repr(x) for x in y.tolist()])
    if count > _MOST_CLASSES or (task is None and count > max(_FEW_VALUES, len(y) / 2)):
        raise ValueError(
            f"column {name!r} has {count:,} different values in {len(y):,} rows, such as "
            f"{listed(y[:1])}. Those are too many classes, and not plain numbers; the limit is "
            f"{_MOST_CLASSES:,} with --task classification"
        )
    return y, rows, reason


def read_problem(arguments: argparse.Namespace) -> Problem:
    if arguments.target is None:
        names = Table(arguments.data, (), arguments.encoding).names
        raise ValueError(f"{arguments.data} is a table; pass --target with one of {listed(names)}")
    table = Table(arguments.data, [arguments.target], arguments.encoding, arguments.decimal)
    (target,) = table.find([arguments.target])
    y, rows, reason = _targets(table, target, arguments.task)
    train, test = held_out_rows(len(rows))
    ignored, categorical = table.find(arguments.ignore), table.find(arguments.categorical)
    places = [i for i in range(len(table.names)) if i != target and i not in ignored]
    table.find([table.names[place] for place in places])  # which refuses a repeated name
    columns, cells, unused, empty = [], [], [], {}
    for place in places:
        name, kind = table.names[place], "category" if place in categorical else table.kind(place)
        own = table.cells(place, kind)[rows]
        if (column := Column.fitted(name, kind, own[train])) is None:
            unused.append(name)
            continue
        columns.append(column)
        cells.append(own)
        empty[name] = count_empty(own)
    if not columns:
        raise ValueError(f"{table.path} has no column to learn from, beside {arguments.target!r}")
    if (size := len(rows) * sum(column.width for column in columns)) > _MOST_INPUTS:
        raise ValueError(f"{table.path} would make {size:,} inputs; the limit is {_MOST_INPUTS:,}")
    x, kinds = encoded(columns, cells), collections.defaultdict(list)
    for column in columns:
        kinds[column.kind].append(column.name)
    titles = {"number": "Numbers", "date": "Dates", "category": "Categories"}
    notes = [f"{titles[kind]}: {listed(names)}" for kind, names in kinds.items()]
    notes += [f"Left out, as no value comes twice: {listed(unused)}"] * bool(unused)
    notes += [f"Rows left out for an empty target: {table.rows - len(rows):,}"] * (
        table.rows > len(rows)
    )
    notes += counted("Empty cells, which are filled in", empty)
    # Numbers stay in float64 until they have been standardised.
    data = standardised(x[train], y[train], x[test], y[test])
    data = (
        data
        if data.labels
        else data._replace(
            train=(data.train[0], y[train, None]), test=(data.test[0], y[test, None])
        )
    )
    return Problem(data, reason, tuple(columns), table.names[target], tuple(notes))


def count_empty(cells: Any) -> int:
    return int(np.sum(cells == "" if cells.dtype == object else np.isnan(cells)))


def counted(title: str, counts: dict[str, int]) -> list[str]:
    """One line, or none if every count is zero."""
    parts = [f"{count:,} in {name!r}" for name, count in counts.items() if count]
    shown = ", ".join(parts[:20]) + ", and more" * (len(parts) > 20)
    return [f"{title}: {sum(counts.values()):,} ({shown})"] if parts else []
