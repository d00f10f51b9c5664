"""One file for each method. It begins with the method's config, and `prepare` makes its learner."""

import ast
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from fastdt.training.parts.config import RunConfig


def load(method: str) -> tuple[type[RunConfig], Callable[..., Any]]:
    """Imports a method's file, and returns its config class and its `prepare`."""
    module = import_module(f"{__name__}.{method.replace('-', '_')}")
    return getattr(module, read_config(method).__name__), module.prepare


@cache
def read_config(method: str) -> type[RunConfig]:
    """A copy of the method's config class, from which the command line makes its flags.

    Importing the method's file would import PyTorch, which takes seconds and may not be installed.
    So this runs only the file's first class, and the imports that the class uses.
    """
    file = Path(__file__).with_name(f"{method.replace('-', '_')}.py")
    source = file.read_text("utf-8")
    *before, config = ast.parse(source[: source.index("\n\n\n", source.index("\nclass "))]).body
    assert isinstance(config, ast.ClassDef)
    used = {node.id for node in ast.walk(config) if isinstance(node, ast.Name)}
    imports = [
        node
        for node in before
        if isinstance(node, ast.ImportFrom) and used & {x.asname or x.name for x in node.names}
    ]
    names: dict[str, Any] = {"__name__": __name__}
    exec(compile(ast.Module([*imports, config], []), file, "exec"), names)
    return names[config.name]
