import numpy as np
import pytest
import torch

import ulr_reference
from examples import heteroskedastic, separable, wiberg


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


def test_a_planted_separable_problem_in_nists_format(tmp_path):
    truth, x = [0.5, 2.0, 0.3, 1.0, 1.5, 4.0], np.linspace(0, 3, 30)
    y = sum(size * np.exp(-rate * x) for size, rate in np.reshape(truth, (3, 2)))
    starts = [1, 0.8, 1, 2.4, 1, 5]  # with the first two terms the other way round
    header = [f"  b{i + 1} = {starts[i]} 1 {truth[i]} 0" for i in range(6)] + [""] * 54
    (tmp_path / "made.dat").write_text("\n".join(header + [f"{b} {a}" for a, b in np.c_[x, y]]))
    x, y, (start, _, certified) = separable.read(tmp_path / "made.dat")
    model = separable.MODELS["Lanczos2"]
    found, _ = separable.fit(model, x, y, start, reduced=True)
    assert separable.certified_digits(model, found, certified) > 6
    assert separable.certified_digits(model, found * 1.001, certified) == pytest.approx(3, abs=0.01)
    assert separable.certified_digits(model._replace(swappable=()), found, certified) < 1


# For each of NIST's forms, the range of x and parameters of our own.
PLANTED = {
    "Misra1a": (800, [240, 5e-4]),
    "Gauss1": (250, [100, 0.01, 100, 70, 22, 70, 180, 18]),
    "Lanczos2": (1.2, [0.1, 1, 0.9, 3, 1.5, 6]),
    "MGH17": (320, [0.4, 2, -1.5, 0.012, 0.025]),
    "ENSO": (168, [10, 3, 0.5, 45, -1.6, 0.5, 27, 0.2, 1.5]),
}


@pytest.mark.parametrize("name", PLANTED)
def test_generated_problems_of_nists_forms(name):
    model, (end, truth) = separable.MODELS[name], PLANTED[name]
    rng, truth = np.random.default_rng(0), np.r_[1.0, truth]
    x = torch.linspace(end / 100, end, 100, dtype=torch.float64)

    def curve(free):
        b = torch.cat([torch.ones(1), torch.as_tensor(free)])
        return torch.stack(model.curves(x, b), dim=1) @ b[model.linear]

    # Noise that is orthogonal to the Jacobian leaves the planted parameters at the minimum.
    jacobian = torch.autograd.functional.jacobian(curve, torch.tensor(truth[1:]))
    tangent = np.linalg.qr(jacobian.numpy())[0]
    noise = 1e-4 * float(curve(truth[1:]).std()) * rng.normal(size=100)
    y = curve(truth[1:]) + torch.tensor(noise - tangent @ (tangent.T @ noise))
    start = truth * rng.uniform(0.95, 1.05, len(truth))
    start[0] = 1
    found, _ = separable.fit(model, x, y, start, reduced=True)
    assert separable.certified_digits(model, found, truth) > 6


def test_inverse_variance_weights_beat_none():
    with torch.random.fork_rng():
        errors = heteroskedastic.main(trials=2, steps=50)
    assert 2 * max(errors["inverse variance"]) < min(errors["unweighted"])
