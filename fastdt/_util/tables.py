"""Tables as plain text."""

from collections.abc import Iterable, Sequence


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column holds labels, and the others hold numbers."""
    lines = [headings, *rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    cells = ([label.ljust(first), *map(str.rjust, rest, widths)] for label, *rest in lines)
    return "\n".join("  ".join(line).rstrip() for line in cells)
