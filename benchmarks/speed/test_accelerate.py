"""`fastdt.accelerate` in each codebase's evaluation loop, beside the original in the same run."""

import sys
from itertools import product

import pytest

from benchmarks.harness import in_subprocess
from benchmarks.peers import d3rlpy
from benchmarks.speed.accelerate import CASES, measure_codebase


@pytest.mark.parametrize("codebase", CASES)
def test_accelerate(benchmark, report, codebase):
    python = d3rlpy.PYTHON if codebase == "d3rlpy" else sys.executable
    if not python:
        pytest.skip("FASTDT_D3RLPY_PYTHON does not name a Python with d3rlpy; `make bench` sets it")
    figures = benchmark.pedantic(in_subprocess, (python, measure_codebase, codebase))
    if "missing" in figures:
        pytest.skip(figures["missing"])
    benchmark.extra_info.update(figures)

    targets = {("accelerated", "back to back"): 4, ("frozen", "back to back"): 5}
    if CASES[codebase].next_action_only:
        targets["frozen", "paced"] = 10
    speedups = {}
    report += ["", f"accelerate, {codebase}"]
    for case in product(("accelerated", "frozen"), figures):
        model, pace = case
        before, after = figures[pace]["original"], figures[pace][model]
        speedups[case] = before / after
        goal = f" (target {targets[case]}x)" if case in targets else ""
        times = f"{before:8,.0f} µs to {after:6,.0f} µs"
        report.append(f"  {model:<13}{pace:<14}{times}, {speedups[case]:.1f}x{goal}")
    assert all(speedups[case] >= target for case, target in targets.items()), speedups
