"""Data that comes as batches, and can be read again and again."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ulr_array._backends import Backend
from ulr_array._maths.batch import Batch, Layout, pool


class Part(NamedTuple):
    backend: Backend
    layout: Layout
    batch: Batch

    def weight_sum(self) -> float:
        if self.batch.weights is None:
            return float(self.layout.rows)
        backend = self.backend
        widest = backend.xp.float64 if backend.has_float64 else backend.xp.float32
        return float(backend.xp.sum(backend.cast(self.batch.weights, widest)))


class Stream:
    """Checks each batch as `reduced_objective` would, and that every pass has the same rows."""

    def __init__(self, batches: Any, **options: Any) -> None:
        if hasattr(batches, "shape"):
            raise TypeError("targets is missing; pass features and targets, or batches of both")
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise TypeError(f"batches must be a re-iterable; got {type(batches).__name__}")
        if isinstance(batches, Iterator):
            raise TypeError(
                f"batches is a {type(batches).__name__}, which can be read only once; pass a "
                "list, a DataLoader, or any object whose __iter__ starts again"
            )
        self._batches, self._options = batches, options
        self._first: tuple[Backend, Layout] | None = None
        self._rows: int | None = None

    def _part(self, item: Any) -> Part:
        features, targets, *weights = item
        sample_weight = weights[0] if weights else None
        backend, layout, batch = pool(
            features, targets, sample_weight=sample_weight, **self._options
        )
        first_backend, first = self._first = self._first or (backend, layout)
        if backend != first_backend or layout._replace(rows=0) != first._replace(rows=0):
            raise ValueError(
                f"every batch must match the first, which has {first.width} {first.dtype} features "
                f"and {first.outputs} outputs on {first_backend.name}; got {layout.width} "
                f"{layout.dtype} features and {layout.outputs} outputs on {backend.name}"
            )
        return Part(backend, layout, batch.map(backend.detach))

    def __iter__(self) -> Iterator[Part]:
        rows = 0
        for item in self._batches:
            if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                raise TypeError(
                    "each batch must be (features, targets) or (features, targets, "
                    f"sample_weight); got {type(item).__name__}"
                )
            if 0 not in tuple(getattr(item[0], "shape", ()))[:-1]:
                part = self._part(item)
                rows += part.layout.rows
                yield part
        if self._rows not in (None, rows):
            raise ValueError(
                f"batches gave {self._rows} rows on one pass and {rows} on the next; it must give "
                "the same rows every time"
            )
        if rows == 0:
            raise ValueError("features has no rows; a head needs at least one")
        self._rows = rows
