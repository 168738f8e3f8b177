"""The shape of the code: layers, folders, and plain expressions."""

import ast
import graphlib

import pytest

from tests.support.needs import ROOT

LAYERS = ["mcts_core", "infra", "tasks", "flows"]
OUTSIDE = {"prefect", "mlflow", "boto3", "deepspeed", "sglang", "aiohttp", "httpx", "requests"}
FORBIDDEN = {"mcts_core": OUTSIDE, "tasks": {"prefect"}}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(file.read_text())
    for layer in LAYERS
    for file in (ROOT / layer).rglob("*.py")
}
# The names that a package hands on when they are first asked for, by the module that has them.
LAZY = {
    f"{package}.{alias.name}": f"{package}.{node.module or alias.name}"
    for layer in LAYERS
    for stub in (ROOT / layer).rglob("*.pyi")
    for package in [".".join(stub.parent.relative_to(ROOT).parts)]
    for node in ast.parse(stub.read_text()).body
    for alias in node.names
}


def imports_of(tree):
    """Those inside functions and for type checkers too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else LAZY.get(name, node.module)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = {*LAYERS[LAYERS.index(layer) + 1 :], *FORBIDDEN.get(layer, ())}
    own = [module for module in FILES if module.partition(".")[0] == layer]
    assert [(m, name) for m in own for name in imports_of(FILES[m]) if name.partition(".")[0] in above] == []


def test_no_import_leads_back():
    graphlib.TopologicalSorter({module: set(imports_of(tree)) for module, tree in FILES.items()}).prepare()


@pytest.mark.parametrize("folder", ["flows", "infra", "infra/runs", "mcts_core", "tasks"])
def test_a_folder_has_few_loose_modules(folder):
    assert len(list((ROOT / folder).glob("[a-z]*.py"))) <= 12


def test_no_conditional_expression_holds_another():
    def conditionals(node):
        return [inner for inner in ast.walk(node) if isinstance(inner, ast.IfExp)]

    found = [(m, node.lineno) for m, tree in FILES.items() for node in conditionals(tree) if conditionals(node)[1:]]
    assert found == []
