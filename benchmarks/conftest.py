from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pytest

from benchmarks.gpu.rehearsal import REHEARSAL

_REPORT = pytest.StashKey[list[str]]()
_TABLES = pytest.StashKey[dict[str, list[dict[str, str]]]]()


@pytest.fixture
def report(request: pytest.FixtureRequest) -> list[str]:
    """Lines added to this are printed when the run ends."""
    return request.config.stash.setdefault(_REPORT, [])


@pytest.fixture
def tables(request: pytest.FixtureRequest) -> dict[str, list[dict[str, str]]]:
    """Rows of cells by column, under each title. They are printed in Markdown when the run ends."""
    return request.config.stash.setdefault(_TABLES, defaultdict(list))


@pytest.fixture
def conclude(request: pytest.FixtureRequest, benchmark: Any, report: list[str]) -> Callable:
    """Reports a case's summary and figures, and fails it if it has not `met` its targets."""

    def conclude(summary: str, met: bool = True, **figures: Any) -> None:
        benchmark.extra_info.update(figures, summary=summary)
        report.extend(["", f"{request.node.name}: {summary}"])
        if not (met or REHEARSAL):
            pytest.fail("target missed")

    return conclude


@pytest.fixture
def compare(conclude: Callable) -> Callable:
    """Concludes with a table of times. `targets` are the speed-ups of "fastdt" over some rows."""

    def compare(title: str, seconds: dict[str, float], targets: dict | None = None) -> None:
        rows = {name: f"  {name:<44}{1e6 * each:16,.1f} µs" for name, each in seconds.items()}
        speedups = {peer: seconds[peer] / seconds["fastdt"] for peer in targets or {}}
        for peer, speedup in speedups.items():
            rows[peer] += f"{speedup:8.2f}x (target {targets[peer]}x)"
        met = all(speedup >= targets[peer] for peer, speedup in speedups.items())
        conclude("\n".join([title, *rows.values()]), met, speedups=speedups, **seconds)

    return compare


def _markdown(rows: list[dict[str, str]]) -> list[str]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return [f"| {' | '.join(cells)} |" for cells in lines]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    stash = terminalreporter.config.stash
    lines = list(stash.get(_REPORT, []))
    for title, rows in stash.get(_TABLES, {}).items():
        lines += ["", title, "", *_markdown(rows)]
    if lines:
        terminalreporter.section("fastdt beside its peers")
        terminalreporter.write_line("\n".join(lines))
