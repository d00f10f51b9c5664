"""The tests and the benchmarks do not import each other. What both need is in support/."""

import ast

import pytest

from tests.test_imports import ROOT, imports, module_name

FORBIDDEN = {"tests": {"benchmarks"}, "benchmarks": {"tests"}, "support": {"tests", "benchmarks"}}


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_no_forbidden_import(folder):
    found = [
        (module_name(path), imported)
        for path in ROOT.glob(f"{folder}/**/*.py")
        for imported in imports(ast.parse(path.read_bytes()), module_name(path.parent))
    ]
    assert found
    assert [pair for pair in found if pair[1].split(".")[0] in FORBIDDEN[folder]] == []
