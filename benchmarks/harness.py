"""Times contenders in turns, on the same cores."""

import fcntl
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import pytest

from fastdt.latency import Latency, Stopwatch

Contender = tuple[str, str]  # a runtime and its set-up
Results = dict[Contender, Latency]

N_ROUNDS = 5  # contenders take turns, so that a noisy second falls on all of them
TURN_SECONDS = 0.5
NEAR_LIMIT = 1.25


@contextmanager
def confined_to(n_cores: int) -> Iterator[None]:
    def confine(cores: Collection[int]) -> None:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    allowed = os.sched_getaffinity(0)
    if len(allowed) < n_cores:
        pytest.skip(f"this case needs {n_cores} cores")
    confine(sorted(allowed)[:n_cores])
    try:
        yield
    finally:
        confine(allowed)


def wait_for_quiet() -> None:
    """`make gpu-check` prepares its cases together, each under a shared lock, and times one."""
    if lock := os.environ.get("FASTDT_TURN_LOCK"):
        fcntl.flock(int(lock), fcntl.LOCK_UN)
        fcntl.flock(int(lock), fcntl.LOCK_EX)


def take_turns(
    watches: dict[Contender, Stopwatch],
    inputs: Iterator[tuple[Any, Any]],
    pause: float,
    brief: bool = False,
) -> Results:
    """`brief` suits a survey of many cases."""
    wait_for_quiet()
    seconds, fewest = (TURN_SECONDS / 10, 2) if brief else (TURN_SECONDS, 15)
    first_calls = {name: watch.samples[0] for name, watch in watches.items()}
    samples: dict[Contender, list[float]] = {name: [] for name in watches}
    for _ in range(N_ROUNDS):
        for name, watch in watches.items():
            time.sleep(0.05)  # the last contender's threads stop spinning
            watch.pause, watch.samples = pause, []
            deadline = time.perf_counter() + seconds
            while time.perf_counter() < deadline or len(watch.samples) < fewest:
                watch.act(*next(inputs))
            # The first few only take the caches back.
            samples[name] += watch.samples[min(5, len(watch.samples) // 2) :]
    return {name: Latency.of(samples[name], first_calls[name]) for name in watches}


def fastest_setups(results: Results) -> Results:
    """Each runtime's fastest set-up. The fastest runtime is first."""
    best: dict[str, Contender] = {}
    for name in sorted(results, key=lambda name: results[name].p50):
        best.setdefault(name[0], name)
    return {name: results[name] for name in best.values()}


def table(results: Results, limit_name: str, limit: float) -> Iterator[str]:
    yield f"  {'µs':<44}{'p50':>10}{'p99':>10}{'max':>10}{'first call':>12}"
    for name, latency in results.items():
        p50, p99, worst, first = astuple(latency)
        yield f"  {', '.join(name):<44}{p50:10,.0f}{p99:10,.0f}{worst:10,.0f}{first:12,.0f}"
    yield f"  {'limit: ' + limit_name:<44}{limit:10,.0f}"
