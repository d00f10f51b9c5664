"""The whole step, observation in to action out, beside every peer in the same run."""

import time
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import pytest

from benchmarks.cases import CASES, checkpoint_of
from benchmarks.harness import ACTING, latencies
from benchmarks.peers.runtimes import peer_graphs
from benchmarks.peers.trimmed import WindowLoop, check_same_actions
from benchmarks.speed.common import RUNTIMES, confined_to, fastest_setups, require, table
from benchmarks.speed.limits import NEAR_LIMIT, hardware_limit
from fastdt import Policy
from fastdt.latency import Stopwatch, synthetic_inputs


def draw_chart(results, file):
    """The README shows the chart of gym_paced."""
    from matplotlib.figure import Figure

    figure = Figure((6.4, 1.9), dpi=130, layout="constrained")
    panel, names = figure.subplots(), [runtime for runtime, _ in results]
    colours = ["tab:blue" if name == "fastdt" else "silver" for name in names]
    bars = panel.barh(names, [latency.p50 for latency in results.values()], color=colours)
    panel.bar_label(bars, fmt="{:,.0f}", padding=3)
    panel.set(xlabel="median µs from observation to action", xmargin=0.1)
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_act(benchmark, report, case):
    require("transformers", *RUNTIMES)
    checkpoint = checkpoint_of(case.model)
    ours = replace(checkpoint, model=replace(checkpoint.model, attention=case.attention))
    inputs = synthetic_inputs(checkpoint, case.num_envs)
    with confined_to(case.cores):
        watches = {}
        for runtime, setup, graph in peer_graphs(checkpoint, case.num_envs, case.cores):
            watches[runtime, setup] = Stopwatch(WindowLoop(checkpoint, case.num_envs, graph).act)
            check_same_actions(checkpoint, case.num_envs, watches[runtime, setup])
        policy = Policy(ours, num_envs=case.num_envs, threads=case.threads)
        us = "fastdt", f"threads={case.threads}, {case.attention}"
        watches[us] = Stopwatch(policy.act)
        for arguments in islice(inputs, ours.model.history_steps):
            watches[us].act(*arguments)

        results = latencies(watches, inputs, case.pause, ACTING)
        limit_name, limit = hardware_limit(ours.model, case)

        def setup():
            if case.pause:
                time.sleep(case.pause)
            return next(inputs), {}

        benchmark.pedantic(policy.act, setup=setup, rounds=50)

    best = fastest_setups(results)
    peer = next(latency for name, latency in best.items() if name != us)
    fastdt = results[us]
    speedup = peer.p50 / fastdt.p50
    benchmark.extra_info.update(
        {runtime: asdict(latency) for (runtime, _), latency in best.items()},
        speedup=speedup,
        limit_us=limit,
    )
    goal = f" (target {case.target}x)" if case.target else ""
    report += ["", f"{case.name}: {speedup:.1f}x the fastest peer{goal}"]
    report += table(best, limit_name, limit)
    draw_chart(best, Path("build", f"{case.name}.png"))

    if case.target:
        assert speedup >= case.target or fastdt.p50 <= NEAR_LIMIT * limit
    if case.tail_below_peer:
        assert fastdt.p99 < peer.p50
