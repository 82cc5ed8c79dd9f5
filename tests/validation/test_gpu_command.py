import pytest

from validation import gpu


def test_it_refuses_to_start_without_every_backend(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "BACKENDS", ("numpy", "torch:cuda:99"))
    with pytest.raises(SystemExit, match=r"(?s)Nothing was run.*torch has no device"):
        gpu.main(["--results", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_a_failure_stops_nothing_and_only_it_is_repeated(tmp_path):
    stages = {"first": ["-c", "exit(1)"], "versions": gpu.stages(None, tmp_path)["versions"]}
    assert gpu.run(stages, tmp_path) == ["first"]
    assert "numpy" in (tmp_path / "versions.passed.txt").read_text()
    swapped = {
        "first": ["-c", "import os; os.environ['ULR_TEST_GPU']"],
        "versions": stages["first"],
    }
    assert gpu.run(swapped, tmp_path) == []
