"""The package's modules import each other in one direction only."""

import ast
from graphlib import TopologicalSorter

from tests.support.site import ROOT

PACKAGE = ROOT / "django_throttlekit"


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_module_imports_itself_in_a_circle():
    """Imports inside functions, and those for the type checker, count too."""
    modules = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    imports = {
        module: {
            inner if (inner := f"{node.module}.{alias.name}") in modules else node.module
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        & modules.keys()
        for module, tree in modules.items()
    }
    assert len([*TopologicalSorter(imports).static_order()]) == len(modules) > 100
