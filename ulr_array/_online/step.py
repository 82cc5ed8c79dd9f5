"""One batch, from rows to the next state, on detached arrays and by a method fixed beforehand."""

import math
from dataclasses import replace
from typing import NamedTuple

from ulr_array._accuracy.fallback import SolveResult
from ulr_array._backends import Array, Backend, DType
from ulr_array._core.batch import Batch, BatchSpec
from ulr_array._core.dtypes import limits
from ulr_array._core.gather import moments_of_all
from ulr_array._core.losses import Custom, RowLoss
from ulr_array._core.moments import Moments
from ulr_array._core.newton.design import Design, build_design
from ulr_array._core.newton.line_search import backtrack
from ulr_array._core.newton.step import expansion_point
from ulr_array._online import summary
from ulr_array._online.batch_head import prefer_batch_head
from ulr_array._online.recursive_least_squares import Proposal, make_move, plan_move
from ulr_array._online.state import HeadState, mapped

_HALVINGS = 12


class Plan(NamedTuple):
    spec: BatchSpec
    dtype: DType  # of the arithmetic
    loss: RowLoss


def in_arithmetic(backend: Backend, state: HeadState, dtype: DType) -> HeadState:
    if state.mass.dtype == dtype:
        return state
    return mapped(state, lambda x: backend.cast(x, dtype) if x.dtype == state.mass.dtype else x)


def design_of(backend: Backend, plan: Plan, batch: Batch) -> tuple[Design, Array | bool]:
    """The rows with no column of ones, and whether their values are valid."""
    plain = plan.spec._replace(intercept=False)
    setting = build_design(backend, plain, batch, plan.loss, plan.dtype)
    return setting.design, setting.valid


def propose_squared(
    backend: Backend, plan: Plan, state: HeadState, stats: Moments
) -> tuple[Proposal, HeadState]:
    state = in_arithmetic(backend, state, plan.dtype)
    batch = summary.of_moments(backend, state, stats)
    move = plan_move(backend, plan.spec, state, batch)
    proposal, state = make_move(backend, move, 1.0)
    # The ridge that float32 needs would bias the batch head by more than it gains.
    if state.settings.memory is None and plan.dtype != backend.xp.float32:
        return prefer_batch_head(backend, plan.spec, move, batch, proposal, state)
    return proposal, state


def _propose_newton(
    backend: Backend, plan: Plan, state: HeadState, batch: Batch, design: Design
) -> tuple[Proposal, HeadState]:
    xp, loss = backend.xp, plan.loss
    state = in_arithmetic(backend, state, plan.dtype)
    start = design.predict(state.weight) + state.bias
    around = expansion_point(backend, design, batch, start)
    expansion = loss.expand(backend, around, design.targets)
    slopes = expansion.gradient
    if batch.expansion is not None:
        slopes = slopes + expansion.precise_product(start - around)
    model = summary.of_expansion(backend, plan.spec, loss, design, expansion, slopes)
    move = plan_move(backend, plan.spec, state, model)

    # c·I may understate the curvature along the step. Stop where the batch's own would.
    moved = design.predict(move.weight) + (move.level - move.merged.mean @ move.weight)
    curvature = move.share * design.mean(backend, moved * expansion.product(moved))[0, 0]
    length = xp.where(curvature > move.fall, move.fall / curvature, xp.ones_like(curvature))
    if isinstance(loss, Custom):  # whose curvature may grow without bound

        def objective(fraction: Array | float) -> Array:
            losses = loss.value(backend, start + (fraction * length) * moved, design.targets)
            penalty = make_move(backend, move, xp.sum(fraction * length))[0].penalty
            return design.mean(backend, losses) + penalty

        before = objective(0.0)
        length = length * backtrack(backend, objective, before, before * 0, _HALVINGS, False)[0, 0]
    return make_move(backend, move, length)


def score_rows(backend: Backend, plan: Plan, design: Design, proposal: Proposal) -> SolveResult:
    """The value and its gradient on these rows, at the proposed head."""
    xp, spec, weight = backend.xp, plan.spec, proposal.weight
    bias = proposal.level - proposal.origin @ weight
    if plan.dtype == xp.float32:  # which an offset in the features would leave few digits
        predictions = (design.inputs - proposal.origin) @ weight + proposal.level
    else:
        predictions = design.predict(weight) + bias
    data_loss = design.mean(backend, plan.loss.value(backend, predictions, design.targets))
    slopes = plan.loss.expand(backend, predictions, design.targets).gradient
    slopes = backend.cast(design.weighted(backend, slopes), spec.dtype)
    grad = backend.gemm(slopes, backend.cast(weight / design.rows, spec.dtype).mT, 1.0)
    value = data_loss + proposal.penalty
    fits = xp.max(xp.abs(weight)) * xp.sqrt(1 + xp.abs(value)) < limits(backend, spec.dtype).largest
    return SolveResult(value, data_loss, grad, weight, bias[None, :], proposal.reliable & fits)


def commit_or_skip(backend: Backend, old: HeadState, new: HeadState, reliable: Array) -> HeadState:
    """The new state, or else the old one with one more batch skipped."""
    xp = backend.xp
    if new.mass.dtype == old.mass.dtype and backend.is_known_true(reliable):
        return replace(new, steps=old.steps + 1)
    state = mapped(old, lambda x, y: xp.where(reliable, backend.cast(y, x.dtype), x), new)
    taken = backend.cast(reliable, old.steps.dtype)
    return replace(state, steps=old.steps + taken, skipped=old.skipped + (1 - taken))


def is_finite(backend: Backend, state: HeadState) -> Array:
    """NaN anywhere in a step reaches one of these."""
    scalars = state.wanted_span + state.lag_signal + state.noise + state.batch_error
    return backend.xp.isfinite(scalars + backend.xp.sum(state.bias))


def void_unless_reliable(backend: Backend, result: SolveResult, old: HeadState) -> SolveResult:
    """NaN for the value, zero for the gradient, and the old head."""
    if backend.is_known_true(result.reliable[0, 0]):
        return result
    xp, (value, data_loss, grad, weight, bias, reliable) = backend.xp, result
    nan = xp.full_like(value, math.nan)
    fallbacks = (nan, nan, xp.zeros_like(grad[:1, :1]), old.weight, old.bias)
    pairs = zip((value, data_loss, grad, weight, bias), fallbacks, strict=True)
    return SolveResult(
        *[*[xp.where(reliable, x, backend.cast(y, x.dtype)) for x, y in pairs], reliable]
    )


def conclude(
    backend: Backend, _: None, result: SolveResult, old: HeadState, new: HeadState
) -> tuple[SolveResult, HeadState]:
    result = result._replace(reliable=result.reliable & is_finite(backend, new))
    state = commit_or_skip(backend, old, new, result.reliable[0, 0])
    return void_unless_reliable(backend, result, old), state


def tuned_step(
    backend: Backend, plan: Plan, state: HeadState, batch: Batch
) -> tuple[SolveResult, HeadState]:
    design, valid = design_of(backend, plan, batch)
    if state.settings.is_squared:
        stats = moments_of_all(backend, plan.spec, design.inputs, design.targets, design.weights)
        proposal, new = propose_squared(backend, plan, state, stats)
    else:
        proposal, new = _propose_newton(backend, plan, state, batch, design)
    result = score_rows(backend, plan, design, proposal)
    return conclude(backend, None, result._replace(reliable=result.reliable & valid), state, new)
