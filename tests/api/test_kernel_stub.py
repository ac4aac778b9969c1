"""_kernel.pyi matches the extension. mypy's stubtest cannot read pybind11's signatures."""

import ast
import re
from pathlib import Path

import pytest

from nextloc_min import _kernel

STUB = ast.parse(Path(_kernel.__file__).with_name("_kernel.pyi").read_text())
SCOPES = {"_kernel": (STUB, _kernel)} | {
    node.name: (node, getattr(_kernel, node.name))
    for node in STUB.body
    if isinstance(node, ast.ClassDef)
}


def list_public_names(names):
    return sorted(name for name in names if not name.startswith("_"))


def parse_runtime_parameters(function):
    """Return (name, has_default) pairs from the signature that starts a pybind11 docstring."""
    signature = function.__doc__.partition(" -> ")[0]
    parameters = re.findall(r"(\w+): (.*?)(?=, \w+: |\)$)", signature)
    return [(name, " = " in annotation) for name, annotation in parameters]


@pytest.mark.parametrize("scope", SCOPES)
def test_the_stub_declares_exactly_the_runtime_names(scope):
    stub, runtime = SCOPES[scope]
    declared = [
        node.target.id if isinstance(node, ast.AnnAssign) else node.name
        for node in stub.body
        if isinstance(node, ast.AnnAssign | ast.FunctionDef | ast.ClassDef)
    ]
    if hasattr(runtime, "__match_args__"):  # a named tuple, whose field order matters
        assert declared == list(runtime.__match_args__)
    else:
        assert list_public_names(declared) == list_public_names(vars(runtime))


@pytest.mark.parametrize("scope", SCOPES)
def test_the_stub_has_the_runtime_parameters(scope):
    stub, runtime = SCOPES[scope]
    for node in stub.body:
        if isinstance(node, ast.FunctionDef) and callable(function := getattr(runtime, node.name)):
            required_count = len(node.args.args) - len(node.args.defaults)
            declared = [(arg.arg, i >= required_count) for i, arg in enumerate(node.args.args)]
            assert declared == parse_runtime_parameters(function), node.name
