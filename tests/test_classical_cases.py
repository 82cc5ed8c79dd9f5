import numpy as np
import pytest
import torch

import ulr_reference
from examples import heteroskedastic, wiberg


def test_wiberg_reaches_the_optimum_of_the_svd():
    assert abs(wiberg.excess_over_svd(np.random.default_rng(0), 5)) < 1e-10


def test_wibergs_objective_counts_every_seen_entry_once():
    rng = np.random.default_rng(0)
    matrix, left = wiberg.planted(rng, 2, 0.4)[1], rng.normal(size=(40, 2))
    value, gradient, right = wiberg.partial_fit(left, matrix)
    assert value == pytest.approx(np.nansum((left @ right - matrix) ** 2) / 2)
    direction = rng.normal(size=left.shape)
    slope = ulr_reference.finite_difference_gradient(
        lambda t: wiberg.partial_fit(left + t * direction, matrix)[0], 0.0
    )
    assert np.sum(gradient * direction) == pytest.approx(slope)


def test_a_planted_matrix_is_recovered(tmp_path, capsys):
    wiberg.main(1, 60, tmp_path / "wiberg.png")
    printed = capsys.readouterr().out
    assert "50% seen: Wiberg recovers 1 of 1" in printed
    assert "50% seen: ALS recovers 1 of 1" in printed


def test_inverse_variance_weights_beat_none():
    with torch.random.fork_rng():
        errors = heteroskedastic.main(trials=2, steps=50)
    assert 2 * max(errors["inverse variance"]) < min(errors["unweighted"])
