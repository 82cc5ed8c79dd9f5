import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import ulr_array as ulr
import ulr_reference as reference
from tests.support.libraries import assert_close, assert_same, open_library, using
from tests.support.problems import TOLERANCE, Poisson, base_problem, hard_problem, seeds
from ulr_array._online import system

TRUTH = np.random.default_rng(0).normal(size=(8, 3))


def stream(steps, rows=24, noise=1.0, loss="squared", drift=0.0):
    rng, truth = np.random.default_rng(1), TRUTH
    for _ in range(steps):
        z, truth = rng.normal(size=(rows, 8)), truth + drift * rng.normal(size=(8, 3))
        if loss == "logistic":
            yield z, np.argmax(z @ truth + rng.gumbel(size=(rows, 3)), axis=1)
        elif loss == "binary":
            yield z, (z @ truth + rng.logistic(size=(rows, 3)) > 0).astype(float)
        else:
            yield z, z @ truth + 2 + noise * rng.normal(size=(rows, 3))


def run(batches, state=None, update=ulr.update_head, **options):
    for z, y in batches:
        out, state = update(state or ulr.init_head(8, 3, like=z, **options), z, y)
    return out, state


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_every_backend_takes_the_same_steps(library, loss):
    batches = list(stream(12, loss=loss))
    batches[5] = batches[5][0] * np.nan, batches[5][1]
    update = jax.jit(ulr.update_head) if library.traced else ulr.update_head
    found = library.get(run([map(library.put, b) for b in batches], update=update, loss=loss))
    expected = run(batches, loss=loss)
    assert_same(found[0], expected[0])
    for ours, theirs in zip(*map(jax.tree.leaves, (found[1], expected[1])), strict=True):
        assert_close(ours, theirs, 1e-8)
    assert (found[1].steps, found[1].skipped) == (11, 1)


@pytest.mark.parametrize(
    "options", [{}, {"loss": "logistic"}, {"loss": "binary"}, {"method": "paper"}]
)
@pytest.mark.parametrize("name", ["cupy-simulated", "torch-meta"])
def test_a_step_never_waits_for_an_accelerator(name, options):
    with using(name) as library:
        z, y = map(library.put, next(stream(1, loss=options.get("loss", "squared"))))
        state = ulr.init_head(8, 3, like=z, **options)
        assert state.weight.device == z.device
        given = {"state": state, "features": z, "targets": y}
        library.assert_reads_nothing(ulr.update_head, given, ulr.update_head(**given))


@pytest.mark.parametrize("intercept", [True, False])
def test_a_fixed_memory_is_the_ridge_head_of_the_weighted_past(intercept):
    batches, options = list(stream(6)), {"ridge": 0.1, "intercept": intercept}
    out, state = run(batches, memory=0.5, prox=0, **options)
    weights = np.repeat([1, 1, 2, 4, 8, 16], 24).astype(float)
    z, y = map(np.concatenate, zip(*batches, strict=True))
    expected = reference.reduced_objective(z, y, sample_weight=weights, **options)
    assert_close(state.head.weight, expected.head.weight, 1e-12)
    assert_close(state.head.bias, expected.head.bias, 1e-12)
    assert_close(out.grad, 2 * expected.grad[-24:], 1e-12)


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"memory": 0, "ridge": 0.1}, {"ridge": 0.1}),
        ({"memory": 0, "ridge": 0.1, "prox": 0.5}, {"ridge": 0.1, "prox": 0.5}),
        ({"method": "paper"}, {"ridge": 1e-3}),
        ({"method": "paper", "loss": "binary"}, {"ridge": 1e-3, "prox": 1 / 16, "loss": "binary"}),
    ],
)
def test_the_papers_method_is_one_argument_away(given, same):
    *earlier, (z, y) = stream(3, loss=given.get("loss", "squared"))
    state = run(earlier, **given)[1]
    out, after = ulr.update_head(state, z, y)
    assert_same(out, reference.reduced_objective(z, y, previous=state.head, **same))
    assert_close(after.head.weight, out.head.weight, 0)


@pytest.mark.parametrize("noise", [1.0, 1e-3])  # the head with memory, and the batch's own
def test_the_gradient_is_the_values(noise):
    *earlier, (z, y) = stream(40, noise=noise, drift=0.01)
    state, direction = run(earlier)[1], np.random.default_rng(0).normal(size=z.shape) * 1e-7
    out, after = ulr.update_head(state, z, y)
    assert np.array_equal(out.head.weight, after.head.weight) == (noise == 1)
    above, below = (ulr.update_head(state, z + s * direction, y)[0].value for s in (1, -1))
    assert (above - below) / 2 == pytest.approx(np.sum(out.grad * direction), rel=1e-5)
    assert out.data_loss == pytest.approx(np.sum((out.head.predict(z) - y) ** 2) / 48)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_no_scale_or_offset_matters(loss, scale):
    batches, units = list(stream(30, loss=loss)), 1 / scale if loss == "squared" else 1
    out, state = run(batches, loss=loss)
    moved = run([((z + 100) * scale, y * units) for z, y in batches], loss=loss)
    assert_close(moved[0].grad * scale / units**2, out.grad, 1e-7)
    assert moved[1].span == pytest.approx(state.span)


def test_memory_grows_on_steady_data_and_shrinks_under_drift():
    spans = [run(stream(300, drift=drift))[1].span for drift in (0, 0.03, 0.3)]
    assert spans[0] > 50 > spans[1] > 3 > spans[2]


@pytest.mark.parametrize("loss", ["squared", "logistic", "binary"])
def test_the_stored_head_nears_the_full_fit_on_small_batches(loss):
    batches, classes = list(stream(500, rows=4, loss=loss)), 3 if loss == "logistic" else None
    z, y = map(np.concatenate, zip(*batches, strict=True))
    options = {"loss": loss, "classes": classes, "prox": 1e12}
    heads = run(batches, loss=loss)[1].head, ulr.fit_head(z, y, ridge=0, loss=loss, classes=classes)
    ours, best = (reference.reduced_objective(z, y, 0, previous=h, **options) for h in heads)
    assert ours.data_loss < 1.05 * best.data_loss


def test_a_loss_whose_curvature_explodes():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(150, 32, 8))
    batches = [(z, rng.poisson(np.exp(6 + z @ TRUTH / 8)).astype(float)) for z in features]
    state = run(batches, loss=Poisson(np))[1]
    assert state.skipped == 0
    assert_close(state.head.weight, TRUTH / 8, 0.03)


def test_a_head_trained_elsewhere_is_kept():
    z, y = next(stream(1, rows=4))
    state = ulr.init_head(8, 3, like=z, head=ulr.Head(TRUTH, np.full(3, 2.0)))
    assert_close(ulr.update_head(state, z, y)[1].head.weight, TRUTH, 0.1)


def step_by_the_reference(before, after, diagonal, z, y):
    """The default step as one ridge problem. Only its share, ridge and damping are the head's."""
    (m, d), share, intercept = z.shape, 1 / after.span, before.settings.intercept
    # The memory acts as rows of its mean and covariance, which the last head fits exactly.
    values, vectors = np.linalg.eigh(before.covariance)
    spread = (vectors * np.sqrt(d * values.clip(0))).T
    rows = before.mean + np.r_[spread, -spread]
    pull = after.ridge - (1 - share) * before.ridge
    out = reference.reduced_objective(
        np.r_[z, rows],
        np.r_[y, rows @ before.weight + before.bias],
        0.0,
        sample_weight=np.r_[np.full(m, share / m), np.full(2 * d, (1 - share) / (2 * d))],
        intercept=intercept,
        previous=reference.Head(before.weight * (1 - pull / diagonal), before.bias),
        prox=diagonal,
    )
    return out._replace(grad=out.grad[:m] / share)


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "auto"), ("float32", "float32"), ("float64", "auto")]
)
def test_the_default_never_skips_and_meets_the_bound(dtype, precision, monkeypatch):
    shapes = st.tuples(st.integers(1, 40), st.integers(1, 12), st.integers(1, 3))
    diagonals, judged, solve = [], [], system.solve
    monkeypatch.setattr(system, "solve", lambda *a: diagonals.append(float(a[4])) or solve(*a))

    @open_library("numpy").for_all(seed=seeds, shape=shapes, intercept=st.booleans())
    def check(seed, shape, intercept):
        m, d, k = shape
        z, y, _ = hard_problem(seed, (4 * m, d, k), "float64", False, False, intercept)
        z, y = ((x / (abs(x).max() or 1)).astype(dtype) for x in (z, y))
        state = ulr.init_head(d, k, like=z, intercept=intercept, precision=precision)
        for a, b in zip(np.split(z, 4), np.split(y, 4), strict=True):
            diagonals.clear()
            before, (out, state) = state, ulr.update_head(state, a, b)
            assert out.reliable
            if before.steps == 0 or diagonals[0] == 0:  # it has no memory yet, or no features
                continue
            right = step_by_the_reference(before, state, diagonals[0], a, b)
            assert_close(state.head.weight, right.head.weight, TOLERANCE[dtype], 1e-3)
            if not np.array_equal(out.head.weight, state.head.weight):  # the batch's own head
                right = reference.reduced_objective(a, b, diagonals[1], intercept=intercept)
                assert_close(out.head.weight, right.head.weight, TOLERANCE[dtype], 1e-3)
            scale = np.linalg.norm(b) * np.linalg.norm([before.weight, right.head.weight]) / m
            assert_close(out.grad, right.grad, TOLERANCE[dtype], 1e-2 * scale)
            judged.append(seed)

    assert len(judged) > 40


@pytest.mark.parametrize("options", [{}, {"method": "paper"}, {"loss": "logistic"}])
@pytest.mark.parametrize("fault", ["features", "label", "negative", "all zero"])
def test_a_bad_batch_is_skipped_or_raises(options, fault):
    *earlier, (z, y) = stream(3, loss="logistic")
    state, weights = run(earlier, **options)[1], np.ones(24) * (fault != "all zero")
    z[0, 0] = np.inf if fault == "features" else 0
    y[0], weights[0] = 3 if fault == "label" else 0, -1 if fault == "negative" else weights[0]
    out, after = ulr.update_head(state, z, y, sample_weight=weights)
    assert (out.reliable, np.isnan(out.value), out.grad.any()) == (False, True, False)
    expected = dataclasses.replace(state, skipped=1)
    assert jax.tree.all(jax.tree.map(np.array_equal, after, expected))
    with pytest.raises(ValueError, match=fault):
        ulr.update_head(state, z, y, sample_weight=weights, check=True)


def test_an_unreliable_solve_is_skipped():
    z, y = base_problem()
    state = ulr.init_head(32, 3, like=z, ridge=1e-18, prox=0)
    with pytest.warns(ulr.UnreliableWarning, match="skipped"):
        assert ulr.update_head(state, np.c_[z, z], y, check=True)[1].skipped == 1


def test_one_output_needs_no_axis_and_binary_takes_integers():
    z, y = base_problem("float32")
    state = ulr.init_head(16, 1, loss="binary", like=z)
    labels = y[:, 0] > 0
    outs = [ulr.update_head(state, z, t)[0] for t in (labels, 1 * labels, 1.0 * labels[:, None])]
    assert [out.head.weight.shape for out in outs] == [(16,), (16,), (16, 1)]
    assert outs[0].value == outs[1].value == outs[2].value


Z, Y = base_problem()
STATE = ulr.init_head(16, 3, like=Z)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: ulr.init_head(16, 3, like=Z, memory=1), ValueError, "below 1"),
        (lambda: ulr.init_head(16, 3, like=Z, memory=0.5, method="paper"), ValueError, "no memory"),
        (lambda: ulr.init_head(16, 1, like=Z, loss="logistic"), ValueError, "at least 2 classes"),
        (lambda: ulr.init_head(0, 3, like=Z), ValueError, "in_features"),
        (lambda: ulr.init_head(16, 3, like=[1.0]), TypeError, "like must be"),
        (lambda: ulr.init_head(8, 3, like=Z, head=STATE.head), ValueError, "head.weight has shape"),
        (lambda: ulr.update_head(STATE, Z[:, :5], Y), ValueError, "5 columns; this head takes 16"),
        (lambda: ulr.update_head(STATE, Z, Y[:, 0]), ValueError, "this head takes 3"),
        (lambda: ulr.update_head(STATE.head, Z, Y), TypeError, "init_head"),
        (lambda: ulr.update_head(STATE, jax.numpy.asarray(Z), Y), TypeError, "one library"),
        (
            lambda: ulr.update_head(ulr.init_head(16, 1, like=Z), Z, np.arange(256)),
            TypeError,
            "means labels",
        ),
    ],
)
def test_bad_input(call, error, match):
    with pytest.raises(error, match=match):
        call()
