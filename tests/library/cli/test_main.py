import re

import numpy as np
import pytest
from matplotlib.image import imread
from sklearn.datasets import load_digits

import ulr_array as ulr
from ulr_array._cli.main import main


@pytest.mark.parametrize(("backend", "loss"), [("numpy", "squared"), ("torch", "logistic")])
def test_train_on_digits(tmp_path, capsys, backend, loss):
    options = ["--backend", backend, "--loss", loss, "--steps", "100", "--widths", "32"]
    assert main(["train", *options, "--output", str(tmp_path)]) == 0
    rows = re.findall(r"^(\S*Adam) +[\d.]+ +([\d.]+)% +[\d.]+ s$", capsys.readouterr().out, re.M)
    assert [name for name, accuracy in rows if float(accuracy) > 92] == ["ULR-Adam", "Adam"]
    assert imread(tmp_path / "curves.png").std() > 0
    digits, model = load_digits(), ulr.load(tmp_path / "model.npz")
    guesses = np.take(model.labels, model.predict(digits.images).argmax(axis=1))
    assert np.mean(guesses == digits.target) > 0.92


def test_regression(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(100, 2))
    np.savez(tmp_path / "data.npz", x=x, y=np.abs(x[:, 0]))
    arguments = ["train", str(tmp_path / "data.npz"), "--steps", "50", "--output", str(tmp_path)]
    assert main([*arguments, "--widths", "16", "--optimizer", "sgd"]) == 0
    assert float(re.search(r"ULR-SGD +(\S+) +-", capsys.readouterr().out)[1]) < 0.01
    assert main([*arguments, "--loss", "logistic"]) == 1
    assert "needs integer or text labels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        (["missing"], "missing does not exist"),
        (["junk"], "junk is damaged or is not an .npz file"),
        (["."], "has no IDX file"),
        (["--backend", "abacus"], "got 'abacus'"),
        (["--output", "junk"], "junk"),
    ],
)
def test_errors_take_one_line(tmp_path, monkeypatch, capsys, arguments, match):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk").write_text("a,b\n1,2\n")
    assert main(["train", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("ulr-array: error: ")
    assert match in line


def test_info(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert re.search(rf"^numpy +{np.__version__} +cpu$", out, re.M)
    assert re.search(r"^torch .* cpu", out, re.M)
    assert re.search(r"^cupy +\S", out, re.M)
