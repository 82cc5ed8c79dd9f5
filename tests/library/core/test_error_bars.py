import numpy as np
import pytest
import torch
from himalaya.ridge import RidgeCV
from sklearn.linear_model import BayesianRidge

import ulr_array as ulr
from tests.support.libraries import assert_close
from ulr_array.sklearn import RandomFeatureRegressor, ULRRegressor
from ulr_array.torch import ReducedHead

NOISE = np.array([0.1, 2.0])


def rows(rng, n, weight):
    z = rng.normal(size=(n, len(weight))) + 3
    return z, z @ weight + NOISE * rng.normal(size=(n, 2))


def coverage(predictions, std, y):
    return np.mean(abs(predictions - y) < 1.96 * std, axis=0)


def test_bayesian_ridge_agrees(eager):
    rng = np.random.default_rng(0)
    z, y = rows(rng, 400, rng.normal(size=(30, 2)) / 4)
    z, far = z - z.mean(0), 6 * rng.normal(size=(9, 30))
    theirs = BayesianRidge().fit(z, y[:, 1])
    stats = ulr.moments(eager.put(z), eager.put(y[:, 1]))
    head = ulr.fit_head(stats, ridge=theirs.lambda_ / theirs.alpha_ / 400)
    found = eager.get(head.predictive_std(eager.put(far)))
    # It has no term for the intercept, and none for the uncertainty of the noise.
    np.testing.assert_allclose(found, theirs.predict(far, return_std=True)[1], rtol=6e-3)


@pytest.mark.parametrize("intercept", [True, False])
def test_least_squares_has_the_textbook_interval(intercept):
    rng = np.random.default_rng(0)
    (z, y), new = rows(rng, 12, rng.normal(size=(3, 2))), rng.normal(size=(2, 4, 3))
    u, v = (np.c_[x, np.ones((len(x), int(intercept)))] for x in (z, new.reshape(8, 3)))
    leverage = np.sum(v @ np.linalg.inv(u.T @ u) * v, axis=1, keepdims=True)
    expected = np.sqrt(np.linalg.lstsq(u, y)[1] / (12 - u.shape[1] - 2) * (1 + leverage))
    found = ulr.moments(z, y).predictive_std(new, ridge=0.0, intercept=intercept)
    assert_close(found, expected.reshape(2, 4, 2), 1e-9)


@pytest.mark.parametrize(("n", "d"), [(9, 4), (15, 8), (30, 60), (200, 10)])
def test_intervals_cover_also_with_few_rows(n, d):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        weight = rng.normal(size=(d, 2)) * NOISE
        (z, y), (new, truth) = rows(rng, n, weight), rows(rng, 40, weight)
        head = ulr.fit_head(ulr.moments(z, y), ridge=1 / n if d > n else 1e-8)
        covered.append(coverage(head.predict(new), head.predictive_std(new), truth))
    assert np.all(abs(np.mean(covered, axis=0) - 0.95) < 0.02)


def test_what_cannot_be_told_is_infinite_or_refused():
    z, y = rows(np.random.default_rng(0), 5, np.ones((6, 2)))
    for count in (5, 2):
        assert np.isinf(ulr.moments(z[:count], y[:count]).predictive_std(z, ridge=0.0)).all()
    with pytest.raises(ValueError, match=r"fit_head\(moments"):
        ulr.fit_head(z, y, ridge=1.0).predictive_std(z)
    with pytest.raises(ValueError, match="has not measured its errors"):
        ulr.init_head(6, 2, like=z).predictive_std(z)
    with pytest.raises(ValueError, match="needs loss='squared'"):
        ulr.init_head(6, 2, loss="huber", like=z).predictive_std(z)


@pytest.mark.parametrize("width", [8, 300])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_head_covers_in_training_and_after_a_refit(width, is_masked):
    rng = np.random.default_rng(0)
    weight, head = rng.normal(size=(width, 2)) / width**0.5, ReducedHead(width, 2, "squared")
    z, y, new, truth = map(torch.tensor, (*rows(rng, 12800, weight), *rows(rng, 3000, weight)))
    mask = torch.tensor(rng.random(y.shape) < (0.6 if is_masked else 1))
    batches = list(
        zip(*(x.split(64) for x in (z, y, mask if is_masked else mask[:, 0])), strict=True)
    )
    for part, targets, kept in batches:
        head(part, targets, mask=kept)
    for _ in range(2):
        found = coverage(head(new).numpy(), head.predictive_std(new).numpy(), truth.numpy())
        assert np.all(abs(found - 0.95) < 0.025)
        assert (head.predictive_std(30 * new) > 1.5 * head.predictive_std(new)).all()
        head.refit(batches)


@pytest.mark.parametrize("width", [8, 300])
def test_a_refit_has_the_error_bars_of_its_moments(width):
    rng = np.random.default_rng(0)
    z, y = map(torch.tensor, rows(rng, 400, rng.normal(size=(width, 2))))
    head = ReducedHead(width, 2, "squared").refit([(z, y)], ridge=0.01)
    expected = ulr.moments(z, y).predictive_std(2 * z, ridge=0.01)
    assert_close(head.predictive_std(2 * z), expected, 1e-8)
    if width == 8:
        twin = ReducedHead(width, 2, "squared")
        twin.load_state_dict(head.state_dict())
        assert_close(twin.predictive_std(2 * z), expected, 1e-8)


@pytest.mark.parametrize("kind", [ULRRegressor, RandomFeatureRegressor])
def test_estimators(kind):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, size=(5000, 2))
    y = 100 * (np.sin(x) + NOISE * rng.normal(size=x.shape))
    estimator = kind(random_state=0).fit(x[:2000], y[:2000])
    for _ in range(2):
        found = coverage(*estimator.predict(x[2000:], return_std=True), y[2000:])
        assert np.all(abs(found - 0.95) < 0.03)
        estimator.partial_fit(x[:2000], y[:2000])
    with pytest.raises(ValueError, match="solver='exact'"):
        RandomFeatureRegressor(solver="sgd", max_iter=1).fit(x, y).predict(x, return_std=True)


@pytest.mark.filterwarnings("ignore:Solving ridge is slower")
@pytest.mark.parametrize("shape", [(30, 6), (20, 25)])
def test_each_target_gets_himalayas_ridge(eager, shape):
    rng, ridges = np.random.default_rng(0), np.logspace(-3, 2, 4)
    z = rng.normal(size=shape)
    y = z @ rng.normal(size=(shape[1], 8)) * np.logspace(-2, 1, 8) + rng.normal(size=(len(z), 8))
    theirs = RidgeCV(len(z) * ridges, cv=len(z)).fit(z, y)
    options = {"ridges": ridges, "intercept": False, "per_target": True}
    found = eager.get(ulr.select_ridge(eager.put(z), eager.put(y), **options))
    assert len(set(found.ridge)) > 1
    assert_close(len(z) * found.ridge, theirs.best_alphas_, 1e-9)
    assert_close(found.head.weight, theirs.coef_, 1e-8)
    assert_close(2 * found.scores.min(axis=0), -theirs.cv_scores_, 1e-8)


@pytest.mark.parametrize("source", ["arrays", "moments", "holdout"])
def test_targets_in_any_units_choose_as_they_would_alone(source):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(80, 20))
    y = (z @ rng.normal(size=(20, 3)) + [30, 1e-3, 3] * rng.normal(size=(80, 3))) * [1e6, 1e-6, 1]

    def select(y, **options):
        if source == "holdout":
            options["holdout"] = ulr.moments(z[50:], y[50:])
        data = [ulr.moments(z[:50], y[:50])] if source == "moments" else [z[:50], y[:50]]
        return ulr.select_ridge(*data, **options)

    found = select(y, per_target=True)
    for target in range(3):
        alone = select(y[:, target], ridges=found.ridges)
        assert found.ridge[target] == alone.ridge
        assert_close(found.head.predict(z)[:, target], alone.head.predict(z), 1e-8)
        assert_close(found.head.predictive_std(z)[:, target], alone.head.predictive_std(z), 1e-3)
