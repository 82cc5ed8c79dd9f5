"""The counterexamples to the paper's statements as printed, and the conditions that we enforce."""

import dataclasses

import numpy as np
import pytest

from tests.library.bounds.worlds import mirrored
from ulr_array import bounds
from ulr_array.bounds import paper


def printed_equation_2(w):
    n, given = len(w.x), w.everywhere
    return bounds.sampling_factor(n, w.m) * n**2 * given.lipschitz**2 * given.radius**6 / w.ridge**4


def test_lemma_a2_fails_with_a_constant_of_1():
    w = mirrored(1.0)
    found = np.mean([error.total**2 for error in w.for_each_batch(paper.batch_error)])
    bound = paper.expected_batch_error(w.here, 1, width=1, params=1)
    assert bound > found > bound / (56 + 2.5)
    assert paper.expected_batch_error(w.everywhere, 1, width=1, params=1) == 58.5 * 11


@pytest.mark.parametrize(
    ("world", "ratio"),
    [(mirrored(100.0), 87), (mirrored(1e3), 8780), (mirrored(1e3, 2, signs=(1, -1, 1)), 3707)],
)
def test_no_constant_rescues_equation_2(world, ratio):
    found = np.mean(world.errors() ** 2)
    assert found / printed_equation_2(world) == pytest.approx(ratio, rel=1e-3)
    assert found <= bounds.mean_squared_error(world.everywhere, world.m)
    with pytest.raises(ValueError, match="needs ridge <="):
        paper.mean_squared_error(world.everywhere, world.m)


def test_lemma_a4_leaves_out_mu():
    w = mirrored(1e3, feature=0.0, mu=1.0)
    curvature = w.moved(np.array(1e-5)).whole()[1][0] / 1e-5
    printed = paper.smoothness(dataclasses.replace(w.everywhere, mu=0))
    assert (curvature, printed) == pytest.approx((0.9995, 0.0392), rel=1e-3)
    assert curvature <= paper.smoothness(w.everywhere)


def test_theorem_2_1_fails_for_a_large_ridge():
    # Batches of one row have no gradient, so θ never moves, and the 1/K term can be made nothing.
    w = mirrored(1e3)
    assert not w.solve(w.batches)[1].any()
    run = {"gap": w.whole()[0], "step": 1.0, "steps": 10**15}
    stuck = np.sum(w.whole()[1] ** 2)
    assert 8000 * printed_equation_2(w) < stuck <= bounds.convergence(w.everywhere, 1, **run)
    with pytest.raises(ValueError, match="needs ridge <="):
        paper.convergence(w.everywhere, 1, **run)


def test_the_constants():
    fixed = {"gap": 1.0, "step": 0.5, "smoothness": 1.0}
    assert paper.convergence_for_batches([3.0, 0.0], **fixed) == pytest.approx(
        16 / 11 + 32 / 11 * 4.5
    )
    assert bounds.convergence_for_batches([3.0, 0.0], **fixed) == 2 + 4.5
    # One row of two: a = ½, b = 1/√2, s = ¼, c = 1/√8, u = ⅜, v = ¾/√2, with r = ½ and ℓ = ¾.
    delta, eta = mirrored(1.0).for_each_batch(paper.batch_error)[0]
    means = 0.75 * (0.5**0.5 / 2 + 0.5 / 4)
    assert eta == pytest.approx(means + 0.75 * 0.5**0.5 / 2 + 0.375 / 4)
    assert delta == pytest.approx(means + 0.75 * (0.5**0.5 + 2**0.5 * (8**-0.5 + 0.25) + 0.25))


@pytest.mark.parametrize("bound", [bounds.batch_error, paper.batch_error])
def test_on_every_backend(eager, bound):
    rng, options = np.random.default_rng(0), {"ridge": 0.1, "classes": 3}
    arrays = rng.normal(size=(6, 2)), rng.integers(3, size=6), rng.normal(size=(6, 2, 4))
    found = bound(*map(eager.put, arrays), eager.put(np.array([0, 2, 3])), **options)
    assert found == pytest.approx(bound(*arrays, [0, 2, 3], **options))


W = mirrored(1.0)
ARRAYS, RUN = (W.features, W.labels, W.jacobians), {"gap": 1, "steps": 1}


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: dataclasses.replace(W.here, ridge=0), "ridge must be positive"),
        (lambda: dataclasses.replace(W.here, radius=np.nan), "radius must be finite"),
        (lambda: bounds.sampling_factor(5, 6), "only 5 rows"),
        (lambda: bounds.convergence(W.here, 1, step=10, **RUN), "needs step <="),
        (lambda: paper.descent(step=0.6, smoothness=1, gradient_norm=1, error=0), "step <= 0.5"),
        (lambda: bounds.convergence_for_batches([], gap=1, step=1, smoothness=1), "empty"),
        (
            lambda: paper.smoothness(dataclasses.replace(W.here, jacobian_lipschitz=None)),
            "needs jac",
        ),
        (lambda: bounds.batch_error(*ARRAYS, [0, 0], ridge=1, classes=2), "distinct rows"),
        (lambda: bounds.batch_error(*ARRAYS, [0], ridge=1, classes=1), "the label 1"),
        (lambda: paper.batch_error(*ARRAYS[:2], W.x, [0], ridge=1, classes=2), r"\(n, d, p\)"),
    ],
)
def test_conditions_are_enforced(call, match):
    with pytest.raises(ValueError, match=match):
        call()
