import ast
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import ulr_reference as reference
from tests.support.exact import exact_objective
from tests.support.libraries import assert_close
from tests.support.problems import base_problem, class_problem, hard_problem


def test_imports_only_numpy_and_the_standard_library():
    imported = set()
    for path in Path(reference.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add((getattr(node, "module", None) or node.names[0].name).split(".")[0])
    assert imported - sys.stdlib_module_names == {"numpy", "ulr_reference"}


def test_matches_scikit_learns_ridge():
    z, y = base_problem()
    weights = np.random.default_rng(0).random(len(z))
    theirs = Ridge(alpha=0.1 * weights.sum()).fit(z, y, sample_weight=weights)
    head = reference.reduced_objective(z, y, 0.1, sample_weight=weights).head
    assert_close(head.weight, theirs.coef_.T, 1e-12)
    assert_close(head.bias, theirs.intercept_, 1e-11)


def test_its_error_estimate_holds_against_100_digits():
    estimates = []
    for seed in range(60):
        shape = (5, 9, 2) if seed % 2 else (14, 4, 2)
        z, y, options = hard_problem(seed, shape, "float64", seed % 3 == 0, seed % 5 == 0, True)
        ours, exact = reference.reduced_objective(z, y, **options), exact_objective(z, y, **options)
        if ours.error < 1e-2:
            assert_close(ours.grad, exact.grad, 10 * ours.error)
            assert_close(ours.head.weight, exact.head.weight, 10 * ours.error)
        estimates.append(ours.error)
    assert np.median(estimates) < 1e-7


@pytest.mark.parametrize("loss", ["squared", "logistic", "binary"])
def test_gradient_matches_finite_differences(loss):
    rng = np.random.default_rng(0)
    z, y, last = class_problem(rng, (7, 3, 3), loss)
    options = {
        "loss": loss,
        "previous": last,
        "prox": 0.2,
        "sample_weight": rng.random(7),
        "expansion": rng.normal(size=y.shape),
    }
    expected = reference.finite_difference_gradient(
        lambda z: reference.reduced_objective(z, y, 0.1, **options).value, z
    )
    assert_close(reference.reduced_objective(z, y, 0.1, **options).grad, expected, 1e-8)


def test_the_papers_formula_for_the_parameters():
    rng = np.random.default_rng(0)
    x, y, theta = rng.normal(size=(9, 2)), rng.normal(size=(9, 2)), rng.normal(size=6)

    def features(theta):
        return np.tanh(x @ theta.reshape(2, 3))

    def f(theta):
        return reference.reduced_objective(features(theta), y, 0.1).value + 0.3 * theta @ theta / 2

    jacobian = reference.finite_difference_jacobian(features, theta)
    found = reference.parameter_gradient(features(theta), y, jacobian, theta, ridge=0.1, mu=0.3)
    assert_close(found, reference.finite_difference_gradient(f, theta), 1e-9)


def test_nists_certified_values_for_the_problems_that_are_formulas():
    x = np.arange(21.0)[:, None] ** np.arange(1, 6)
    wampler1 = reference.reduced_objective(x, 1 + x.sum(axis=1), 0).head
    np.testing.assert_allclose(np.r_[wampler1.bias, wampler1.weight], 1, rtol=1e-8)
    x = np.arange(60.0, 71)
    noint1 = reference.reduced_objective(x[:, None], x + 70, 0, intercept=False).head
    np.testing.assert_allclose(noint1.weight, 2.07438016528926, rtol=1e-14)


def test_its_error_covers_a_single_row_without_an_intercept():
    z, y = np.array([[-2.6e10, 2.4e10, 3.8e10, -2.1e10, -2.8e10]]), np.array([[0.038, 0.044]])
    out, right = (
        solve(z, y, 2.5e-12, intercept=False)
        for solve in (reference.reduced_objective, exact_objective)
    )
    assert_close(right.head.weight, out.head.weight, out.error)
    assert_close(right.grad, out.grad, out.error)


@pytest.mark.parametrize("scales", [[1e-13, 1e-8, 1e-14, 1e-6], [0, 1e-21, 0, 1e-19]])
def test_no_ridge_on_columns_of_unlike_scales(scales):
    """With z = u·vᵀ, the least head is v·uᵀy / ‖u‖²‖v‖²."""
    u, v, y = np.array([1.0, 4, -2]), np.array(scales), np.array([[1.0], [4.001], [-2]])
    out = reference.reduced_objective(np.outer(u, v), y, 0.0, intercept=False)
    weight = np.outer(v, u @ y) / (u @ u * (v @ v))
    assert_close(out.head.weight, weight, 1e-12)
    assert_close(out.grad, (np.outer(u, v) @ weight - y) @ weight.T / 3, 1e-9)


def test_its_error_covers_a_newton_step_that_cancels_its_start():
    """With no features and no pull, the ridge takes the head to exactly zero."""
    z, y = np.zeros((2, 1)), np.array([[0.0, 1], [0, 1]])
    for start in np.random.default_rng(0).normal(size=(200, 1, 2)) * 1e10:
        last = reference.Head(start, np.zeros(2))
        out = reference.reduced_objective(z, y, 6e-8, loss="binary", previous=last, intercept=False)
        assert out.error >= 0.5 or not out.head.weight.any()
