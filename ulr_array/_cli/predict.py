"""`ulr-array predict`: a saved model's predictions for a file, as CSV."""

import argparse
import csv
import sys
from typing import Any

import numpy as np

import ulr_array as ulr
from ulr_array._cli.tables import count_empty, counted
from ulr_array._io.archive import read_archive, read_array
from ulr_array._io.table import Table

_CHUNK_ROWS = 1 << 14


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith((*"=+-@\t\r",))
    return f"'{cell}" if is_formula else cell


def _table_inputs(model: ulr.Model, arguments: argparse.Namespace) -> Any:
    """A column of cells for each of the model's, side by side."""
    names = [column.name for column in model.columns or ()]
    table = Table(arguments.data, names, arguments.encoding, arguments.decimal)
    if model.columns is None:  # then they go by their order
        if all(name.lstrip("+-").replace(".", "", 1).isdigit() for name in table.names):
            raise ValueError(f"{table.path} needs a header, but its first row holds numbers")
        return np.stack([table.cells(place, "number") for place in range(len(table.names))], axis=1)
    places = dict(zip(model.columns, table.find(names), strict=True))
    cells = {column: table.cells(place, column.kind) for column, place in places.items()}
    empty = {column.name: count_empty(own) for column, own in cells.items() if not column.is_plain}
    unknown = {
        column.name: int(np.sum((column.codes(own) < 0) & (own != "")))
        for column, own in cells.items()
        if column.kind == "category"
    }
    for line in counted("Empty cells, which are filled in", empty) + counted(
        "Rare or new categories", unknown
    ):
        print(line, file=sys.stderr)
    return np.stack(list(cells.values()), axis=1)


def _inputs(model: ulr.Model, arguments: argparse.Namespace) -> Any:
    path = arguments.data
    if path.suffix.lower() == ".npy":
        return read_array(path)
    if path.suffix.lower() != ".npz":
        return _table_inputs(model, arguments)
    arrays = {name.lower(): x for name, x in read_archive(path).items()}
    if "x" not in arrays:
        raise ValueError(f"{path} holds {', '.join(arrays) or 'no arrays'}; it needs x")
    return arrays["x"]


def predict(arguments: argparse.Namespace) -> None:
    model = ulr.load(arguments.model)
    if not isinstance(model, ulr.Model):
        raise ValueError(f"{arguments.model} holds a {type(model).__name__}, and not a model")
    x = _inputs(model, arguments)
    if x.ndim < 2 or x.dtype.kind not in "biufO":
        raise ValueError(
            f"{arguments.data} holds {x.dtype} of shape {x.shape}, not rows of numbers"
        )
    parts = [model.predict(x[i : i + _CHUNK_ROWS]) for i in range(0, max(len(x), 1), _CHUNK_ROWS)]
    outputs = np.concatenate(parts)
    outputs = outputs if outputs.ndim == 2 else outputs[:, None]
    if (bad := np.flatnonzero(~np.isfinite(outputs).all(axis=1))).size:
        raise ValueError(
            f"{arguments.data}: row {bad[0] + 1} has an empty cell, or too large a number"
        )
    name, writer = model.target or "prediction", csv.writer(sys.stdout, lineterminator="\n")
    if model.labels is not None:
        labels = [_as_text(label) for label in model.labels]
        writer.writerow([_as_text(name)])
        writer.writerows([labels[index]] for index in outputs.argmax(axis=1))
        return
    count = outputs.shape[1]
    writer.writerow([_as_text(f"{name}_{i + 1}" if count > 1 else name) for i in range(count)])
    writer.writerows([f"{x:.10g}" for x in row] for row in outputs.tolist())
