"""What `fastdt inspect` and `fastdt collect` report about a dataset."""

from typing import Any

import numpy as np

from fastdt.data.buffer import TrajectoryBuffer

HISTOGRAM_BINS = 10


def summarize_dataset(buffer: TrajectoryBuffer) -> dict[str, Any]:
    lengths, returns, terminated = buffer.episodes
    layout, (action_low, action_high) = buffer.layout, buffer.action_range
    edges = np.unique(np.linspace(returns.min(), returns.max(), HISTOGRAM_BINS + 1))
    counts, edges = np.histogram(returns, edges if len(edges) > 1 else edges.repeat(2))
    return {
        "episodes": len(lengths),
        "steps": int(lengths.sum()),
        "terminated": int(terminated.sum()),
        "truncated": int((~terminated).sum()),
        "mean_length": lengths.mean(),
        "min_length": int(lengths.min()),
        "max_length": int(lengths.max()),
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "min_return": returns.min(),
        "max_return": returns.max(),
        "histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        "observation_shape": layout.observation_shape,
        "observation_dtype": layout.frame_dtype.name,
        "observation_keys": {key.name: key.shape for key in layout.observation_keys},
        "frame_stack": layout.frame_stack,
        "action_shape": layout.action_shape,
        "discrete": layout.discrete,
        "action_low": action_low.tolist(),
        "action_high": action_high.tolist(),
    }
