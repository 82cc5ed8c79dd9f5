"""The standard deviation of a new target about the ridge head's prediction.

Take the ridge as a Gaussian prior on the weight. With n effective rows, the Gram matrix M of the
rows u = (z − μ, 1), and noise of variance σ², the variance at a new row is

    σ²·(1 + uᵀ(M + λ)⁻¹u/n).

The head spends γ = tr H of the rows, where H = (M + λ)⁻¹M. So for each output σ² is estimated as
n·misfit/(n − γ). That estimate has ν = (n − γ)²/(n − 2γ + tr H²) degrees of freedom, and Student's
t is wider than its scale by √(ν/(ν − 2)), which keeps ±1.96 deviations near 95% on few rows.

A head that passes through its rows has no misfit to go by. There σ² comes from the size of the
weight under the prior: it is n·(misfit + λ‖W‖²)/ν, with ν the rows less the intercept.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from ulr_array._backends import Array, Backend, backend_of
from ulr_array._core.dtypes import float_dtype, limits
from ulr_array._core.factor import Factor
from ulr_array._core.ridge import factorise, symmetric

if TYPE_CHECKING:
    from ulr_array._core.moments import Moments

_CHUNK_ENTRIES = 1 << 21


def _factor(backend: Backend, gram: Array, ridge: Array | float) -> Factor:
    """A direction with neither variance nor ridge gets so little that its error is huge."""
    precision = limits(backend, gram.dtype)
    lift = 4 * precision.eps * gram.shape[0] ** 0.5 * backend.diagonal(gram)
    return factorise(backend, gram + 0, ridge + lift + precision.tiny**0.5)


class ErrorBars(NamedTuple):
    origin: Array  # μ, (d,)
    factor: Factor  # of M + λ, with or without the intercept's row
    intercept: bool
    rows: Array  # n
    parameters: Array  # γ
    noise: Array  # σ² with Student's factor, (k,)

    @staticmethod
    def of_moments(
        backend: Backend, stats: "Moments", ridge: Array | float, intercept: bool
    ) -> "ErrorBars":
        """With no intercept, the moments must be about the origin."""
        xp, n, level = backend.xp, 1 / stats.concentration, int(intercept)
        factor = _factor(backend, stats.covariance, ridge)
        W, H = factor.solve(stats.cross_covariance), factor.solve(stats.covariance)
        gamma, squares = xp.linalg.trace(H) + level, xp.sum(H * H.mT) + level
        penalised = stats.target_variance - backend.column_dots(stats.cross_covariance, W)[0, :]
        misfit = penalised - backend.column_dots(factor.ridge * W, W)[0, :]
        terms = stats.target_variance + backend.column_dots(factor.variance * W, W)[0, :]
        rounding = 8 * limits(backend, W.dtype).eps * terms
        has_misfit, left = n - gamma > 0.5, n - gamma
        freedom = xp.where(has_misfit, left**2 / (left - gamma + squares), n - level)
        sums = n * xp.maximum(xp.where(has_misfit, misfit, penalised), rounding)
        noise = sums / xp.where(has_misfit, left, freedom) * (freedom / (freedom - 2))
        is_known = (freedom > 2) & (has_misfit | (ridge > 0))
        noise = backend.unless_true(is_known, noise, math.inf)
        return ErrorBars(stats.feature_mean, factor, intercept, n, gamma, noise)

    @staticmethod
    def of_errors(
        backend: Backend, origin: Array, gram: Array, ridge: Array, rows: Array, errors: Array
    ) -> "ErrorBars":
        """From M's lower triangle, and the outputs' `errors`."""
        gram = symmetric(backend, gram)
        factor = _factor(backend, gram, ridge)
        gamma = backend.xp.linalg.trace(factor.solve(gram))
        intercept = gram.shape[0] > origin.shape[0]
        return ErrorBars(origin, factor, intercept, rows, gamma, errors / (1 + gamma / rows))

    @property
    def errors(self) -> Array:
        """Each output's mean squared error on rows like those that were fitted."""
        return self.noise * (1 + self.parameters / self.rows)

    def std(self, features: Array) -> Array:
        """(..., k), in the features' dtype."""
        backend, d = backend_of({"features": features, "the head": self.origin}), self.origin.shape
        xp, dtype = backend.xp, float_dtype(backend, "features", features)
        if tuple(features.shape[-1:]) != tuple(d):
            raise ValueError(f"features has shape {tuple(features.shape)}; it needs (..., {d[0]})")
        z = xp.reshape(features, (math.prod(features.shape[:-1]), *d))
        size, has_level = max(256, _CHUNK_ENTRIES // d[0]), self.factor.variance.shape[0] > d[0]
        leverages = [xp.zeros((0, 1), dtype=self.origin.dtype, device=backend.device)]
        for start in range(0, z.shape[0], size):
            rows = backend.cast(z[start : min(start + size, z.shape[0]), :], self.origin.dtype)
            u = backend.shifted_with_ones(rows, self.origin) if has_level else rows - self.origin
            leverages.append(backend.column_dots(u.mT, self.factor.solve(u.mT)).mT)
        leverage = xp.concat(leverages) + int(self.intercept and not has_level)
        std = xp.sqrt(self.noise * (1 + leverage / self.rows))
        std = backend.unless_true(self.factor.succeeded, std, math.nan)
        return xp.reshape(backend.cast(std, dtype), (*features.shape[:-1], self.noise.shape[0]))
