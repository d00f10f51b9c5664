"""The order in which people count names: episode_2 comes before episode_10."""

import re
from pathlib import Path


def natural_key(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d{1,100})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def entries_in_order(folder: Path) -> list[Path]:
    """Without hidden files, such as those that macOS and Excel leave beside the real ones."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    return sorted(entries, key=lambda entry: natural_key(entry.name))
