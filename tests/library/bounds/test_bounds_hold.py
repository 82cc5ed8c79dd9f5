"""Each claim gives what happened and its bound. Expectations are exact, over all batches."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings, target

from tests.library.bounds.worlds import worlds
from tests.support.libraries import EXAMPLES
from ulr_array import bounds
from ulr_array.bounds import paper


def head_norm(w):
    found = np.linalg.norm(w.solve(w.batches)[0].head.weight, axis=(1, 2))
    return found, [bounds.head_norm(w.here, spread) for spread in w.spreads()]


def head_spectral_norm(w):
    found = np.linalg.norm(w.solve(w.batches)[0].head.weight, 2, axis=(1, 2))
    return found, bounds.head_spectral_norm(w.here)


def papers_head_norm(w):
    return head_spectral_norm(w)[0], paper.head_norm(w.here, w.m)


def gradient_norm(w):
    found = np.linalg.norm(w.solve(w.batches)[1] - w.mu * w.theta.ravel(), axis=1)
    return found, [bounds.gradient_norm(w.here, spread) for spread in w.spreads()]


def lemma_a3(w):
    found = np.mean(np.sum((w.x[w.batches].mean(axis=1) - w.x.mean(axis=0)) ** 2, axis=1))
    return found, bounds.sampling_variance(w.x, w.m)


def covariance_error(w):
    def covariance(rows):
        a, b = w.features[rows], w.x[rows]
        return a.T @ (b - b.mean(axis=0)) / len(a)

    errors = [np.sum((covariance(rows) - covariance(slice(None))) ** 2) for rows in w.batches]
    return np.mean(errors), bounds.covariance_error(w.features, w.x, w.m)


def batch_error(w):
    return w.errors(), w.for_each_batch(bounds.batch_error)


def lemma_a1(w):
    return w.errors(), [error.total for error in w.for_each_batch(paper.batch_error)]


def lemma_a2(w):
    sizes = {"width": w.theta.shape[1], "params": w.theta.size}
    return np.mean(np.square(lemma_a1(w)[1])), paper.expected_batch_error(w.here, w.m, **sizes)


def mean_squared_error(w):
    return np.mean(w.errors() ** 2), bounds.mean_squared_error(w.here, w.m)


def equation_2(w):
    if w.ridge <= len(w.x) * w.here.radius**2:
        return np.mean(w.errors() ** 2), paper.mean_squared_error(w.here, w.m)
    with pytest.raises(ValueError, match="false beyond it"):
        paper.mean_squared_error(w.here, w.m)
    return 0, 0


def optimism(w):
    gap = w.whole()[0] - w.mu * np.sum(w.theta**2) / 2 - w.solve(w.batches)[0].value.mean()
    return gap, bounds.optimism(w.here, w.m, bounds.label_spread(w.labels, w.classes))


def larger_batches_are_less_optimistic(w):
    larger = np.array(list(itertools.combinations(range(len(w.x)), min(w.m + 1, len(w.x)))))
    return w.solve(w.batches)[0].value.mean(), w.solve(larger)[0].value.mean()


def smoothness(w):
    # Secants along each parameter, and toward zero, where the curvature is greatest.
    moves, grad = [*(1e-3 * np.eye(w.theta.size)), -w.theta.ravel()], w.whole()[1]
    found = [np.linalg.norm(w.moved(x).whole()[1] - grad) / np.linalg.norm(x) for x in moves]
    return found, bounds.smoothness(w.everywhere, bounds.label_spread(w.labels, w.classes))


def lemma_a4(w):
    return smoothness(w)[0], paper.smoothness(w.everywhere)


def descent(w, module=bounds):
    (value, grad), constant = w.whole(), bounds.smoothness(w.everywhere)
    fixed = {"step": module.safe_step(constant), "smoothness": constant}
    found = [w.moved(-fixed["step"] * g).whole()[0] for g in w.solve(w.batches)[1]]
    size = np.linalg.norm(grad)
    return found, [value + module.descent(gradient_norm=size, error=e, **fixed) for e in w.errors()]


def equation_4(w):
    return descent(w, paper)


def any_batches(w, module=bounds):
    """Along the run that always takes the worst batch."""
    constant, start, sizes, errors = bounds.smoothness(w.everywhere), w.whole()[0], [], []
    fixed = {"step": module.safe_step(constant), "smoothness": constant}
    for _ in range(3):
        each = w.errors()
        sizes.append(np.sum(w.whole()[1] ** 2))
        errors.append(each.max())
        w = w.moved(-fixed["step"] * w.solve(w.batches)[1][each.argmax()])
    gap = max(0, start - w.whole()[0])  # tighter than f(θ₀) − f*, and all that the proof uses
    return min(sizes), module.convergence_for_batches(errors, gap=gap, **fixed)


def lemma_a6_and_theorem_a5(w):
    return any_batches(w, paper)


def convergence(w, module=bounds):
    """Over every sequence of two batches."""
    step = module.safe_step(bounds.smoothness(w.everywhere))
    second = [w.moved(-step * g) for g in w.solve(w.batches)[1]]
    found = min(np.mean([np.sum(v.whole()[1] ** 2) for v in level]) for level in ([w], second))
    return found, module.convergence(w.everywhere, w.m, gap=w.whole()[0], step=step, steps=2)


def theorem_2_1(w):
    return convergence(w, paper) if w.ridge <= len(w.x) * w.theta.shape[1] else (0, 0)


SHARP = [head_norm, head_spectral_norm, gradient_norm, lemma_a3, batch_error, optimism, smoothness]
OTHERS = [
    *(papers_head_norm, covariance_error, lemma_a1, lemma_a2, mean_squared_error, equation_2),
    *(larger_batches_are_less_optimistic, lemma_a4, descent, equation_4, any_batches),
    *(lemma_a6_and_theorem_a5, convergence, theorem_2_1),
]


def search(claim, examples, factor=1.0):
    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate, Phase.target],
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(worlds)
    def check(world):
        found, bound = map(np.asarray, claim(world))
        ratio = float(np.max(found / (factor * bound + 1e-11)))
        target(ratio)
        assert ratio <= 1 + 1e-8, "the bound is broken"

    check()


@pytest.mark.parametrize("claim", SHARP + OTHERS)
def test_the_bound_holds(claim):
    search(claim, EXAMPLES)


@pytest.mark.parametrize("claim", SHARP)
def test_a_sharp_bound_shrunk_by_a_tenth_is_caught(claim):
    with pytest.raises(AssertionError, match="the bound is broken"):
        search(claim, 2000, factor=0.9)
