"""The named columns of a table, and how each becomes numbers for a model."""

import collections
import numbers
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MOST_CATEGORIES = 100
_TAIL = 0.02  # of the rows at each end, which do not count toward a column's usual range


def folded(cell: Any) -> str:
    """The text by which cells and names are compared. It is empty for an empty cell."""
    if cell is None or (isinstance(cell, float) and cell != cell):
        return ""
    is_whole = isinstance(cell, float) and cell.is_integer()
    text = unicodedata.normalize("NFKC", str(int(cell) if is_whole else cell))
    return " ".join(text.split()).casefold()


def positions(names: Sequence[Any], wanted: Iterable[str], holder: str) -> list[int]:
    """Where each wanted column is. Case and spacing count only where two names need them."""
    exact, loose = collections.defaultdict(list), collections.defaultdict(list)
    for place, name in enumerate(names):
        exact[str(name)].append(place)
        loose[folded(name)].append(place)
    found = {name: exact.get(name) or loose.get(folded(name), []) for name in wanted}
    if missing := [name for name, places in found.items() if not places]:
        raise ValueError(f"{holder} has no column {listed(missing)}; it has {listed(names)}")
    if repeated := [name for name, places in found.items() if len(places) > 1]:
        raise ValueError(f"{holder} has more than one column named {listed(repeated)}")
    return [places[0] for places in found.values()]


def listed(names: Sequence[Any]) -> str:
    shown = ", ".join(repr(str(name)[:60]) for name in names[:20])
    return shown + (f" and {len(names) - 20} more" if len(names) > 20 else "")


@dataclass(frozen=True)
class Column:
    """One input of a model.

    Attributes:
        name: Its name in a table.
        kind: "number", "date", which is counted in days, or "category".
        categories: Each gets an input of its own, and any other text gets none.
        fill: What stands in for an empty cell. Without it, an empty cell is an error.
        marks_empty: Whether one more input says that the cell was empty.
        usual: The range beyond which numbers are drawn in, so that none can swamp the others.
    """

    name: str
    kind: str = "number"
    categories: tuple[str, ...] = ()
    fill: float | None = None
    marks_empty: bool = False
    usual: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name in ("categories", "usual"):  # JSON gives lists
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if self.kind not in ("number", "date", "category") or len(self.usual) not in (0, 2):
            raise ValueError(f"column {self.name!r}")

    @staticmethod
    def fitted(name: str, kind: str, cells: Any) -> "Column | None":
        """For these training cells. None if they hold nothing to learn from."""
        if kind == "category":
            counts = collections.Counter(map(folded, cells))
            ranked = sorted(counts, key=lambda text: (-counts[text], text))[:MOST_CATEGORIES]
            kept = tuple(text for text in ranked if counts[text] > 1)
            return Column(name, kind, kept) if kept else None
        known = cells[~np.isnan(cells)]
        if not known.size:
            return None
        low, middle, high = np.quantile(known, [_TAIL, 0.5, 1 - _TAIL]).tolist()
        usual = (low - (high - low) / 4, high + (high - low) / 4) if high > low else ()
        return Column(name, kind, (), middle, known.size < cells.size, usual)

    @property
    def is_plain(self) -> bool:
        return self == Column(self.name)

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == "category" else 1 + self.marks_empty

    def codes(self, cells: Any) -> Any:
        """The place of each cell's category, or −1."""
        places = {text: place for place, text in enumerate(self.categories)}
        return np.array([places.get(folded(cell), -1) for cell in cells], dtype=int)

    def encoded(self, cells: Any) -> Any:
        """(rows, width)."""
        if self.kind == "category":
            return self.codes(cells)[:, None] == np.arange(self.width)
        try:
            x = np.asarray(cells)
            if self.kind == "date" and not all(isinstance(cell, numbers.Real) for cell in x):
                x = (x.astype("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "D")
            x = x.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"column {self.name!r} must hold {self.kind}s: {error}") from error
        is_empty = np.isnan(x)
        if np.isinf(x).any() or (self.fill is None and is_empty.any()):
            raise ValueError(f"column {self.name!r} holds NaN or infinity")
        x = np.where(is_empty, self.fill or 0.0, x)
        if self.usual:
            low, high = self.usual
            inside, unit = np.clip(x, low, high), (high - low) / 8
            x = inside + unit * np.arcsinh((x - inside) / unit)
        return np.stack([x, is_empty][: self.width], axis=1)


def encoded(columns: Sequence[Column], cells: Iterable[Any]) -> Any:
    """The inputs of a model, in float64, from the cells of each of its columns."""
    parts = [column.encoded(own) for column, own in zip(columns, cells, strict=True)]
    return np.concatenate(parts, axis=1, dtype=np.float64)


def cells_of(table: Any, columns: Sequence[Column]) -> list[Any]:
    """By name from a data frame or a mapping, and otherwise in order."""
    names = list(table) if isinstance(table, dict) else list(getattr(table, "columns", ()))
    if any(isinstance(name, str) for name in names):
        places = positions(names, [column.name for column in columns], "x")
        found = [table[names[place]] for place in places]
        # pandas has several kinds of empty cell, and only it can tell them all.
        return [
            x.astype(object).where(x.notna(), None)
            if hasattr(x, "notna") and x.dtype.kind not in "fM"
            else x
            for x in found
        ]
    rows = table if isinstance(table, np.ndarray) else np.asarray(table, dtype=object)
    if rows.ndim != 2 or rows.shape[1] != len(columns):
        raise ValueError(f"x has shape {rows.shape}; this model takes rows of {(len(columns),)}")
    return list(rows.T)
