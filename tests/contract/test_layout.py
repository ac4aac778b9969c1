"""Layering rules that import-linter's contracts in pyproject.toml do not cover."""

import ast
import re
import sys

import pytest
from helpers.directories import ROOT

PACKAGE_DIRECTORY = ROOT / "nextloc_min"
BASE_LIBRARIES = {*sys.stdlib_module_names, "nextloc_min", "numpy", "h3"}  # h3 is lazily imported
DATA_LIBRARIES = {"duckdb", "scipy"}
TRAINING_LIBRARIES = {*DATA_LIBRARIES, "matplotlib", "torch", "tqdm"}
EXTRA_LIBRARIES_BY_PACKAGE = {
    "data": DATA_LIBRARIES,
    "evaluation": {*DATA_LIBRARIES, "matplotlib"},
    "training": TRAINING_LIBRARIES,
    "studies": TRAINING_LIBRARIES,
}
RUNTIME_LAYERS = [
    *("base", "math", "ids", "config", "features", "model", "inference", "tracking", "evaluation")
]
INTERFACE_LAYERS = ["c", "python"]


def list_imported_libraries(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_packages_import_only_their_extra_and_only_the_command_line_prints():
    paths = list(PACKAGE_DIRECTORY.rglob("*.py"))
    assert paths
    for path in paths:
        package, tree = path.relative_to(PACKAGE_DIRECTORY).parts[0], ast.parse(path.read_text())
        allowed_libraries = BASE_LIBRARIES | EXTRA_LIBRARIES_BY_PACKAGE.get(package, set())
        assert set(list_imported_libraries(tree)) <= allowed_libraries, path
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        assert package == "cli" or "print" not in names, path


@pytest.mark.parametrize("suffix", ["cpp", "h"])
def test_cpp_includes_only_lower_layers_and_only_the_bindings_use_python(suffix):
    paths = list((ROOT / "csrc").glob(f"*/**/*.{suffix}"))
    assert paths
    for path in paths:
        text, layer = path.read_text(), path.relative_to(ROOT / "csrc").parts[0]
        layer_index = None if layer in INTERFACE_LAYERS else RUNTIME_LAYERS.index(layer)
        included_layers = set(re.findall(r'#include "(\w+)/', text)) - {"simd"}
        assert included_layers <= {layer, *RUNTIME_LAYERS[:layer_index]}, path
        assert layer == "python" or not re.search(r"pybind11|Python\.h", text), path
        assert not re.search(r"::import\(|PyImport_", text), path
