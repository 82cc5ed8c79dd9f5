"""A batch, as the quadratic model of its loss around the current head.

Each row's Hessian is replaced by c·I. The model is then a least-squares problem shared by all the
outputs, with row weights c and residuals r = g/c, and its moments say all there is to know of it.
For the squared loss c is 1 and the model is exact.
"""

from typing import NamedTuple

from ulr_array._backends import Array, Backend
from ulr_array._core.batch import BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.gather import moments_of_all
from ulr_array._core.losses import Expansion, RowLoss
from ulr_array._core.moments import Moments, about_origin
from ulr_array._core.newton.design import Design
from ulr_array._online.state import HeadState


class Summary(NamedTuple):
    """Means over the rows, weighted by c. With no intercept nothing is centred."""

    rows: Array  # their effective number
    mass: Array  # of c
    mean: Array  # (d,), divided by the mass
    covariance: Array  # (d, d)
    slope: Array  # (d, k), of the centred features times r
    level_slope: Array  # (k,), of r
    misfit: Array  # of ‖r‖²
    target_size: Array  # the targets' total variance for the squared loss, and otherwise None


def of_moments(backend: Backend, state: HeadState, stats: Moments) -> Summary:
    """For the squared loss, from the moments of features and targets."""
    xp = backend.xp
    stats = stats if state.settings.intercept else about_origin(stats)
    slope = stats.covariance @ state.weight - stats.cross_covariance
    level = stats.feature_mean @ state.weight + state.bias - stats.target_mean
    size = xp.sum(stats.target_variance)
    spread = size + xp.sum(state.weight * (slope - stats.cross_covariance))
    misfit = backend.clip(spread, low=0.0) + xp.sum(level * level)
    mass = stats.total_weight / stats.total_weight  # NaN if there are no rows
    rows = 1 / stats.concentration
    return Summary(rows, mass, stats.feature_mean, stats.covariance, slope, level, misfit, size)


def of_expansion(
    backend: Backend,
    spec: BatchSpec,
    loss: RowLoss,
    design: Design,
    expansion: Expansion,
    slopes: Array,
) -> Summary:
    """For any loss, from the slopes in the rows' predictions."""
    xp, dtype = backend.xp, slopes.dtype
    curvature = loss.safe_curvature(backend, expansion)
    # Rows that are fitted perfectly have neither slope nor curvature.
    curvature = curvature + limits(backend, dtype).eps * design.mean(backend, curvature)
    curvature = curvature + limits(backend, dtype).tiny ** 0.5
    weights = design.weighted(backend, curvature) / design.rows
    stats = moments_of_all(backend, spec, design.inputs, slopes / curvature, weights)
    stats = stats if spec.intercept else about_origin(stats)
    mass, level = stats.total_weight, stats.target_mean
    rows = xp.full_like(mass, design.rows)
    if design.weights is not None:
        rows = rows / design.mean(backend, design.weights)[0, 0]
    misfit = mass * (xp.sum(stats.target_variance) + xp.sum(level * level))
    covariance, slope = mass * stats.covariance, mass * stats.cross_covariance
    return Summary(rows, mass, stats.feature_mean, covariance, slope, mass * level, misfit, None)
