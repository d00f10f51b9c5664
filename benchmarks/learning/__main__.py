import importlib
import json
from pathlib import Path
from typing import Literal

import typer

from benchmarks.harness import timed

_MODULES = {file.stem for file in Path(__file__).parent.glob("[a-z]*.py")} - {
    "common",
    "locomotion",
    "memory",
}
Name = Literal[*sorted(module.replace("_", "-") for module in _MODULES)]


def main(name: Name, seed: int = 0) -> None:
    """Prints one JSON object with `score` and `control`."""
    task = importlib.import_module(f"benchmarks.learning.{name.replace('-', '_')}")
    seconds, figures = timed(task.run, seed)
    print(json.dumps(figures | {"seconds": round(seconds)}))


typer.run(main)
