"""What bfloat16 gains, and what it does to the actions."""

import pytest

from benchmarks.cases import checkpoint_of
from fastdt import Policy
from fastdt.comparison import largest_action_difference
from fastdt.latency import measure, synthetic_inputs


@pytest.mark.parametrize("model", ["gym", "humanoid", "online_dt", "atari"])
def test_bfloat16(benchmark, report, model):
    checkpoint = checkpoint_of(model)
    inputs, context = synthetic_inputs(checkpoint), checkpoint.model.context
    errors = {}
    report += ["", f"{model}, one thread: p50 µs with 20 ms pauses and without, largest error"]
    for precision in ("float32", "bfloat16"):
        policy = Policy(checkpoint, precision=precision)
        paced, unpaced = (measure(policy.act, inputs, context, 100, pause) for pause in (0.02, 0))
        errors[precision] = largest_action_difference(checkpoint, precision=precision)
        report.append(
            f"  {precision:<10}{paced.p50:10,.0f}{unpaced.p50:10,.0f}{errors[precision]:10.1e}"
        )
    benchmark.pedantic(policy.act, next(inputs), rounds=50)
    assert errors["float32"] < 1e-4
