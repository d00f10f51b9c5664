"""The whole step, observation in to action out, beside every peer in the same run."""

import time
from copy import copy
from dataclasses import asdict, replace
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from benchmarks.cases import CASES, GTRXL, checkpoint_of
from benchmarks.harness import Contender
from benchmarks.peers.gtrxl import Reprojecting, RingLoop, cached_graphs
from benchmarks.peers.runtimes import window_graphs
from benchmarks.peers.trimmed import WindowLoop, check_same_actions
from benchmarks.speed.common import RUNTIMES, confined_to, require
from benchmarks.speed.contest import Outcome, checked_peers, peers_row, race
from benchmarks.speed.limits import hardware_limit
from fastdt import Policy
from fastdt.comparison import largest_action_difference
from fastdt.latency import Stopwatch, synthetic_inputs

PLAYS_THE_HISTORY = Contender("ONNX Runtime", "threads=1")


def draw_chart(results, file):
    """The README shows the chart of gym_paced."""
    from matplotlib.figure import Figure

    figure = Figure((6.4, 1.9), dpi=130, layout="constrained")
    panel, names = figure.subplots(), [contender.runtime for contender in results]
    colours = ["tab:blue" if name == "fastdt" else "silver" for name in names]
    bars = panel.barh(names, [latency.p50 for latency in results.values()], color=colours)
    panel.bar_label(bars, fmt="{:,.0f}", padding=3)
    panel.set(xlabel="median µs from observation to action", xmargin=0.1)
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file)


def attending(checkpoint, attention):
    return replace(checkpoint, model=replace(checkpoint.model, attention=attention))


@cache
def action_error(model, attention, precision):
    return largest_action_difference(
        attending(checkpoint_of(model), attention), precision=precision
    )


@pytest.fixture
def judge(benchmark, tables):
    def judge(case, outcomes, peers):
        tables["Acting, µs"] += [outcome.row() for outcome in outcomes]
        tables["The peers' p50, µs"].append(peers_row(case.name, peers))
        benchmark.extra_info.update(
            fastdt=[outcome.row() for outcome in outcomes],
            peers={", ".join(peer): asdict(latency) for peer, latency in peers.items()},
        )
        if missed := [f"{o.name} in {o.precision}: {m}" for o in outcomes for m in o.misses()]:
            pytest.fail("; ".join(missed), pytrace=False)

    return judge


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_act(benchmark, judge, case):
    require("transformers", *RUNTIMES)
    checkpoint, num_envs = checkpoint_of(case.model), case.num_envs
    inputs = synthetic_inputs(checkpoint, num_envs)
    targets = {Contender("fastdt", "window", each): goal for each, goal in case.targets.items()}
    if case.sliding_target:
        targets[Contender("fastdt", "sliding")] = case.sliding_target
    with confined_to(case.cores):
        watches, specs = {}, {}
        for us in targets:
            ours = attending(checkpoint, us.setup)
            policy = Policy(ours, num_envs=num_envs, threads=case.threads, precision=us.precision)
            watches[us], specs[us] = Stopwatch(policy.act), ours.model
            for arguments in islice(inputs, ours.model.history_steps):
                watches[us].act(*arguments)
        graphs = window_graphs(checkpoint, num_envs, case.cores)
        loop = WindowLoop(checkpoint, num_envs, graphs[PLAYS_THE_HISTORY])
        check_same_actions(checkpoint, num_envs, loop)

        results, peers = race(watches, checked_peers(loop, graphs, inputs), inputs, case.pause)
        limits = {us: hardware_limit(specs[us], case, us.precision) for us in targets}

        def setup():
            if case.pause:
                time.sleep(case.pause)
            return next(inputs), {}

        benchmark.pedantic(policy.act, setup=setup, rounds=20)

    in_float32 = {name: each for name, each in (results | peers).items() if "float32" in name}
    draw_chart(in_float32, Path("build", f"{case.name}.png"))
    outcomes = [
        Outcome(
            case.name + ", sliding" * (us.setup == "sliding"),
            us.precision,
            results[us],
            peers,
            target,
            limits[us],
            action_error(case.model, us.setup, us.precision),
            case.tail_below_peer,
        )
        for us, target in targets.items()
    ]
    judge(case, outcomes, peers)


def test_act_with_gtrxl(benchmark, judge):
    require(*RUNTIMES)
    case, checkpoint = GTRXL, checkpoint_of(GTRXL.model)
    spec, inputs = checkpoint.model, synthetic_inputs(checkpoint)
    history = list(islice(inputs, spec.context + 10))  # until the memory has slid
    with confined_to(case.cores):
        eager = Reprojecting(checkpoint, case.cores)
        expected = np.array([eager.act(*arguments) for arguments in history])

        def error(player):
            return np.abs([player.act(*arguments) for arguments in history] - expected).max()

        watches, errors = {}, {}
        for precision in case.targets:
            policy = Policy(checkpoint, threads=case.threads, precision=precision)
            watch = watches[Contender("fastdt", "sliding", precision)] = Stopwatch(policy.act)
            errors[precision] = error(watch)
        graphs = cached_graphs(checkpoint, case.cores)
        loop = RingLoop(spec, graphs[PLAYS_THE_HISTORY])
        assert error(loop) < 1e-4
        rivals = checked_peers(loop, graphs, inputs)
        for threads in range(1, case.cores + 1):
            eager = copy(eager)
            eager.threads, watch = threads, Stopwatch(eager.act)
            watch.act(*next(inputs))
            rivals[Contender("eager, re-projecting", f"threads={threads}")] = watch

        results, peers = race(watches, rivals, inputs, 0)
        limits = {each: hardware_limit(spec, case, each, with_caches=True) for each in errors}
        benchmark.pedantic(policy.act, next(inputs), rounds=20)

    outcomes = [
        Outcome(case.name, each, latency, peers, target, limits[each], errors[each])
        for (each, target), latency in zip(case.targets.items(), results.values(), strict=True)
    ]
    # Public GTrXLs re-project. Against them only the ratio counts, so there is no limit.
    public = {peer: each for peer, each in peers.items() if "re-projecting" in peer.runtime}
    outcomes.append(replace(outcomes[0], peers=public, target=10, limit=("none", 0)))
    judge(case, outcomes, peers)
