import math

import numpy as np
import pytest
import torch

from validation.paper import cells, images, protocol, scoring, search, training, two_variables
from validation.paper.__main__ import main
from validation.paper.report import Fall


def test_the_smoke_run_fills_every_table_and_resumes(tmp_path, capsys):
    arguments = ["smoke", "--device", "cpu", "--results", str(tmp_path)]
    main(arguments)
    printed, results = capsys.readouterr().out, tmp_path / "paper-smoke.jsonl"
    assert [printed.count(f"| {cell.title}, {cell.loss} |") for cell in cells.CELLS] == [3] * 8 + [
        1
    ]
    assert "nan" not in printed
    assert len(list(tmp_path.glob("*.png"))) == 5

    lines = results.read_text().splitlines()
    lost = next(line for line in lines if '"ULR-SGO","kind":"test"' in line)
    results.write_text("\n".join([*(line for line in lines if line != lost), lost[:-9]]))
    main(arguments)
    assert capsys.readouterr().out == printed
    assert results.read_text().splitlines()[len(lines) :] == [lost]


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("method", cells.KERNEL_CELLS[0].methods)
def test_every_method_learns(method, loss):
    cell = cells.Cell("mnist", 8, loss)
    data = images.load("mnist", None, 14, (400, 200, 10), "cpu")
    start = training.first_state(cell, cell.scale("smoke"), data, 0, 1e-4)
    trainer = training.Trainer(
        cell, method, start, data.train, batch=200, rate=0.03, prox=1e-3, seed=0
    )

    def holdout_loss():
        train, holdout = scoring.rows_of(cell, trainer.network, data.train, data.holdout)
        return scoring.score(cell, scoring.best_head(cell, train, 1e-4), holdout)[0]

    before = holdout_loss()
    for _ in range(15):
        trainer.step()
    assert holdout_loss() < 0.9 * before
    assert all(torch.allclose(x.norm(dim=1), torch.ones(8)) for x in trainer.filters)


def test_a_kept_refit_changes_the_rest_of_the_run(tmp_path, monkeypatch):
    scale = cells.Scale(14, (200, 50, 50), 50, 6, 1, 2)
    monkeypatch.setitem(cells.SIZES["smoke"], ("mnist", 8), scale)
    monkeypatch.setattr(protocol, "grid_of", lambda *_: search.Grid(2, (range(-4, -3),), (-4,)))
    job = protocol.Job("smoke", None, "cpu", tmp_path / "runs.jsonl", None)
    experiment = protocol.Experiment(cells.KERNEL_CELLS[0], job)
    plain, kept = (experiment.outcome(name).trials[0]["loss"] for name in ("SGO", "SGO-refit"))
    assert [a == b for a, b in zip(plain, kept, strict=True)] == [True, True, False]


def test_a_run_that_overflows_loses(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "grid_of", lambda *_: search.Grid(10**20, (range(-1, 2),), (1,)))
    job = protocol.Job("smoke", None, "cpu", tmp_path / "runs.jsonl", None)
    outcome = protocol.Experiment(cells.ORDINARY, job).outcome("SGO")
    assert outcome.setting[0] < 1
    assert math.isfinite(outcome.trials[0]["loss"][-1])


@pytest.mark.parametrize("whole_grid", [False, True])
def test_the_search(whole_grid):
    tried = []

    def loss_at(setting):
        tried.append(setting)
        return math.nan if setting[0] > -6 else abs(setting[0] + 8) + abs(setting[1] + 5)

    grid = search.grid_of(cells.Cell("mnist", 8, "logistic"), "ULR-SGO")
    assert search.best_setting(grid, loss_at, whole_grid) == (-8, -5)
    assert len(set(tried)) == len(tried)
    assert (len(tried) == 9 * 6) == whole_grid


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ([5, 10.1, 14.9], "Yes"),
        ([7, 17.1, 26.9], "Yes, but by less"),
        ([10.1, 19.9, 30], "No: level"),
        ([11, 21.1, 30.9], "No: it is higher"),
        ([2, 29, 20], "Undecided"),
    ],
)
def test_verdicts(ours, verdict):
    least = 25 if verdict != "Yes" else 5
    assert Fall.between(np.array([10.0, 20, 30]), np.array(ours)).verdict(least) == verdict


def test_the_reduced_path_stays_on_the_best_weights():
    points = two_variables.path("ULR-SGO", 16.0, 40)
    assert points[-1] == pytest.approx(two_variables.BEST, rel=1e-3)
    assert [w for _, w in points] == pytest.approx(
        [two_variables.best_weight(t) for t, _ in points]
    )
