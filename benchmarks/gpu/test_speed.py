"""The whole step on a GPU, host array in to host array out, beside every peer in the same run."""

from dataclasses import asdict, replace
from functools import partial
from itertools import islice

import numpy as np
import pytest

from benchmarks.cases import Case, checkpoint_of
from benchmarks.gpu.jobs import wait_for_other_jobs
from benchmarks.gpu.peers import ResidentRings, gpu_peers
from benchmarks.gpu.rehearsal import REHEARSAL, TORCH_DEVICE, at_most, sized
from benchmarks.harness import ACTING, latencies
from benchmarks.peers import planning
from benchmarks.peers.gtrxl import Reprojecting
from benchmarks.peers.trimmed import check_same_actions
from fastdt import Policy
from fastdt.engines import EngineOptions
from fastdt.engines.cuda.gpu import Gpu
from fastdt.latency import Stopwatch, synthetic_inputs

CASES = [  # the targets are for an H100
    Case("gym_paced", "gym", 3, pause=0.002),
    Case("gym_back_to_back", "gym", 2),
    Case("online_dt_paced", "online_dt", 3, pause=0.020),
    Case("atari_paced", "atari", 3, pause=0.016),
    Case("gym_4096_envs", "gym", 2, num_envs=4096),
]
MAX_MICROSECONDS = {"gym_paced": 40}
SCHEDULE = ACTING._replace(seconds=0.25)  # steps are short here
if REHEARSAL:
    SCHEDULE = ACTING._replace(rounds=1, seconds=0.025, calls=2)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_act(benchmark, conclude, case):
    case = replace(case, num_envs=case.num_envs and at_most(case.num_envs, 2))
    checkpoint = sized(checkpoint_of(case.model))
    inputs, watches = synthetic_inputs(checkpoint, case.num_envs), {}
    for name, peer in gpu_peers(checkpoint, case.num_envs):
        watches[name] = Stopwatch(peer.act)
        check_same_actions(checkpoint, case.num_envs, watches[name], TORCH_DEVICE)
    policy = Policy(checkpoint, device="cuda", num_envs=case.num_envs)
    watches["fastdt"] = Stopwatch(policy.act)
    for arguments in islice(inputs, checkpoint.model.context):
        watches["fastdt"].act(*arguments)

    wait_for_other_jobs()
    results = latencies(watches, inputs, case.pause, SCHEDULE)
    benchmark.pedantic(policy.act, setup=lambda: (next(inputs), {}), rounds=at_most(50, 1))
    ours = results["fastdt"]
    peer = min(results.keys() - {"fastdt"}, key=lambda name: results[name].p50)
    speedup, most = results[peer].p50 / ours.p50, MAX_MICROSECONDS.get(case.name)
    conclude(
        f"p50 {ours.p50:,.1f} µs, p99 {ours.p99:,.0f}, max {ours.max:,.0f}, "
        f"first {ours.first_call:,.0f}; {speedup:.2f}x {peer} ({results[peer].p50:,.0f} µs); "
        f"target {case.target}x" + (f" and {most} µs" if most else ""),
        met=speedup >= case.target and (most is None or ours.p50 <= most),
        **{name: asdict(result) for name, result in results.items()},
    )


def test_gtrxl(benchmark, compare):
    checkpoint = sized(checkpoint_of("gtrxl"))
    contenders = {
        "fastdt": Policy(checkpoint, device="cuda"),
        "re-projecting": Reprojecting(checkpoint, 1, TORCH_DEVICE),
        "compiled graph with a KV cache": ResidentRings(checkpoint, Gpu("cuda"), compiled=True),
    }
    watches = {name: Stopwatch(each.act) for name, each in contenders.items()}
    inputs = synthetic_inputs(checkpoint)
    for arguments in islice(inputs, checkpoint.model.context + at_most(10, 1)):  # until it slides
        ours, *theirs = (watch.act(*arguments) for watch in watches.values())
        np.testing.assert_allclose(theirs, [ours] * len(theirs), rtol=0, atol=1e-4)
    wait_for_other_jobs()
    results = latencies(watches, inputs, 0, SCHEDULE)
    benchmark.pedantic(contenders["fastdt"].act, next(inputs), rounds=at_most(50, 1))
    medians = {name: result.p50 / 1e6 for name, result in results.items()}
    compare("one step", medians, {"re-projecting": 10, "compiled graph with a KV cache": 2})


@pytest.mark.parametrize("case", planning.CASES)
def test_plan(benchmark, compare, case):
    checkpoint, options = sized(planning.checkpoint_of(case)), EngineOptions("cuda")
    kv_cache = partial(planning.KVCache, device=TORCH_DEVICE)
    plans = {
        "fastdt": planning.timed_plans(checkpoint, options),
        "kv_cache": planning.timed_plans(checkpoint, options, kv_cache),
    }
    for each in plans.values():  # the first plan loads the engine
        next(each)
    wait_for_other_jobs()
    seconds = planning.median_plan_seconds(plans, at_most(5, 1))
    seconds["uncached"] = planning.uncached_seconds(checkpoint, EngineOptions(TORCH_DEVICE))
    benchmark.pedantic(next, (plans["fastdt"],))
    compare("one plan", seconds, planning.TARGETS)
