"""How commands show results."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from fastdt.latency import Latency

HOW_TO_COMPARE = "To compare with plain PyTorch, install it: pip install 'fastdt[torch]'"


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column holds labels, and the others hold numbers."""
    numbers = (Column(heading, justify="right") for heading in headings[1:])
    table = Table(headings[0], *numbers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console().print(table)


def print_latencies(rows: Mapping[str, Latency]) -> None:
    cells = ([name, *(f"{x:,.0f}" for x in vars(row).values())] for name, row in rows.items())
    print_table(["µs a step", "p50", "p99", "max", "first call"], cells)
