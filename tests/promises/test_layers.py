"""What import-linter cannot see of the package's layers, and the paths by which public names are known."""

import ast
import pickle
import re
from pathlib import Path

import pytest

import cubind as cb

PACKAGE = Path(cb.__file__).parent
PUBLIC = [
    (module, name)
    for module in (cb, cb.cutedsl, cb.diffusers, cb.flax, cb.fp8, cb.mxfp8, cb.transformers, cb.triton)
    for name in module.__all__
    if callable(getattr(module, name)) and name != "Binary"
]


def sources(*but):
    return [(path, path.read_text()) for path in PACKAGE.glob("_*/**/*.py") if not set(but) & set(path.parts)]


def test_the_layers_take_only_the_extension_from_the_top_of_the_package():
    for path, text in sources("_bench", "_cli", "_doctor"):
        assert not re.search(r"^ *import cubind\b", text, re.MULTILINE), path
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module == "cubind":
                assert [alias.name for alias in node.names] == ["_core"], path


def test_no_layer_is_imported_by_a_string():
    assert not [path for path, text in sources() if re.search(r"""(import_module|modules\.get)\(f?["']cubind""", text)]


def test_one_file_has_the_private_names_of_pytorch():
    """But for the process that records, which patches it."""
    private = re.compile(r"\b(torch(\.\w+)*|forward_ad)\._[A-Za-z]|from torch\S* import _")
    assert [path.name for path, text in sources("_bench", "child") if private.search(text)] == ["private.py"]


@pytest.mark.parametrize(("module", "name"), PUBLIC, ids=lambda value: getattr(value, "__name__", value))
def test_a_public_name_is_pickled_by_its_public_path(module, name):
    value = getattr(module, name)
    assert value.__module__ == module.__name__
    assert pickle.loads(pickle.dumps(value)) is value
