"""The GTrXL paper's model at batch 1, against the length of its memory."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.cases import PAPER_GTRXL, checkpoint_of
from benchmarks.soak import resident_bytes
from fastdt import Policy
from fastdt._util.plots import plot_lines
from fastdt.latency import measure, synthetic_inputs

LENGTHS = (64, 128, 256, 512, 1024, 2048, 4096)


def with_short_spans(checkpoint):
    """The pattern that Sukhbaatar et al. report: most heads are short, and a few top ones long."""
    spec = replace(checkpoint.model, span_ramp=32)
    spans = np.full((spec.n_layers, spec.n_heads), 1 / 32, np.float32)
    spans[-4:, 0] = 0.25, 0.5, 0.75, 1
    learned = {f"blocks.{layer}.spans": each for layer, each in enumerate(spans)}
    return replace(checkpoint, model=spec, weights=checkpoint.weights | learned)


def cost_of(checkpoint):
    """A full memory's median step in milliseconds, and the megabytes that the policy holds."""
    policy = Policy(checkpoint, threads=2)
    step = measure(policy.act, synthetic_inputs(checkpoint), checkpoint.model.context, 200)
    with_policy = resident_bytes()
    del policy
    return step.p50 / 1000, (with_policy - resident_bytes()) / 1e6


def test_cost_against_memory_length(benchmark, report):
    paper = checkpoint_of("gtrxl")
    full = [replace(paper, model=replace(PAPER_GTRXL, context=n + 1)) for n in LENGTHS]
    models = {"whole memory": full, "short spans": list(map(with_short_spans, full))}
    costs = benchmark.pedantic(  # each [milliseconds or megabytes, length]
        lambda: {name: np.array(list(map(cost_of, each))).T for name, each in models.items()},
        rounds=1,
    )
    panels = {
        label: {name: dict(zip(LENGTHS, cost[i], strict=True)) for name, cost in costs.items()}
        for i, label in enumerate(["step time, ms", "memory, MB"])
    }
    plot_lines(panels, "memory length, steps", Path("build/memory_lengths.png"))
    report += ["", f"{'GTrXL by memory length':<30}" + "".join(f"{n:8,}" for n in LENGTHS)]
    for label, lines in panels.items():
        for name, line in lines.items():
            report.append(
                f"  {f'{label}, {name}':<28}" + "".join(f"{y:8.1f}" for y in line.values())
            )
    for cost in costs.values():
        assert (cost[:, 1:] <= 2 * cost[:, :-1]).all()  # each length is twice the last
    assert (costs["short spans"][:, -1] < costs["whole memory"][:, -1]).all()
