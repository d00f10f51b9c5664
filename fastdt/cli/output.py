"""How commands show results."""

import json
from collections.abc import Mapping
from typing import Any

from fastdt._util.tables import format_table
from fastdt.latency import Latency

HOW_TO_COMPARE = "To compare with plain PyTorch, install it: pip install 'fastdt[torch]'"


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report))


def print_latencies(rows: Mapping[str, Latency]) -> None:
    cells = ([name, *(f"{x:,.0f}" for x in vars(row).values())] for name, row in rows.items())
    print(format_table(["µs a step", "p50", "p99", "max", "first call"], cells))
