import json
import shutil
import subprocess
from pathlib import Path

import pytest

from ulr_array._cli.main import main

NAME = "ordinary-5x2x3.json"


def oracle(*arguments):
    return main(["oracle", *map(str, arguments)])


@pytest.fixture
def answered(tmp_path):
    """A small export whose answers are the expected results."""
    assert oracle("export", tmp_path, "--shapes", "5x2x3", "--supports", "logistic", "classes") == 0
    for case in (tmp_path / "cases").iterdir():
        (tmp_path / "answers" / case.name).write_text(
            json.dumps(json.loads(case.read_text())["expected"])
        )
    return tmp_path


@pytest.mark.skipif(shutil.which("node") is None, reason="needs Node")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_an_implementation_in_javascript(tmp_path, capsys, dtype):
    source, folder = Path(__file__).parents[3] / "examples" / "oracle.mjs", tmp_path / "oracle"
    (wrong := tmp_path / "wrong.mjs").write_text(
        source.read_text().replace("x + ridge", "x + ridge / z.length")
    )
    oracle("export", folder, "--dtype", dtype, "--supports", "sample_weight")
    for script, status in ((source, 0), (wrong, 1)):
        subprocess.run(["node", script, folder], check=True)
        assert oracle("check", folder) == status
    assert "the ridge is not scaled by m" in capsys.readouterr().out


def test_an_export_repeats_itself_and_keeps_the_answers(answered):
    before = {path: path.read_bytes() for path in answered.rglob("*.json")}
    oracle("export", answered, "--shapes", "5x2x3", "--supports", "classes", "logistic")
    assert {path: path.read_bytes() for path in answered.rglob("*.json")} == before
    assert oracle("check", answered) == 0


def test_format_version_1_still_opens():
    assert oracle("check", Path(__file__).with_name("oracle-v1")) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flat_arrays_and_windows_encodings(answered, encoding):
    path = answered / "answers" / NAME
    flat = [x for row in json.loads(path.read_text())["grad"] for x in row]
    path.write_text(json.dumps({"grad": flat}, indent=1), encoding=encoding, newline="\r\n")
    assert oracle("check", answered) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, f"{NAME} is missing"),
        (b"", "is empty"),
        (b'{"value": 1, "bias": [1, 2', "is truncated"),
        (b'{"value": -nan}', "not valid JSON"),
        (b"\xff\xfe\xfd", "cannot be read"),
        (b"[" * 100_000, "cannot be read"),
        (b"[1, 2]", "must be a mapping"),
        (b'{"loss": 1}', "its keys are ['loss']"),
        (b'{"value": null}', "value holds null"),
        (b'{"value": "1"}', "only numbers"),
        (b'{"value": 1e999}', "NaN or infinity"),
        (b'{"bias": [1, 2]}', "shape (2,), and needs (3,)"),
        (b'{"weight": [[1, 2, 3], [1]]}', "unequal length"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_bad_answer_gets_a_clear_message(answered, capsys, text, message):
    path = answered / "answers" / NAME
    path.unlink() if text is None else path.write_bytes(text)
    assert oracle("check", answered) == 1
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("manifest.json", '"version": 1', '"version": 2', "upgrade"),
        ("manifest.json", '"version": 1', '"version": "1"', "str"),
        ("manifest.json", '"ordinary', '"../ordinary', "damaged"),
        (f"cases/{NAME}", '"m": 5', '"m": 6', "export it again"),
    ],
)
def test_a_damaged_export(answered, capsys, name, old, new, message):
    (answered / name).write_text((answered / name).read_text().replace(old, new))
    assert oracle("check", answered) == 1
    assert message in capsys.readouterr().err


def test_someone_elses_folder_is_left_alone(tmp_path, capsys):
    (tmp_path / "manifest.json").write_text("{}")
    assert oracle("export", tmp_path) == 1
    assert "nothing was written" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
