"""Problems so small that every batch can be enumerated, with the library's own gradients."""

import dataclasses
import itertools

import numpy as np
from hypothesis import strategies as st

import ulr_array as ulr
from ulr_array import bounds


@dataclasses.dataclass(frozen=True)
class World:
    """Features tanh(xθ), for θ of shape (inputs, d)."""

    x: np.ndarray
    labels: np.ndarray
    theta: np.ndarray
    ridge: float
    m: int
    classes: int = 2
    mu: float = 0.0

    @property
    def features(self):
        return np.tanh(self.x @ self.theta)

    @property
    def jacobians(self):
        z = self.features
        each = np.einsum("na,nd,de->ndae", self.x, 1 - z * z, np.eye(z.shape[1]))
        return each.reshape(*z.shape, -1)

    @property
    def batches(self):
        return np.array(list(itertools.combinations(range(len(self.x)), self.m)))

    @property
    def here(self):
        """The constants at this θ alone, which makes a bound as tight as it may be."""
        radius = np.linalg.norm(self.features, axis=1).max()
        lipschitz = np.linalg.norm(self.jacobians, 2, axis=(1, 2)).max()
        return dataclasses.replace(self.everywhere, radius=radius, lipschitz=lipschitz)

    @property
    def everywhere(self):
        longest = np.linalg.norm(self.x, axis=1).max()
        return bounds.Assumptions(
            rows=len(self.x),
            classes=self.classes,
            ridge=self.ridge,
            radius=self.theta.shape[1] ** 0.5,
            lipschitz=longest,
            jacobian_lipschitz=4 / 27**0.5 * longest**2,
            mu=self.mu,
        )

    def solve(self, batches):
        """The library's results, and ∇f_S, for each row of indices."""
        z, labels = self.features[batches], self.labels[batches]
        out = ulr.reduced_objective(z, labels, self.ridge, classes=self.classes, task_axes=1)
        grads = np.einsum("smd,smdp->sp", out.grad, self.jacobians[batches])
        return out, grads + self.mu * self.theta.ravel()

    def whole(self):
        """f and ∇f."""
        out, grads = self.solve(np.arange(len(self.x))[None])
        return out.value[0] + self.mu * np.sum(self.theta**2) / 2, grads[0]

    def errors(self):
        return np.linalg.norm(self.solve(self.batches)[1] - self.whole()[1], axis=1)

    def spreads(self):
        return [bounds.label_spread(self.labels[rows], self.classes) for rows in self.batches]

    def for_each_batch(self, bound):
        arrays = self.features, self.labels, self.jacobians
        return [
            bound(*arrays, rows, ridge=self.ridge, classes=self.classes) for rows in self.batches
        ]

    def moved(self, change):
        return dataclasses.replace(self, theta=self.theta + change.reshape(self.theta.shape))


def mirrored(ridge, m=1, feature=0.5, mu=0.0, signs=(1, -1)):
    """Rows at ±1 whose labels follow their signs. Most bounds are tightest here."""
    x = np.array(signs, float)[:, None]
    return World(x, 1 * (x[:, 0] < 0), np.arctanh([[feature]]), ridge, m, mu=mu)


def _world(n, share, inputs, d, k, log_ridge, log_size, mu, seed):
    rng = np.random.default_rng(seed)
    x, theta = rng.normal(size=(n, inputs)), rng.normal(size=(inputs, d)) * 10**log_size
    return World(
        x, rng.integers(k, size=n), theta, 10**log_ridge, 1 + round(share * (n - 1)), k, mu
    )


_decades, _few = st.floats(-3, 3), st.integers(1, 3)
worlds = st.builds(
    _world,
    *(st.integers(2, 5), st.floats(0, 1), _few, _few, st.integers(2, 3)),
    *(_decades, st.floats(-2, 0.5), st.sampled_from([0.0, 0.1]), st.integers(0, 1000)),
) | st.builds(
    mirrored,
    _decades.map(lambda x: 10**x),
    st.integers(1, 2),
    st.floats(-3, -0.1).map(lambda x: 10**x),
)
