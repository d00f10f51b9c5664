"""The C library with the Gym model: its load, its calls, swaps, and the tail at a fixed rate.

FASTDT_LOOP_SECONDS sets how long fastdt runs at 1 kHz. The peer runs a fifth as long.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from statistics import median

import numpy as np
import pytest

from benchmarks.cases import checkpoint_of
from benchmarks.harness import ACTING, SETTLE, latencies, take_turns
from benchmarks.peers.runtimes import window_graphs
from benchmarks.peers.trimmed import WindowLoop, check_same_actions
from benchmarks.speed.c_library import UNTIMED_CALLS, c_calls
from benchmarks.speed.common import RUNTIMES, confined_to, require
from benchmarks.speed.contest import fastest_peer
from fastdt import Policy
from fastdt.latency import Stopwatch, measure, synthetic_inputs
from support.builds import built, run

LOOP_SECONDS = float(os.environ.get("FASTDT_LOOP_SECONDS", 10))
CORES, ROUNDS = 2, 10
LOAD = "one other process copies 64 MB arrays without a pause, at the same priority"


@pytest.fixture(autouse=True)
def two_cores():
    built("c_library")
    with confined_to(CORES):
        yield


@pytest.fixture
def checkpoint():
    return checkpoint_of("gym")


@pytest.fixture
def file(checkpoint, tmp_path):
    return Policy(checkpoint).save(tmp_path / "gym.fastdt")


def fixed_rate(act, inputs, n_calls, *, period, swap=None, n_swaps=0):
    """As `c_calls`, from Python. A tick that passes during a call is skipped."""
    watch, lateness, tick = Stopwatch(act), [], time.perf_counter()

    def step():
        nonlocal tick
        arguments, now = next(inputs), time.perf_counter()
        tick += ((now - tick) // period + 1) * period
        time.sleep(tick - now)
        lateness.append(1e6 * (time.perf_counter() - tick))
        watch.act(*arguments)

    def swaps(begin):
        for index in range(n_swaps):
            time.sleep(max(0, begin + n_calls * period * index / n_swaps - time.perf_counter()))
            swap()

    for _ in range(UNTIMED_CALLS):
        step()
    with ThreadPoolExecutor(1) as pool:
        swapping = pool.submit(swaps, tick)
        while len(lateness) < UNTIMED_CALLS + n_calls or not swapping.done():
            step()
    swapping.result()
    return list(zip(watch.samples, lateness, strict=True))[UNTIMED_CALLS:]


def tails(samples):
    """A table of the calls' times and of how late they started, and its figures."""
    heads = "calls", "p50", "p99.9", "max", "late p50", "late p99.9", "late max"
    figures = {}
    for name, each in samples.items():
        quantiles = np.percentile(each, [50, 99.9, 100], axis=0).T.ravel().tolist()
        figures[name] = dict(zip(heads, [len(each), *quantiles], strict=True))
    lines = [f"  {'µs':<44}" + "".join(f"{head:>11}" for head in heads)]
    for name, row in figures.items():
        lines.append(f"  {name:<44}" + "".join(f"{value:11,.0f}" for value in row.values()))
    return "\n".join(lines), figures


def test_load(benchmark, conclude, file):
    runs = []
    benchmark.pedantic(lambda: runs.append(run(built("c_library"), file).split()), rounds=21)
    microseconds, n_bytes = np.median(np.array(runs, float), axis=0)
    milliseconds, megabytes = microseconds / 1e3, n_bytes / 1e6
    summary = f"{milliseconds:.1f} ms and {megabytes:.1f} MB in a new process (target 10 of each)"
    conclude(summary, milliseconds < 10 and megabytes < 10, ms=milliseconds, megabytes=megabytes)


@pytest.mark.parametrize("pause", [0.002, 0], ids=["paced", "back_to_back"])
def test_call(benchmark, compare, checkpoint, file, pause):
    inputs, n_calls = synthetic_inputs(checkpoint), 250

    def python_turn():
        watch = Stopwatch(Policy.load(file).act, pause)
        for arguments in islice(inputs, UNTIMED_CALLS + n_calls):
            watch.act(*arguments)
        return watch.samples[UNTIMED_CALLS:]

    turns = {
        "fastdt": lambda: [each for each, _ in c_calls(file, n_calls, pause=pause)],
        "Policy.act": python_turn,
    }
    samples = benchmark.pedantic(take_turns, (turns, ROUNDS, SETTLE))
    seconds = {name: median(each) / 1e6 for name, each in samples.items()}
    compare("median call from C, and from Python", seconds, {"Policy.act": 1})


@pytest.mark.parametrize("caller", ["c", "python_program_file", "python_checkpoint"])
def test_swaps(benchmark, conclude, checkpoint, file, tmp_path, caller):
    inputs, period, n_swaps = synthetic_inputs(checkpoint), 0.002, 100
    unprepared = Policy(checkpoint, background=False).act
    window = measure(unprepared, inputs, checkpoint.model.history_steps, 200, period).p50
    calls = partial(c_calls, file)
    if caller != "c":
        source = file if caller == "python_program_file" else checkpoint.save(tmp_path / "gym")
        policy = Policy.load(source)
        calls = partial(fixed_rate, policy.act, inputs, swap=partial(policy.swap, source))
    lengths = []

    def with_swaps():
        samples = calls(250, period=period, n_swaps=n_swaps // ROUNDS)
        lengths.append(len(samples))  # more, if the swaps took longer
        return samples

    turns = {"with swaps": with_swaps, "without": lambda: calls(lengths[-1], period=period)}
    table, figures = tails(benchmark.pedantic(take_turns, (turns, ROUNDS, SETTLE)))
    excess = figures["with swaps"]["max"] - figures["without"]["max"]
    summary = (
        f"{n_swaps} swaps at 500 Hz change the slowest call by {excess:+,.0f} µs "
        f"(target: at most a call that computes the whole window, {window:,.0f} µs)"
    )
    conclude(f"{summary}\n{table}", excess <= window, window=window, **figures)


@contextmanager
def other_work():
    script = "import numpy\na, b = numpy.ones((2, 8_000_000))\nwhile True: a[:] = b"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("loaded", [False, True], ids=["quiet", "loaded"])
def test_one_kilohertz(benchmark, conclude, checkpoint, file, loaded):
    require("transformers", *RUNTIMES)
    inputs, period, watches = synthetic_inputs(checkpoint), 0.001, {}
    for peer, graph in window_graphs(checkpoint, None, CORES).items():
        if peer.precision == "float32":  # as fastdt is here
            watches[peer] = Stopwatch(WindowLoop(checkpoint, None, graph).act)
            check_same_actions(checkpoint, None, watches[peer])

    n_calls = round(LOOP_SECONDS / period / ROUNDS)
    with other_work() if loaded else nullcontext():
        peer, _ = fastest_peer(latencies(watches, inputs, period, ACTING), narrow=False)
        watches[peer].pause = 0
        turns = {
            "fastdt": partial(c_calls, file, n_calls, period=period),
            f"{peer.runtime}, {peer.setup}": partial(
                fixed_rate, watches[peer].act, inputs, n_calls // 5, period=period
            ),
        }
        table, figures = tails(benchmark.pedantic(take_turns, (turns, ROUNDS, SETTLE)))
    conclude(f"at 1 kHz on {CORES} cores{f'; {LOAD}' * loaded}\n{table}", **figures)
