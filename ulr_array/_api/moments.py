"""From rows to their moments."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from ulr_array._api.distributed import raise_on_all_workers
from ulr_array._api.stream import Stream
from ulr_array._api.validation import raise_for_values, validate_and_flatten
from ulr_array._backends import Array, Backend, DType
from ulr_array._checks import check_flag
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.dtypes import dtype_name, widest
from ulr_array._core.moments import Moments, all_reduce_moments, mapped, merged
from ulr_array._core.ridge import centre
from ulr_array._core.rows import prepare

_CHUNK_ENTRIES = 1 << 21


def moments(
    features: Array,
    targets: Array,
    *,
    classes: int | None = None,
    sample_weight: Array | None = None,
    check: bool = True,
) -> Moments:
    """Summarise rows in O(d² + d·k) numbers, from which `fit_head` gives their exact head.

    Args:
        features: (..., d), with any number of rows or none.
        targets, classes: As in `reduced_objective`.
        sample_weight: (...). Its scale is kept, and decides each side's share in a merge.
        check: Whether to read values on the host, and raise for bad ones. Without it they make
            the moments NaN, and weights that are all zero make them empty.
    """
    check_flag("check", check)
    backend, spec, batch = validate_and_flatten(
        features,
        targets,
        ridge=0.0,
        classes=classes,
        sample_weight=sample_weight,
        may_be_empty=True,
    )
    stats = gather(backend, spec, batch, widest(backend))
    checked = check and backend.is_readable(*batch.arrays()) and 0 not in features.shape
    if checked and not (is_sound(backend, stats) and stats.total_weight > 0):
        raise_for_values(backend, spec, batch)
        raise ValueError("features, targets or sample_weight overflow when squared; rescale them")
    return stats


def gather_stream(backend: Backend, stream: Stream) -> Moments:
    """The moments of every worker's stream, in one pass. Raises for bad values."""
    alone, dtype, stats = backend.among(None), widest(backend), None
    with raise_on_all_workers(backend), backend.full_precision():
        for part in stream:
            own = gather(*part, dtype)
            if not is_sound(alone, own) or not own.total_weight > 0:
                raise_for_values(*part, may_be_empty=True)
            stats = own if stats is None else merged(alone, stats, own)
    stats = all_reduce_moments(backend, stats or no_rows(backend, stream.spec, dtype))
    stream.require_weight(stats.total_weight)
    return stats


def no_rows(backend: Backend, spec: BatchSpec, dtype: DType) -> Moments:
    d, k = spec.width, spec.outputs
    shapes = [(), (), (d,), (k,), (d, d), (d, k), (k,)]
    arrays: list[Any] = [backend.xp.zeros(s, dtype=dtype, device=backend.device) for s in shapes]
    arrays += [spec.has_output_axis, dtype_name(backend, spec.dtype)]
    return Moments(*arrays)


def is_sound(backend: Backend, stats: Moments) -> bool:
    """Whether the moments are finite. Reads on the host."""
    xp = backend.xp
    sizes = xp.sum(backend.diagonal(stats.covariance)) + xp.sum(stats.target_variance)
    return bool(xp.isfinite(sizes + stats.total_weight))


def chunks(backend: Backend, spec: BatchSpec, entries: int) -> Iterator[slice]:
    """Runs of rows that bound the memory of a pass with this many entries a row."""
    size = spec.rows if backend.compiles else max(2048, _CHUNK_ENTRIES // entries)
    return (slice(i, min(i + size, spec.rows)) for i in range(0, spec.rows, size))


def gather(backend: Backend, spec: BatchSpec, batch: Batch, dtype: DType) -> Moments:
    """One worker's moments, reading nothing. Only a chunk of rows is widened at a time."""

    def of_chunk(rows: slice) -> Moments:
        weights = None if batch.weights is None else batch.weights[rows, :]
        part = Batch(
            batch.features[rows, :], batch.targets[rows, :], weights, 0.0, 0.0, *[None] * 3
        )
        plan = spec._replace(rows=rows.stop - rows.start), dtype
        return backend.run(moments_of, plan, part)

    with backend.full_precision():
        parts = map(of_chunk, chunks(backend, spec, spec.width + spec.outputs))
        return functools.reduce(functools.partial(merged, backend), parts)


def moments_of_all(
    backend: Backend, spec: BatchSpec, z: Array, y: Array, weights: Array
) -> Moments:
    """Every worker's moments, from rows that are already in the dtype of the arithmetic."""
    own = spec._replace(rows=z.shape[0], has_labels=False)
    batch = Batch(z, y, weights, 0.0, 0.0, None, None, None)
    return all_reduce_moments(backend, moments_of(backend.among(None), (own, z.dtype), batch))


def moments_of(backend: Backend, plan: tuple[BatchSpec, DType], batch: Batch) -> Moments:
    xp, (spec, dtype) = backend.xp, plan
    spec, m = spec._replace(intercept=True), spec.rows
    rows = prepare(backend, spec, batch, dtype)
    problem = centre(backend, spec, batch, rows, dtype, hurried=False)
    a, b = problem.a, problem.b
    if rows.weights is None:
        total = xp.full((), m, dtype=dtype, device=backend.device)
        concentration = 1 / total
    else:
        total = xp.sum(backend.cast(batch.weights, dtype))
        concentration = xp.sum(rows.weights * rows.weights) / m**2
    variance = backend.column_dots(b, b) / m
    if rows.valid is not True:
        variance = xp.where(rows.valid, variance, xp.full_like(variance, math.nan))
    z, y = (backend.cast(x.pivot, dtype) + x.offset for x in (problem.features, problem.targets))
    stats = Moments(
        total,
        concentration,
        z[0, :],
        y[0, :],
        a.mT @ a / m,
        backend.matmul(a.mT, b) / m,
        variance[0, :],
        spec.has_output_axis,
        dtype_name(backend, spec.dtype),
    )
    if batch.weights is None:
        return stats
    empty = xp.all(batch.weights == 0)
    return mapped(stats, lambda x: xp.where(empty, xp.zeros_like(total), x))


def raise_for_moments(backend: Backend, name: str, stats: Moments) -> None:
    if not is_sound(backend, stats):
        raise ValueError(
            f"{name} hold NaN or infinity; gather them with check=True to find the rows at fault"
        )
    if not stats.total_weight > 0:
        raise ValueError(f"{name} are empty; a head needs a row of positive weight")
