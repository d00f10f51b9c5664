"""The time of one plan, beside the same search on two PyTorch engines."""

import pytest
import torch

from benchmarks.peers import planning
from benchmarks.peers.planning import timed_plans
from benchmarks.speed.common import confined_to
from fastdt.engines import EngineOptions

N_ROUNDS = {"narrow": 15, "wide": 3}
STRIDES = {"narrow": 1, "wide": 17}  # a step has 16 tokens, so 17 samples each of them


@pytest.mark.parametrize("n_cores", [1, 2])
@pytest.mark.parametrize("case", planning.CASES)
def test_one_plan(benchmark, compare, case, n_cores):
    checkpoint, options = planning.checkpoint_of(case), EngineOptions(threads=n_cores)
    with confined_to(n_cores):
        torch.set_num_threads(n_cores)
        plans = {
            "fastdt": timed_plans(checkpoint, options),
            "bfloat16": timed_plans(checkpoint, EngineOptions("cpu", 1, n_cores, "bfloat16")),
            "kv_cache": timed_plans(checkpoint, options, planning.KVCache),
        }
        seconds = planning.median_plan_seconds(plans, N_ROUNDS[case])
        benchmark.pedantic(next, (plans["fastdt"],))
        seconds["uncached"] = planning.uncached_seconds(checkpoint, options, STRIDES[case])
    compare("one plan", seconds, planning.TARGETS)
