"""No result is both marked reliable and outside the bound, whatever the problem and the route."""

import collections
import contextlib
import warnings

import jax
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import ulr_array as ulr
import ulr_reference
from tests.stress.scale import IS_LONG, for_all
from tests.support.exact import exact_newton_step, exact_objective
from tests.support.libraries import using
from tests.support.problems import (
    TOLERANCE,
    class_shapes,
    contract_ratio,
    hard_class_problem,
    hard_problem,
    near_underflow,
    newton_ratio,
    seeds,
    shapes,
    with_similar_outputs,
)

SHAPES = {
    "squared": shapes,
    "many outputs": st.tuples(st.integers(4, 40), st.integers(1, 6), st.integers(33, 40)),
    "similar": st.tuples(st.integers(4, 60), st.integers(1, 24), st.integers(2, 300)),
    "large": st.tuples(st.integers(100, 900), st.integers(30, 280), st.integers(1, 48)),
    "newton": class_shapes,
    "faint": shapes,
    "faint newton": class_shapes,
}
# The long run's shards, of 500 problems each.
SHARDS = {
    "numpy": {"squared": 76, "many outputs": 6, "similar": 12, "large": 1, "newton": 20},
    "torch": {"squared": 24, "many outputs": 2, "large": 1, "newton": 6},
    "torch-native": {"squared": 28, "many outputs": 2, "similar": 4, "large": 1, "newton": 6},
    "torch-meta": {"squared": 2, "newton": 1},
    "cupy-simulated": {"squared": 2, "newton": 1},
    "strict": {"squared": 2, "newton": 1},
    "jax": {"squared": 12, "newton": 2},
    "jax-jit": {"squared": 12, "newton": 2},
    **{name: {"squared": 8, "large": 1, "newton": 2} for name in ("cupy", "torch:cuda", "jax:gpu")},
}
FAINT_SHARDS = {"numpy": 12, "torch-native": 4, "jax-jit": 4, "cupy": 4, "jax:gpu": 4}
CASES = [
    (name, kind, shard)
    for name, kinds in SHARDS.items()
    for kind, count in kinds.items()
    for shard in range(count if IS_LONG else not name.startswith("jax"))
] + [
    (name, kind, shard)
    for name, count in FAINT_SHARDS.items()
    for kind in ("faint", "faint newton")
    for shard in range(count if IS_LONG else name == "numpy")
]
LEAST_ANSWERED = {"faint": 0.6, "faint newton": 0.6}  # their results often overflow float32
PRECISIONS = [
    {},
    {"precision": "float32"},
    {"check": False},
    {"check": False, "precision": "float32"},
]
SQUARED_ROUTES = [{}, *PRECISIONS, {"precision": "float64"}, {"solver": "orthogonal"}]
NEWTON_ROUTES = [{}, *({"solver": s} | more for s in ("dense", "cg") for more in PRECISIONS)]


def setups(kind, fixed_by):
    """Shape, dtype, three flags and route. JAX compiles each one, so it gets two a shard."""
    routes = NEWTON_ROUTES if "newton" in kind else SQUARED_ROUTES
    if fixed_by is None:
        flags = st.tuples(*[st.booleans()] * 3)
        return st.tuples(
            SHAPES[kind], st.sampled_from(list(TOLERANCE)), flags, st.sampled_from(routes)
        )
    rng = np.random.default_rng(fixed_by)

    def draw(dtype):
        shape, flags = rng.integers([2, 1, 2], [25, 9, 5]).tolist(), (rng.random(3) < 0.5).tolist()
        return shape, dtype, flags, routes[rng.integers(len(routes))]

    return st.sampled_from(list(map(draw, TOLERANCE)))


@contextlib.contextmanager
def flushing(on):
    """Make this thread round subnormal numbers to zero, as JAX always does."""
    torch.set_flush_denormal(on)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def ratio_to_the_bound(out, kind, z, y, options):
    """None if the reference is too coarse to judge, and 100 digits would take too long."""
    with np.errstate(all="ignore"):
        right = ulr_reference.reduced_objective(z, y, **options)
    if not right.error <= TOLERANCE[z.dtype.name] / 10:
        given = dict(options)
        too_big = kind in ("large", "similar")
        if too_big or "expansion" in given or not given["ridge"] + given.get("prox", 0):
            return None
        if "newton" in kind and not (given.pop("intercept") and given["prox"]):
            return None
        right = (exact_newton_step if "newton" in kind else exact_objective)(z, y, **given)
    if "newton" in kind:
        return newton_ratio(out, right, z.dtype.name)
    return contract_ratio(out, right, z, y, options)


@pytest.fixture
def opened(name):
    with using(name) as library:
        yield library


@pytest.mark.parametrize(("name", "kind", "shard"), CASES)
def test_reliable_results_meet_the_bound(name, kind, shard, opened, record_property):
    library, counts, defaults = opened, collections.Counter(), []
    number = CASES.index((name, kind, shard))
    fixed_by = number if name.startswith("jax") else None

    @for_all(
        500 if IS_LONG else 100 if name == "numpy" and kind != "large" else 12,
        number,
        seed=seeds,
        setup=setups(kind, fixed_by),
    )
    def _(seed, setup):
        shape, dtype, (first, *flags), route = setup
        if "newton" in kind:
            loss = "logistic" if first else "binary"
            z, y, options = hard_class_problem([seed, number], shape, dtype, loss, *flags)
        else:
            z, y, options = hard_problem([seed, number], shape, dtype, first, *flags)
        if kind == "similar":
            z, y, options = with_similar_outputs([number, seed], z, y, options)
        if "faint" in kind:
            z, y, options = near_underflow([number, seed], z, y, options)
        traced = {"prox": np.array(options["prox"])} if library.traced and "prox" in options else {}
        with (
            warnings.catch_warnings(action="ignore", category=ulr.UnreliableWarning),
            flushing("faint" in kind and seed % 2 == 0),
        ):
            out = library.solve(z, y, **options | traced | route)
        ratio = ratio_to_the_bound(out, kind, z, y, options) if out.reliable else None
        assert ratio is None or ratio <= 1
        if route.get("precision") != "float32":
            defaults.append(bool(out.reliable))
        counts[
            "not reliable" if not out.reliable else "not judged" if ratio is None else "right"
        ] += 1

    jax.clear_caches() if fixed_by is not None else None
    for verdict, count in counts.items():
        record_property(f"problems, {verdict}", count)
    # Refusing would also keep the bound. Only a solve that is held to float32 may do so often.
    record_property("problems not held to float32", len(defaults))
    record_property("problems not held to float32, reliable", sum(defaults))
    least = LEAST_ANSWERED.get(kind, 0.75 if library.traced else 0.9)  # a tracer has one attempt
    assert defaults.count(False) <= 2 + (1 - least) * len(defaults)
    assert counts["not judged"] <= 2 + counts["right"] / 3
