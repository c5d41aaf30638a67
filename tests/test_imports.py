"""Imports follow the layers and form no cycle, in every module of the package."""

import ast
import functools
import graphlib
import importlib.util

import pytest
from helpers import ROOT

import qgap_jax as qg

# For each layer, the other layers that it may import. Every layer may also import `utils`.
LAYERS = {
    "utils": [],
    "mdp": [],
    "agents": [],
    "lane": ["mdp", "agents"],
    "compiler": ["agents", "lane"],
    "backends": ["agents", "lane", "compiler"],
    "results": ["mdp"],
    "tuning_record": ["mdp", "agents"],
    "runner": ["mdp", "agents", "lane", "backends", "results", "tuning_record"],
    "loading": ["results", "runner"],
    "theory": ["mdp", "agents", "results"],
    "analysis": ["mdp", "results", "theory"],
    "reporting": ["mdp", "results", "theory", "analysis"],
    "tuning": ["lane", "mdp", "agents", "results", "tuning_record", "runner", "analysis"],
    "__init__": [],  # it imports on first use
    "cli": [
        *("mdp", "agents", "results", "runner", "theory"),
        *("analysis", "reporting", "tuning", "loading", "__init__"),
    ],
    "__main__": ["cli"],
}
UNSTABLE_JAX_MODULES = ("jax._src", "jax.core", "jax.experimental", "jax.extend")


def list_imported_names(source, package):
    """Return the dotted names that a module of `package` imports, also inside functions."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


@functools.cache
def read_sources():
    """Return the source of each module, by a name such as "qgap_jax.lane.__init__"."""
    paths = (ROOT / "qgap_jax").rglob("*.py")
    return {".".join(x.relative_to(ROOT).with_suffix("").parts): x.read_text() for x in paths}


def find_defining_module(name):
    """Return the package's module that an imported name is, or is defined in."""
    parent, _, last_part = name.rpartition(".")
    if parent == "qgap_jax" and last_part in qg.__all__:
        value = getattr(qg, last_part)
        return getattr(value, "__module__", value.__name__)
    candidates = [name, f"{name}.__init__", parent, f"{parent}.__init__"]
    return next(candidate for candidate in candidates if candidate in read_sources())


def find_imported_modules(source, package):
    names = list_imported_names(source, package)
    return {find_defining_module(name) for name in names if name.split(".")[0] == "qgap_jax"}


@functools.cache
def build_import_graph():
    return {
        module: find_imported_modules(source, module.rpartition(".")[0])
        for module, source in read_sources().items()
    }


def get_layer(module):
    return module.split(".")[1]


def test_imports_follow_the_layers():
    graphlib.TopologicalSorter(LAYERS).prepare()
    assert {get_layer(module) for module in read_sources()} == set(LAYERS)
    violations = [
        (module, imported)
        for module, imported_modules in build_import_graph().items()
        for imported in imported_modules
        if get_layer(imported) not in (get_layer(module), "utils", *LAYERS[get_layer(module)])
    ]
    assert not violations


def test_imports_form_no_cycle():
    graph = build_import_graph()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_only_the_entry_points_of_the_runner_import_resume():
    importers = {
        module.removeprefix("qgap_jax.runner.")
        for module, imported_modules in build_import_graph().items()
        if get_layer(module) == "runner" and ".resume." not in module
        if any(".resume." in imported for imported in imported_modules)
    }
    assert importers == {"api", "execution"}


def test_only_reporting_and_the_command_import_matplotlib():
    layers = {
        get_layer(module)
        for module, source in read_sources().items()
        for name in list_imported_names(source, module.rpartition(".")[0])
        if name.startswith("matplotlib")
    }
    assert layers - {"cli"} == {"reporting"}


def test_only_jax_compat_uses_unstable_jax_modules():
    users = set()
    for module, source in read_sources().items():
        names = list_imported_names(source, module.rpartition(".")[0])
        names += [ast.unparse(x) for x in ast.walk(ast.parse(source)) if type(x) is ast.Attribute]
        if any(name.startswith(UNSTABLE_JAX_MODULES) for name in names):
            users.add(module)
    assert users == {"qgap_jax.utils.jax_compat"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import qgap_jax.runner.job", "runner.job"),
        ("from qgap_jax import runner", "runner.__init__"),
        ("from qgap_jax import run", "runner.api"),
        ("from qgap_jax import draws", "agents.draws"),
        ("from ...runner import job", "runner.job"),
        ("def f():\n    from qgap_jax.runner.job import Job", "runner.job"),
        ("import numpy, qgap_jax as qg", "__init__"),
    ],
)
def test_every_form_of_import_is_resolved(source, expected):
    assert find_imported_modules(source, "qgap_jax.backends.cuda") == {f"qgap_jax.{expected}"}
