"""`fit_head` for `Moments`."""

import math

from ulr_array._backends import Array, Backend, backend_of
from ulr_array._maths import attempts
from ulr_array._maths.batch import check_amount, check_flag, check_strength
from ulr_array._maths.head import Head
from ulr_array._maths.moments.gather import is_sound
from ulr_array._maths.moments.record import Moments, layout_of
from ulr_array._maths.moments.solve import solve_checked, solve_moments
from ulr_array._maths.objective import shaped_head


def raise_for_moments(backend: Backend, name: str, stats: Moments) -> None:
    if not is_sound(backend, stats):
        raise ValueError(
            f"{name} hold NaN or infinity; gather them with check=True to find the rows at fault"
        )
    if not stats.total_weight > 0:
        raise ValueError(f"{name} are empty; a head needs a row of positive weight")


def fit_moments(
    stats: Moments, ridge: Array | float, intercept: bool, precision: str = "auto"
) -> Head:
    """Under a tracer, a head that is not reliable is NaN."""
    check_flag("intercept", intercept)
    ridge = check_strength("ridge", ridge)
    arrays = {"moments": stats.covariance} | ({} if isinstance(ridge, float) else {"ridge": ridge})
    backend = backend_of(arrays)
    xp, layout = backend.xp, layout_of(backend, stats, intercept)
    attempts.arithmetics(backend, layout, precision)  # raises if it is not to be had
    if not backend.is_readable(*arrays.values()):
        decide_rank = isinstance(ridge, float) and ridge == 0 and not backend.on_accelerator
        *head, reliable = backend.run(solve_moments, (layout, decide_rank), stats, ridge)
        weight, bias = (xp.where(reliable, x, xp.full_like(x, math.nan)) for x in head)
        return shaped_head(backend, layout, weight, bias)
    raise_for_moments(backend, "the moments", stats)
    if not isinstance(ridge, float):
        check_amount("ridge", float(backend.detach(ridge)))
    weight, bias, reliable = solve_checked(backend, layout, stats, ridge)
    if backend.anywhere(~reliable):
        advice = attempts.remedy(
            backend, [stats.covariance.dtype], "raise ridge", "fit the rows themselves"
        )
        message = f"the head of these moments could not be shown to meet its error bound: {advice}"
        attempts.warn(message)
    return shaped_head(backend, layout, weight, bias)
