"""The benchmarks are not run here, but must keep up with the code that they import."""

import ast
from importlib import import_module

from tests.support.helpers import ROOT


def test_every_name_that_a_benchmark_imports_from_fedpace_exists():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "benchmarks").rglob("*.py"))
    imports = [node for tree in trees for node in ast.walk(tree) if type(node) is ast.ImportFrom]
    ours = [node for node in imports if node.module.startswith("fedpace")]
    assert ours
    for node in ours:
        module = import_module(node.module)
        for alias in node.names:
            assert hasattr(module, alias.name) or import_module(f"{node.module}.{alias.name}")
