import pytest

from validation import gpu


def test_it_refuses_to_start_without_the_backends_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "BACKENDS", ("numpy", "torch:cuda:99"))
    with pytest.raises(SystemExit, match=r"(?s)Nothing was run.*torch has no device"):
        gpu.main(["--results", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_a_stage_runs_alone(tmp_path):
    gpu.main(["--results", str(tmp_path), "--stage", "versions"])
    assert [path.name for path in tmp_path.iterdir()] == ["versions.passed.txt"]
    assert "numpy" in (tmp_path / "versions.passed.txt").read_text()


def test_a_failure_stops_nothing_and_only_it_is_repeated(tmp_path):
    fails, passes = (
        gpu.Stage(["-c", x]) for x in ("exit(1)", "import os; os.environ['ULR_TEST_GPU']")
    )
    assert gpu.run({"first": fails, "second": passes}, tmp_path) == ["first"]
    assert gpu.run({"first": passes, "second": fails}, tmp_path) == []


def test_a_stage_is_stopped_at_its_limit(tmp_path):
    endless = gpu.Stage(["-c", "import time; time.sleep(600)"])
    assert gpu.run({"endless": endless}, tmp_path, seconds=0.1) == ["endless"]
    assert "Stopped after" in (tmp_path / "endless.txt").read_text()
