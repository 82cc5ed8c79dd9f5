"""The reference's `reduced_objective`: shapes, tasks, and an estimate of its own error."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulr_reference.newton import solve_newton
from ulr_reference.records import Answer, Floats, Head, Options, Reduced, Task
from ulr_reference.squared import solve_by_output, solve_squared

_EPS = float(np.finfo(np.float64).eps)


def reduced_objective(
    features: ArrayLike,
    targets: ArrayLike,
    ridge: float,
    *,
    loss: Any = "squared",
    classes: int | None = None,
    sample_weight: ArrayLike | None = None,
    intercept: bool = True,
    previous: Any = None,
    prox: float = 0.0,
    expansion: ArrayLike | None = None,
    task_axes: int = 0,
    class_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    pos_weight: ArrayLike | None = None,
    delta: float | None = None,
) -> Reduced:
    """The reduced objective in float64, with the arguments of `ulr_array.reduced_objective`.

    `previous` is anything with a `weight` and a `bias`.
    """
    if not (ridge >= 0 and prox >= 0):
        raise ValueError(f"ridge and prox must be at least 0; got {ridge} and {prox}")
    if previous is None and (prox > 0 or loss != "squared"):
        raise ValueError("prox, and any loss but the squared one, need previous, the last head")
    given = np.asarray(features)
    z, leading, d = given.astype(np.float64), given.shape[:-1], given.shape[-1]
    weights = np.ones(leading) if sample_weight is None else np.asarray(sample_weight, np.float64)
    is_by_output = weights.shape[:-1] == leading and weights.ndim > len(leading)
    if not (is_by_output or weights.shape == leading) or not np.all(
        np.isfinite(weights) & (weights >= 0)
    ):
        raise ValueError(f"sample_weight must be finite, at least 0 and of shape {leading}")
    entries, weights = (weights, weights.mean(axis=-1)) if is_by_output else (None, weights)
    y = _numeric_targets(np.asarray(targets), classes, weights > 0)
    outputs = y.shape[len(leading) :]
    y = y.reshape(*leading, -1)
    y = y if entries is None else np.where(entries > 0, y, 0.0)
    tasks, k = leading[:task_axes], y.shape[-1]
    last = Head(np.zeros((*tasks, d, k)), np.zeros((*tasks, k)))
    if previous is not None:
        last = Head(
            np.asarray(previous.weight, np.float64).reshape(*tasks, d, k),
            np.asarray(previous.bias, np.float64).reshape(*tasks, k),
        )

    # The rank cutoff is the library's documented one: it is part of the problem's definition.
    narrow = given.dtype.itemsize <= (4 if given.dtype.kind == "f" else 2)
    cutoff = 16 * (float(np.finfo(np.float32).eps) if narrow else _EPS) * np.sqrt(d)
    settings: dict[str, Any] = {"ridge": float(ridge), "prox": float(prox), "intercept": intercept}
    solve: Callable[[Task], Answer] = partial(solve_squared, cutoff=cutoff, **settings)
    if loss != "squared":
        omega, pi = (1.0 if x is None else x for x in (class_weight, pos_weight))
        options = Options(omega, label_smoothing, pi, delta or 1.0, bool(classes))
        solve = partial(solve_newton, loss=loss, options=options, **settings)
    elif is_by_output:
        solve = partial(solve_by_output, cutoff=cutoff, **settings)
    around = None if expansion is None else np.asarray(expansion, np.float64).reshape(y.shape)

    value, data_loss, error = np.zeros(tasks), np.zeros(tasks), np.zeros(tasks)
    grad, weight, bias = np.zeros(z.shape), np.zeros((*tasks, d, k)), np.zeros((*tasks, k))
    for at in np.ndindex(tasks):
        live = weights[at] > 0
        if not live.any():
            raise ValueError("sample_weight is all zero")
        shares = weights[at][live][:, None] / weights[at].max()
        head = Head(last.weight[at], last.bias[at])
        task = Task(
            z[at][live],
            y[at][live],
            shares / shares.sum(),
            head,
            None if around is None else around[at][live],
            None if entries is None else entries[at][live] / weights[at][live][:, None],
        )
        for name, x in (("features", task.features), ("targets", task.targets)):
            if not np.all(np.isfinite(x)):
                raise ValueError(f"{name} holds NaN or infinity")
        answer = solve(task)
        value[at], data_loss[at], grad[at][live], weight[at], bias[at] = answer
        error[at] = _own_error(solve, task, answer, intercept)
        if loss != "squared":
            error[at] = np.maximum(error[at], _cancellation(head.weight, answer.weight))
    head = Head(weight.reshape((*tasks, d, *outputs)), bias.reshape((*tasks, *outputs)))
    return Reduced(value, data_loss, grad, head, error)


def _numeric_targets(targets: np.ndarray[Any, Any], classes: int | None, live: Any) -> Floats:
    if (targets.dtype.kind in "iu") != (classes is not None):
        raise TypeError("targets must be integer labels with classes=, or else floating point")
    if targets.shape[: live.ndim] != live.shape or targets.ndim > live.ndim + (classes is None):
        raise ValueError(f"targets has shape {targets.shape}; the rows have shape {live.shape}")
    if classes is None:
        return targets.astype(np.float64)
    if np.any(((targets < 0) | (targets >= classes)) & live):
        raise ValueError(f"targets must be labels in 0..{classes - 1}")
    return np.asarray(targets[..., None] == np.arange(classes), np.float64)


def _cancellation(start: Floats, end: Floats) -> float:
    """A step is rounded at the size of its start, and moved inputs may round the same way."""
    rounding, size = _EPS * np.linalg.norm(start), np.linalg.norm(end)
    return float(rounding / size) if size > 0 else np.inf if rounding > 0 else 0.0


def _own_error(solve: Callable[[Task], Answer], task: Task, answer: Answer, centred: bool) -> float:
    """Solve again with the inputs moved by a few roundings, and see how far the answer moves.

    A stable method returns the exact answer for inputs about that far from the true ones.
    """
    rng = np.random.default_rng(0)

    def jitter(x: Floats, keep_constants: bool = centred) -> Floats:
        # Centring makes a constant column exactly zero, so then it has no rounding.
        moves = np.ptp(x, axis=0) > 0 if keep_constants else True
        return np.asarray(x * (1 + 4 * _EPS * moves * rng.standard_normal(x.shape)))

    worst = _EPS
    for _ in range(3):
        previous = Head(*(jitter(x, keep_constants=False) for x in task.previous))
        other = solve(
            task._replace(
                features=jitter(task.features), targets=jitter(task.targets), previous=previous
            )
        )
        for ours, theirs in ((answer.grad, other.grad), (answer.weight, other.weight)):
            change, size = np.linalg.norm(ours - theirs), np.linalg.norm(ours)
            if change > 0:
                worst = max(worst, float(2 * change / size) if size > 0 else np.inf)
    return worst
