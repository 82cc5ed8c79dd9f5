import ast
import importlib.util
import re
from pathlib import Path

import jax
import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ULR_BACKEND", "numpy")
    torch.manual_seed(0)
    with jax.numpy_dtype_promotion("standard"):
        exec("\n".join(samples(page)), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_exist(page):
    text, targets = page.read_text(), re.search(r"PHONY:(.*)", (ROOT / "Makefile").read_text())[1]
    assert set(re.findall(r"(?:`|    )make ([\w-]+)", text)) <= set(targets.split())
    assert [m for m in re.findall(r" -m ([\w.]+)", text) if not importlib.util.find_spec(m)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_troubleshooting_quotes_every_warning():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    quotes = re.findall(r'^\| "(.*?)" \|', page.split("## Poor results")[0], re.M)
    calls = [
        ast.unparse(node.args[0])
        for path in (ROOT / "ulr_array").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("warn", "warnings.warn")
    ]
    calls.remove("message")  # in `warn` itself
    assert [call for call in calls if not any(quote in call for quote in quotes)] == []
    assert len(calls) == len(quotes)
