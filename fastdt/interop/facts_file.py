"""Facts that come as text, from a JSON file or the command line, and the files that they name."""

import json
from pathlib import Path
from typing import Any

import numpy as np


def read_facts(file: Path) -> dict[str, Any]:
    file = file.expanduser()
    if file.stat().st_size > 2**30:
        raise ValueError(f"{file} is over 1 GiB, so it is no facts file")
    try:
        facts = json.loads(file.read_bytes(), object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(facts, dict):
        raise ValueError(f'{file} must hold one JSON object, such as {{"context": 20}}')
    return with_files(facts, file.parent)


def with_files(facts: dict[str, Any], folder: Path) -> dict[str, Any]:
    """An array can be given as a .npy file. Paths start from `folder`."""
    for name, value in facts.items():
        if isinstance(value, str) and name == "config":
            facts[name] = folder / Path(value).expanduser()
        elif isinstance(value, str) and value.endswith(".npy"):
            try:  # mapped, so that a damaged header cannot ask for more memory than the file has
                facts[name] = np.lib.format.open_memmap(folder / Path(value).expanduser(), "r")
            except (ValueError, EOFError) as error:
                raise ValueError(f"{name}: {value} is not an array of numbers ({error})") from None
    return facts


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep the last of two values for one name."""
    named: dict[str, Any] = {}
    for name, value in pairs:
        if name in named and named[name] != value:
            raise ValueError(f"it gives {name} two values")
        named[name] = value
    return named
