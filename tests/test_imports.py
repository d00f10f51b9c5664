"""fastdt's modules import each other in one direction.

Imports inside functions count, and those only for type checking do not.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# The modules and packages directly under fastdt/. Each may import its own layer and those below.
LAYERS = [
    {"cli", "__main__"},
    {"__init__"},
    {"experiments"},
    {"training"},
    {"tracing"},
    {"envs", "data", "latency", "comparison"},
    {"policy", "actor_owner"},
    {"interop", "planning", "health", "overrides", "introspection"},
    {"engines"},
    {"compiler"},
    {"models"},
    {"spec", "checkpoint", "bins"},
    {"_util"},  # Also the compiled extensions, whose names begin with an underscore.
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in sorted(ROOT.glob("fastdt/**/*.py"))}
MODULES = {*FILES, *map(module_name, ROOT.glob("fastdt/*.pyi"))}


def imports(node, package):
    """Yields the modules that the code imports. `package` is where its relative imports start."""
    match node:
        case ast.Import(names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module, names, level):
            source = resolve_name("." * level + (module or ""), package)
            for alias in names:
                yield name if (name := f"{source}.{alias.name}") in MODULES else source
        case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"), _, orelse):
            for child in orelse:
                yield from imports(child, package)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from imports(child, package)


@pytest.fixture(scope="module")
def graph():
    return {
        name: MODULES & set(imports(ast.parse(path.read_bytes()), module_name(path.parent)))
        for name, path in FILES.items()
    }


def depth(module):
    part = f"{module}.__init__".split(".")[1]
    for index, layer in enumerate(LAYERS):
        if part in layer:
            return index
    assert part.startswith("_"), f"add {part!r} to LAYERS"
    return len(LAYERS) - 1


def test_no_module_imports_a_higher_layer(graph):
    upward = [
        f"{module} imports {imported}"
        for module in graph
        for imported in sorted(graph[module])
        if depth(imported) < depth(module)
    ]
    assert upward == []


def test_there_is_no_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_which_imports_count():
    source = """
from fastdt import spec, Policy
if TYPE_CHECKING:
    import fastdt.cli
else:
    import fastdt.data
def later():
    from ..envs import evaluate
"""
    found = set(imports(ast.parse(source), "fastdt.training"))
    assert found == {"fastdt.spec", "fastdt", "fastdt.data", "fastdt.envs"}
