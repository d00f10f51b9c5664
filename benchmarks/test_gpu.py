"""The whole step on a GPU, host array in to host array out, beside every peer in the same run."""

from dataclasses import asdict
from functools import partial
from itertools import islice
from statistics import median

import numpy as np
import pytest
import torch

from benchmarks import planning_peers
from benchmarks.cases import Case, checkpoint_of
from benchmarks.gpu_peers import ResidentRings, gpu_peers
from benchmarks.memory_peers import PAPER_GTRXL, Reprojecting
from benchmarks.test_act import check_same_actions
from benchmarks.turns import take_turns, wait_for_quiet
from fastdt import Policy
from fastdt.engines import EngineOptions
from fastdt.engines.cuda.gpu import Gpu
from fastdt.latency import Stopwatch, synthetic_inputs
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU_CASES = [  # the targets are for an H100
    Case("gym_paced", "gym", 3, pause=0.002),
    Case("gym_back_to_back", "gym", 2),
    Case("online_dt_paced", "online_dt", 3, pause=0.020),
    Case("atari_paced", "atari", 3, pause=0.016),
    Case("gym_4096_envs", "gym", 2, num_envs=4096),
]
MOST_MICROSECONDS = {"gym_paced": 40}


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr("benchmarks.turns.TURN_SECONDS", 0.25)  # steps are short here


@pytest.mark.parametrize("case", GPU_CASES, ids=lambda case: case.name)
def test_act_on_gpu(benchmark, report, case):
    checkpoint = checkpoint_of(case.model)
    inputs, watches = synthetic_inputs(checkpoint, case.num_envs), {}
    for name, peer in gpu_peers(checkpoint, case.num_envs):
        watches[name] = Stopwatch(peer.act)
        check_same_actions(checkpoint, case, watches[name], device="cuda")
    policy = Policy(checkpoint, device="cuda", num_envs=case.num_envs)
    watches["fastdt"] = Stopwatch(policy.act)
    for arguments in islice(inputs, checkpoint.model.context):
        watches["fastdt"].act(*arguments)

    results = take_turns(watches, inputs, case.pause)
    benchmark.pedantic(policy.act, setup=lambda: (next(inputs), {}), rounds=50)  # back to back
    ours = results["fastdt"]
    peer = min(results.keys() - {"fastdt"}, key=lambda name: results[name].p50)
    speedup, most = results[peer].p50 / ours.p50, MOST_MICROSECONDS.get(case.name)
    summary = (
        f"p50 {ours.p50:,.0f} µs, p99 {ours.p99:,.0f}, max {ours.max:,.0f}, "
        f"first {ours.first_call:,.0f}; {speedup:.1f}x {peer} ({results[peer].p50:,.0f} µs); "
        f"target {case.target}x" + (f" and {most} µs" if most else "")
    )
    latencies = {name: asdict(result) for name, result in results.items()}
    benchmark.extra_info.update(latencies, speedup=speedup, summary=summary)
    report.append(f"{case.name} on {torch.cuda.get_device_name()}: {summary}")

    assert speedup >= case.target
    assert most is None or ours.p50 <= most


def check_targets(benchmark, report, name, medians, targets):
    """`medians` are in microseconds, of fastdt and of each peer that `targets` names."""
    speedups = {peer: medians[peer] / medians["fastdt"] for peer in targets}
    summary = f"p50 {medians['fastdt']:,.0f} µs; " + "; ".join(
        f"{speedups[peer]:.1f}x {peer} (target {target}x)" for peer, target in targets.items()
    )
    benchmark.extra_info.update(medians, summary=summary)
    report.append(f"{name} on {torch.cuda.get_device_name()}: {summary}")
    assert all(speedups[peer] >= target for peer, target in targets.items())


@pytest.mark.parametrize("spec", [PAPER_GTRXL], ids=["gtrxl"])
def test_memory_on_gpu(benchmark, report, spec):
    checkpoint = untrained(spec, ActingSpec())
    contenders = {
        "fastdt": Policy(checkpoint, device="cuda"),
        "re-projecting": Reprojecting(checkpoint, 1, "cuda"),
        "compiled graph with a KV cache": ResidentRings(checkpoint, Gpu("cuda"), compiled=True),
    }
    watches = {name: Stopwatch(each.act) for name, each in contenders.items()}
    inputs = synthetic_inputs(checkpoint)
    for arguments in islice(inputs, spec.context + 10):  # until the memory has slid
        ours, *theirs = (watch.act(*arguments) for watch in watches.values())
        np.testing.assert_allclose(theirs, [ours] * len(theirs), rtol=0, atol=1e-4)
    medians = {name: result.p50 for name, result in take_turns(watches, inputs, 0).items()}
    benchmark.pedantic(contenders["fastdt"].act, next(inputs), rounds=50)
    targets = {"re-projecting": 10, "compiled graph with a KV cache": 2}
    check_targets(benchmark, report, "gtrxl", medians, targets)


@pytest.mark.parametrize("case", planning_peers.CASES, ids="{}_plan".format)
def test_plan_on_gpu(benchmark, report, case):
    checkpoint, options = planning_peers.checkpoint_of(case), EngineOptions("cuda")
    ours = planning_peers.timed_plans(checkpoint, options)
    theirs = planning_peers.timed_plans(
        checkpoint, options, partial(planning_peers.KVCache, device="cuda")
    )
    both = zip(ours, theirs, strict=True)
    next(both)  # which loads them
    wait_for_quiet()
    rounds = list(islice(both, 5))  # each two (seconds, plan)
    # Rounding can tip a draw or a rank, and a plan then goes its own way.
    assert median(abs(one[1].score - other[1].score) for one, other in rounds) < 1e-4
    seconds = {
        "fastdt": median(one[0] for one, _ in rounds),
        "kv_cache": median(other[0] for _, other in rounds),
        "uncached": planning_peers.uncached_seconds(checkpoint, options),
    }
    benchmark.pedantic(next, (ours,))
    medians = {name: 1e6 * each for name, each in seconds.items()}
    check_targets(benchmark, report, f"{case} plan", medians, planning_peers.TARGETS)
