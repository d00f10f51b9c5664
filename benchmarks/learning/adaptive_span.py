"""Learned spans in the corridor. The control's penalty collapses them to their ramps."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.learning.memory import LENGTH, Run, in_corridor
from fastdt._util.plots import plot_lines

RAMP = LENGTH // 2  # two layers' ramps alone do not reach the cue
STEPS = 1104  # the learning rates must add up to over 1, or no span could fall to 0


def spans_of(run: Run) -> Any:
    """[layers, heads], in steps."""
    model, weights = run.checkpoint.model, run.checkpoint.weights
    return model.context * np.stack([weights[f"blocks.{i}.spans"] for i in range(model.n_layers)])


def run(seed: int) -> dict[str, Any]:
    learned = in_corridor(seed, span_ramp=RAMP, steps=STEPS)
    collapsed = in_corridor(seed, span_ramp=RAMP, steps=STEPS, span_penalty=0.1)
    spans, longest = spans_of(learned), learned.checkpoint.model.context
    by_layer = {f"layer {i}": learned.curve(f"span_{i}") for i in range(len(spans))}
    by_layer |= {f"control, layer {i}": collapsed.curve(f"span_{i}") for i in range(len(spans))}
    returns = {
        "learned": learned.curve("explored_return"),
        "control": collapsed.curve("explored_return"),
    }
    panels = {"mean span, in steps": by_layer, "success in the round": returns}
    plot_lines(panels, "updates", plot := Path(f"build/adaptive-span-{seed}.png"))
    return {
        "score": learned.success(),
        "control": collapsed.success(),
        "mean_span_share": float(spans.mean() / longest),
        "control_span_share": float(spans_of(collapsed).mean() / longest),
        "spans": spans.astype(float).round(1).tolist(),
        "plot": str(plot),
    }
