"""Imports point down only: those inside functions, those for types, and those by name in `lazy`."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"_contract"},
    {"ops", "schedules", "dropout"},
    {"_select"},
    {"_runtime"},
    {"testing", "bench", "distributed", "plugin", ""},
    {"patterns"},
    {"cli", "__main__", "compat"},
]
PUBLIC = {"attn_dispatch", "attn_dispatch.plugin", "attn_dispatch.patterns"}


def module_name(path, base):
    return ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {
    module_name(path, base): ast.parse(path.read_text())
    for base, pattern in ((ROOT, "attn_dispatch/**/*.py"), (ROOT / "plugins", "**/*.py"))
    for path in base.glob(pattern)
}


def imports(module):
    """Pairs of one of our modules and a name taken from it, or None."""
    for node in ast.walk(SOURCES[module]):
        found = []
        if isinstance(node, ast.Import):
            found = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                found.append((whole, None) if whole in SOURCES else (node.module, alias.name))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+:\w+", str(node.value)):
            found = [tuple(node.value.split(":"))]
        yield from (pair for pair in found if pair[0] in SOURCES)


def part(module):
    return [*module.split("."), ""][1]


def layer(module):
    return next(n for n, parts in enumerate(LAYERS) if part(module) in parts)


def package(module):
    return module.split(".")[0]


CORE = [module for module in SOURCES if package(module) == "attn_dispatch"]
OUTSIDERS = [m for m in SOURCES if m not in CORE or part(m) in ("compat", "patterns")]


def test_no_import_points_up():
    edges = [(module, target) for module in CORE for target, _ in imports(module)]
    assert len(edges) > 200
    assert [(m, t) for m, t in edges if t not in CORE or layer(t) > layer(m)] == []


def test_there_is_no_import_circle():
    graph = {module: {t for t, _ in imports(module) if t != module} for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize("module", OUTSIDERS)
def test_plugins_and_compat_use_the_public_api_alone(module):
    own = f"attn_dispatch.{part(module)}" if module in CORE else package(module)
    for target, name in imports(module):
        if not f"{target}.".startswith(f"{own}."):
            assert target in PUBLIC
            assert name is None or name in importlib.import_module(target).__all__
    reached = {
        node.attr
        for node in ast.walk(SOURCES[module])
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("ad", "attn_dispatch")
    }
    assert reached <= set(importlib.import_module("attn_dispatch").__all__)


def private_names(tree):
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (n for n in names if re.match(r"(torch|triton|forward_ad)(\.\w+)*\._[^_]", n))


def test_private_names_of_torch_and_triton_stay_in_one_module_of_each_package():
    users = [module for module, tree in SOURCES.items() if any(private_names(tree))]
    assert [module for module in users if not module.endswith("private")] == []
