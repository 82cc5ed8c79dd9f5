import ast
import re
from pathlib import Path
from types import ModuleType

import pytest

import ulr_array as ulr

ROOT = Path(ulr.__file__).parent
LAYERS = ["_backends", "_maths", "bounds", "_training"]


def imports(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield getattr(node, "module", None) or node.names[0].name


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    allowed = tuple(f"ulr_array.{name}" for name in LAYERS[: LAYERS.index(layer) + 1])
    assert [m for m in imports(layer) if m.startswith("ulr_") and not m.startswith(allowed)] == []


@pytest.mark.parametrize("layer", ["_maths", "bounds"])
def test_the_mathematics_names_no_backend(layer):
    assert [m for m in imports(layer) if re.match(r"numpy|scipy|torch|jax|cupy", m)] == []


def test_every_public_name_is_exported():
    names = [name for name, x in vars(ulr).items() if not isinstance(x, ModuleType)]
    assert sorted(ulr.__all__) == sorted(name for name in names if not name.startswith("_"))
