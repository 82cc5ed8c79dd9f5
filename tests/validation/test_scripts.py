import numpy as np
import pytest
from sklearn.datasets import load_digits

import ulr_array as ulr
from validation import nist, stability
from validation.benchmark.__main__ import main as benchmark


@pytest.mark.parametrize("suite", ["squared", "logistic", "learnt"])
def test_the_benchmark_runs_and_agrees_with_its_baselines(tmp_path, capsys, suite):
    benchmark(["--only", suite, "--smoke", "--plots", str(tmp_path)])
    assert "| Geometric mean |" in capsys.readouterr().out
    assert (tmp_path / f"speed-{suite}.png").exists()


@pytest.mark.parametrize(("suite", "rival"), [("head", "Linear"), ("ridge", "RidgeCV")])
def test_the_tables_with_no_plot(capsys, suite, rival):
    benchmark(["--only", suite, "--smoke"])
    assert rival in capsys.readouterr().out


def test_nist_digits_are_counted(tmp_path):
    header = ["B0 1.0 0", "B1 2.0 0", "B2 3.0003 0"] + [""] * 57
    rows = [f"{1 + 2 * x + 3 * x * x} {x}" for x in range(6)]
    (tmp_path / "made.dat").write_text("\n".join(header + rows))
    assert nist.digits(tmp_path / "made.dat", ulr.get_backend("numpy")) == (
        pytest.approx(4, abs=0.01),
        True,
    )


def test_stability_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(stability, "BATCHES", (32,))
    monkeypatch.setattr(stability, "RATES", {"Adam": (1e-3,), "SGD": (0.1,)})
    x, y = load_digits(return_X_y=True)
    np.savez(tmp_path / "digits.npz", x=x[:300], y=y[:300])
    results = tmp_path / "results.jsonl"
    arguments = [
        str(tmp_path / "digits.npz"),
        "--steps",
        "30",
        "--jobs",
        "1",
        "--results",
        str(results),
    ]
    for _ in range(2):
        assert stability.main(arguments) == 0
        assert len(results.read_text().splitlines()) == 4
