"""The damped linear problem: δ = argmin ‖r + Jδ‖² + μ‖δ‖².

It is a ridge regression of −r on the columns of J, and like the head's it has two forms:

    δ = −(JᵀJ + μI)⁻¹ Jᵀr  =  −Jᵀ(JJᵀ + μI)⁻¹ r.

The first factors a P × P matrix and the second an N × N one, so the smaller is taken. Forming
either matrix loses a damping below its rounding. A QR factorisation does not, at thrice the cost.
"""

from collections.abc import Callable
from typing import NamedTuple

from ulr_array._backends import Array
from ulr_array._core import ridge
from ulr_array._core.factor import factorise_by_qr
from ulr_array._core.gauss_newton.jacobian import Jacobian


class Damped(NamedTuple):
    solve: Callable[[Array], Array]  # from r to δ
    succeeded: Array  # (..., 1, 1)


def damped(J: Jacobian, damping: Array | float, by_qr: bool = False) -> Damped:
    residuals, parameters = J.shape
    is_primal = parameters <= residuals
    if by_qr:
        matrix = J.written_out()
        factor = factorise_by_qr(J.backend, matrix if is_primal else matrix.mT, 1, damping)
    else:
        factor = ridge.factorise(J.backend, J.gram() if is_primal else J.kernel(), damping)
    if is_primal:
        return Damped(lambda r: -factor.solve(J.transposed_times(r)), factor.succeeded)
    return Damped(lambda r: -J.transposed_times(factor.solve(r)), factor.succeeded)
