import numpy as np
import pytest
from hypothesis import find, settings

import ulr_array as ulr
from tests.support.libraries import assert_same, open_library
from tests.support.problems import TOLERANCE, Poisson
from ulr_array.testing import check_feature_map, check_loss, strategies

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(9, 3)), RNG.poisson(2, size=(9, 3)).astype(float)


class Altered:
    def __init__(self, change):
        self.change = change

    def apply(self, params, x):
        features, pullback = ulr.MLP([5, 4]).apply(params, x)
        return features, lambda upstream: self.change(pullback(upstream))


PARAMS = [p.astype(np.float32) for p in ulr.MLP([5, 4]).init(3, RNG)]


def test_a_pullback_is_passed_only_if_right(eager):
    arguments = list(map(eager.put, PARAMS)), eager.put(X)
    check_feature_map(Altered(list), *arguments)
    with pytest.raises(AssertionError, match=r"params\[2\] is wrong.*about 1.01 times"):
        check_feature_map(Altered(lambda g: [*g[:2], 1.01 * g[2], g[3]]), *arguments)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda g: g[:3], "3 arrays for 4 params"),
        (lambda g: [g[0].T, *g[1:]], r"params\[0\] has shape \(5, 3\)"),
        (lambda g: [g[0] * np.nan, *g[1:]], "NaN"),
    ],
)
def test_malformed_pullbacks(change, match):
    with pytest.raises(AssertionError, match=match):
        check_feature_map(Altered(change), PARAMS, X)


@pytest.mark.parametrize(
    ("methods", "match"),
    [
        ({"gradient": lambda x, y: np.exp(x) + y}, "loss.gradient is wrong"),
        ({"hessian_product": lambda x, y, v: v}, "loss.hessian_product is wrong"),
        ({"value": lambda x, y: np.sum(x)}, "loss.value has shape"),
        (
            {
                "value": lambda x, y: -np.sum(x * x, axis=-1) / 2,
                "gradient": lambda x, y: -x,
                "hessian_product": lambda x, y, v: -v,
            },
            "not convex",
        ),
    ],
)
def test_a_loss_is_passed_only_if_right(methods, match):
    check_loss(loss := Poisson(np), X, Y)
    vars(loss).update(methods)
    with pytest.raises(AssertionError, match=match):
        check_loss(loss, X, Y)


@pytest.mark.parametrize("loss", ["squared", "logistic", "binary"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_library_solves_the_drawn_problems(loss, dtype):
    drawn = strategies.problems(
        loss=loss, dtype=dtype, options=["sample_weight", "intercept", "prox"]
    )

    @open_library("numpy").for_all(problem=drawn)
    def check(problem):
        assert problem.features.dtype == dtype
        found = ulr.reduced_objective(*problem[:3], **problem.options)
        assert_same(found, problem.solve(), TOLERANCE[dtype])


def test_problems_shrink():
    quick = settings(derandomize=True, database=None)
    wide = find(strategies.problems(), lambda p: p.shape[1] > p.shape[0], settings=quick)
    assert (wide.shape, wide.ridge) == ((1, 2, 1), 1)
