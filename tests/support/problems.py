"""Problems for the tests, drawn in NumPy."""

import numpy as np
from array_api_compat import array_namespace
from hypothesis import strategies as st

import ulr_reference

TOLERANCE = {"float32": 1e-3, "float64": 1e-6}
seeds = st.integers(0, 2**32 - 1)
shapes = st.tuples(st.integers(2, 24), st.integers(1, 12), st.integers(1, 4))
class_shapes = st.tuples(st.integers(2, 24), st.integers(1, 8), st.integers(2, 4))
ridges = st.sampled_from([1e-3, 1e-1, 10.0])


def base_problem(dtype="float64"):
    """256 rows of 16 standard normal features, and 3 linear targets with a little noise."""
    rng = np.random.default_rng(0)
    z = rng.standard_normal((256, 16))
    y = z @ rng.standard_normal((16, 3)) + 0.1 * rng.standard_normal((256, 3))
    return z.astype(dtype), y.astype(dtype)


def random_head(rng, *shape):
    return ulr_reference.Head(rng.normal(size=shape), rng.normal(size=shape[:-2] + shape[-1:]))


def _hard_features(rng, m, d):
    rank = min(m, d)
    kind = rng.choice(["decay", "collapsed", "one small", "relu", "repeats"])
    mixing = np.linalg.qr(rng.normal(size=(d, rank)))[0].T
    decades = rng.uniform(0, 9)
    if kind == "decay":
        z = rng.normal(size=(m, rank)) * np.logspace(0, -decades, rank) @ mixing
    elif kind == "collapsed":
        few = rng.integers(1, rank + 1)
        z = rng.normal(size=(m, few)) @ mixing[:few]
    elif kind == "one small":
        z = rng.normal(size=(m, rank)) * np.r_[np.ones(rank - 1), 10**-decades] @ mixing
    elif kind == "relu":
        z = np.maximum(rng.normal(size=(m, 3)) @ rng.normal(size=(3, d)) + rng.normal(size=d), 0)
    else:
        z = rng.normal(size=(m, d))[rng.integers(m, size=m)][:, rng.integers(d, size=d)]
    if rng.random() < 0.25:
        z = z * 10 ** rng.uniform(-3, 3, d)
    if rng.random() < 0.2:
        z = z * np.exp(2 * rng.normal(size=(m, 1)))
    return z


def hard_problem(seed, shape, dtype, weighted, pulled, intercept):
    """Features, targets and options over a wide range of conditioning, scale, noise and ridge."""
    rng, (m, d, k) = np.random.default_rng(seed), shape
    z = _hard_features(rng, m, d)
    noise = 10 ** rng.uniform(-9, 1, k if rng.random() < 0.3 else 1) * (rng.random() < 0.9)
    y = z @ rng.normal(size=(d, k)) + noise * rng.normal(size=(m, k))
    if rng.random() < 0.15:
        y = np.repeat(y[:, :1], k, axis=1)
    if rng.random() < 0.3:
        z, y = z + 10 ** rng.uniform(-1, 4), y + 10 ** rng.uniform(-1, 4)
    reach = rng.choice([0, 3, 20], p=[0.3, 0.6, 0.1])
    z_scale, y_scale = 10 ** rng.uniform(-reach, reach, 2)
    options = {"ridge": 2 ** rng.uniform(-45, 5) * rng.choice([1, z_scale**2])}
    options["intercept"] = intercept
    if weighted:
        weights = np.exp(rng.uniform(0, 5) * rng.normal(size=m)) * (rng.random(m) < 0.8)
        weights[rng.integers(m)] = 1
        options["sample_weight"] = weights.astype(dtype)
    if pulled:
        last = random_head(rng, d, k)
        scale = 10 ** rng.uniform(-2, 2) * min(y_scale / z_scale, 1e30)
        options["previous"] = last._replace(weight=(last.weight * scale).astype(dtype))
        options["prox"] = options["ridge"] * 10 ** rng.uniform(-3, 3)
    return (z * z_scale).astype(dtype), (y * y_scale).astype(dtype), options


def with_similar_outputs(seed, z, y, options):
    """The problem with a signal or a noise, of any strength, that all its outputs share."""
    rng = np.random.default_rng(seed)
    shared = z.astype(float) @ rng.normal(size=(z.shape[1], 1))
    shared = shared if rng.random() < 0.7 else rng.normal(size=shared.shape)
    shared = shared / (abs(shared).max() or 1) * rng.choice([-1, 1], y.shape[1])
    own = rng.normal(size=y.shape) if rng.random() < 0.5 else y / (abs(y).max() or 1)
    mixed = (shared + 10 ** rng.uniform(-6, 0) * own) * float(abs(y).max())
    return z, mixed.astype(y.dtype), options


def near_underflow(seed, z, y, options):
    """The problem in units whose squares float32 can barely hold, or cannot."""
    rng, options = np.random.default_rng(seed), dict(options)
    z_unit, y_unit = (
        10 ** rng.uniform(-24, top) / (float(abs(x).max()) or 1) for x, top in ((z, -6), (y, 5))
    )
    is_squared = "loss" not in options
    y_unit = y_unit if is_squared else 1
    options["ridge"] *= z_unit**2 * (rng.random() < 0.8 or not is_squared)
    if "previous" in options:
        last, far = options["previous"], 10 ** rng.uniform(0, 12) if is_squared else 1
        weight = np.clip(last.weight.astype(float) * (far * y_unit / z_unit), -1e36, 1e36)
        options["previous"] = last._replace(weight=weight.astype(z.dtype))
        options["prox"] *= z_unit**2 / far
    z, y = ((x.astype(float) * unit).astype(x.dtype) for x, unit in ((z, z_unit), (y, y_unit)))
    return z, y, options


def contract_ratio(out, exact, z, y, options):
    """The worst error of gradient, weight and bias, as a fraction of what the contract allows."""
    tolerance, eps = TOLERANCE[z.dtype.name], np.finfo(z.dtype).eps
    shares = np.asarray(options.get("sample_weight", np.ones(len(z))), float)[:, None]
    shares = shares / shares.sum()
    z_size, y_size = (
        np.linalg.norm(np.sqrt(shares) * (x - options["intercept"] * (shares * x).sum(axis=0)))
        for x in (z.astype(float), y.astype(float))
    )
    stiffness = z_size**2 / min(z.shape) + options["ridge"]
    weight_scale = np.linalg.norm(exact.head.weight) + y_size * z_size / (stiffness or 1)
    grad_scale = np.sqrt(shares.max()) * y_size * weight_scale
    worst = 0.0
    for ours, right, scale in (
        (out.grad, exact.grad, grad_scale),
        (out.head.weight, exact.head.weight, weight_scale),
    ):
        size = np.linalg.norm(right)
        allowed = tolerance * size + (256 * eps * scale if size < 1e-5 * scale else 0)
        worst = max(worst, np.linalg.norm(ours - right) / (allowed + 1e-90))
    z_mean, y_mean = ((shares * x).sum(axis=0) for x in (z, y))
    size = np.linalg.norm(y_mean) + np.linalg.norm(z_mean @ exact.head.weight)
    allowed = tolerance * size + 256 * eps * y_size
    return max(worst, np.linalg.norm(out.head.bias - exact.head.bias) / (allowed + 1e-90))


def newton_ratio(out, right, dtype):
    """As `contract_ratio`, for a Newton step. Its problems are of about unit scale."""
    size = np.linalg.norm(right.head.weight)
    grad_allowed = TOLERANCE[dtype] * np.linalg.norm(right.grad) + 1e-13 * size + 1e-300
    return max(
        np.linalg.norm(out.head.weight - right.head.weight) / (TOLERANCE[dtype] * size + 1e-13),
        np.linalg.norm(out.grad - right.grad) / grad_allowed,
    )


class Poisson:
    """A user's own loss: counts whose logarithm the head predicts."""

    def __init__(self, xp):
        self.xp = xp

    def value(self, predictions, targets):
        return self.xp.sum(self.xp.exp(predictions) - targets * predictions, axis=-1)

    def gradient(self, predictions, targets):
        return self.xp.exp(predictions) - targets

    def hessian_product(self, predictions, targets, directions):
        return self.xp.exp(predictions) * directions


class Squared:
    """The squared loss as a user would write it, which sends it through the Newton step."""

    def value(self, predictions, targets):
        return array_namespace(predictions).sum((predictions - targets) ** 2, axis=-1) / 2

    def gradient(self, predictions, targets):
        return predictions - targets

    def hessian_product(self, predictions, targets, directions):
        return directions


def class_problem(rng, shape, loss="logistic"):
    """Features, soft targets and a last head."""
    m, d, k = shape
    y = rng.dirichlet(np.ones(k) / 2, size=m) if loss == "logistic" else rng.random((m, k))
    last = random_head(rng, d, k)
    return rng.normal(size=(m, d)), y, last._replace(weight=last.weight / np.sqrt(d))


def hard_class_problem(seed, shape, dtype, loss, weighted, intercept):
    """As `hard_problem`, with heads from timid to saturated and pulls from none to strong."""
    rng, (m, d, k) = np.random.default_rng(seed), shape
    z = _hard_features(rng, m, d) if rng.random() < 0.6 else rng.normal(size=(m, d))
    z = (z + 10 ** rng.uniform(-1, 3) * (rng.random() < 0.2)) * 10 ** rng.uniform(-2, 2)
    weight, bias = random_head(rng, d, k)
    weight = weight * 10 ** rng.uniform(-1, 1.3) / (np.sqrt(np.mean((z @ weight) ** 2)) + 1e-9)
    scores = z @ weight + bias
    y = np.eye(k)[np.argmax(scores + rng.choice([0, 1, 100]) * rng.gumbel(size=(m, k)), axis=1)]
    options = {
        "loss": loss,
        "ridge": 2 ** rng.uniform(-30, 0),
        "prox": 2 ** rng.uniform(-25, 0) * (rng.random() < 0.8),
        "previous": ulr_reference.Head(weight.astype(dtype), bias.astype(dtype)),
        "intercept": intercept,
    }
    if weighted:
        options["sample_weight"] = np.r_[1, rng.integers(0, 4, m - 1)].astype(dtype)
    if rng.random() < 0.3:
        options["expansion"] = (scores + rng.normal(size=(m, k))).astype(dtype)
    return z.astype(dtype), y.astype(dtype), options
