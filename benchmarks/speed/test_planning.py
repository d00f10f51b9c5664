"""The time of one plan, beside the same search on two PyTorch engines."""

from statistics import median

import pytest
import torch

from benchmarks.harness import confined_to
from benchmarks.peers.planning import (
    CASES,
    TARGETS,
    KVCache,
    checkpoint_of,
    timed_plans,
    uncached_seconds,
)
from fastdt.engines import EngineOptions

N_ROUNDS = {"narrow": 15, "wide": 3}
STRIDES = {"narrow": 1, "wide": 17}  # a step has 16 tokens, so each kind is sampled


@pytest.mark.parametrize("n_cores", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_one_plan(benchmark, report, case, n_cores):
    checkpoint, options = checkpoint_of(case), EngineOptions(threads=n_cores)
    with confined_to(n_cores):
        torch.set_num_threads(n_cores)
        contenders = {
            "fastdt": timed_plans(checkpoint, options),
            "bfloat16": timed_plans(checkpoint, EngineOptions("cpu", 1, n_cores, "bfloat16")),
            "kv_cache": timed_plans(checkpoint, options, KVCache),
        }
        rounds = [
            {name: next(plans) for name, plans in contenders.items()} for _ in range(N_ROUNDS[case])
        ]
        seconds = {name: median(each[name][0] for each in rounds) for name in contenders}
        benchmark.pedantic(next, (contenders["fastdt"],))
        seconds["uncached"] = uncached_seconds(checkpoint, options, STRIDES[case])

    # Rounding can tip a draw or a rank, and a plan then goes its own way.
    gaps = [abs(each["fastdt"][1].score - each["kv_cache"][1].score) for each in rounds]
    assert median(gaps) < 1e-4
    speedups = {name: seconds[name] / seconds["fastdt"] for name in TARGETS}
    report.append(
        f"one plan, {case}, {n_cores} cores: "
        + ", ".join(f"{name} {1000 * each:,.0f} ms" for name, each in seconds.items())
        + "".join(f"; {speedups[name]:.1f}x {name}, target {TARGETS[name]}x" for name in TARGETS)
    )
    assert all(speedups[name] >= target for name, target in TARGETS.items())
