"""Solving Λ Δ = rhs, where Λ = E[u uᵀ ⊗ H] + diag(t) ⊗ I, by preconditioned conjugate gradients.

The two solvers differ only in the preconditioner. "dense" factors Λ itself, so the first
iteration solves the system and the others refine it. "cg" factors E[c u uᵀ] + diag(t), which is
n × n and shared by all classes. It takes out the conditioning of the features, and leaves the
iterations only the differences between rows' Hessians.

A loss that ignores shifts has H·1 = 0, so along equal changes to every class Λ is only diag(t),
which may be singular. That part of the step has a closed form, and the solve is kept to the
directions whose rows sum to zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ulr_array._backends import Array, Backend
from ulr_array._core.dtypes import limits
from ulr_array._core.newton.hessian import Hessian


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    progress: Array  # rᵀM⁻¹r; zero once a task has finished


@dataclass(frozen=True)
class System:
    backend: Backend
    hessian: Hessian
    diagonal: Array  # t, (n, 1)
    zero_sum: bool
    precondition: Callable[[Array], Array]
    energy: Array  # the diagonal of E[c u uᵀ], (n, 1)
    factored: Array  # (1, 1)

    def product(self, x: Array) -> Array:
        return self.hessian.product(x) + self.diagonal * x

    def project(self, x: Array) -> Array:
        return x - self.backend.row_sums(x) / x.shape[-1] if self.zero_sum else x

    def solve(self, rhs: Array, tolerance: Array | float, limit: int, may_read: bool) -> Array:
        """Stop at a relative residual of `tolerance`. The caller must check the true residual."""
        backend, xp = self.backend, self.backend.xp
        rhs = self.project(rhs)
        first = self.project(self.precondition(rhs))
        start = backend.inner(rhs, first)
        goal, zero, one = tolerance**2 * start, xp.zeros_like(start), xp.ones_like(start)

        def step(state: _State) -> _State:
            image = self.product(state.direction)
            curvature = backend.inner(state.direction, image)
            going = (state.progress > 0) & (curvature > 0)
            length = xp.where(going, state.progress / curvature, zero)
            residual = state.residual - length * image
            scaled = self.project(self.precondition(residual))
            progress = backend.inner(residual, scaled)
            progress = xp.where(going & (progress > goal), progress, zero)
            direction = scaled + (progress / xp.where(going, state.progress, one)) * state.direction
            return _State(state.solution + length * state.direction, residual, direction, progress)

        state = _State(xp.zeros_like(first), rhs, first, start)
        return backend.iterate(step, state, lambda s: s.progress > 0, limit, may_read).solution


def build_system(
    backend: Backend, hessian: Hessian, diagonal: Array, outputs: int, zero_sum: bool, dense: bool
) -> System:
    xp, k = backend.xp, outputs
    matrix = hessian.dense() if dense else hessian.gram()
    tasks, n = matrix.shape[:-2], diagonal.shape[-2]
    own = energy = backend.diagonal(matrix)
    added = diagonal

    def flat(x: Array) -> Array:
        return xp.reshape(x.mT, (*tasks, k * n, 1))

    def unflat(x: Array) -> Array:
        return xp.reshape(x, (*tasks, k, n)).mT

    if dense:
        by_class = unflat(own)
        energy = backend.row_sums(by_class) / k
        added = flat(diagonal + xp.zeros_like(by_class))
        if zero_sum:
            # Lift the unused directions with (11ᵀ/k) ⊗ the mean of the diagonal blocks.
            blocks = [matrix[..., c * n : (c + 1) * n, c * n : (c + 1) * n] for c in range(k)]
            lift = sum(blocks[1:], blocks[0]) / k**2
            matrix = matrix + xp.tile(lift, (*[1] * len(tasks), k, k))
    # A preconditioner need not be exact, and this keeps rounding from making it indefinite.
    precision = limits(backend, matrix.dtype)
    added = added + (4 * precision.eps * matrix.shape[-1] ** 0.5) * own
    added = xp.where(added + own == 0, xp.ones_like(added), added)
    lower, factored = backend.cholesky(backend.add_to_diagonal(matrix, added))

    def precondition(x: Array) -> Array:
        if dense:
            return unflat(backend.cholesky_solve(lower, flat(x)))
        return backend.cholesky_solve(lower, x)

    return System(backend, hessian, diagonal, zero_sum, precondition, energy, factored)


def newton_direction(
    system: System,
    loss_slope: Array,
    penalty_slope: Array,
    tolerance: Array | float,
    limit: int,
    may_read: bool,
) -> Array:
    """−Λ⁻¹(loss_slope + penalty_slope)."""
    backend, diagonal = system.backend, system.diagonal
    direction = system.solve(-(loss_slope + penalty_slope), tolerance, limit, may_read)
    if not system.zero_sum:
        return direction
    # Only the penalty has a slope along equal changes, and it has none where t is zero.
    common = backend.row_sums(penalty_slope) / penalty_slope.shape[-1]
    return direction - common / (diagonal + backend.cast(diagonal == 0, diagonal.dtype))
