"""What `fastdt inspect` and `fastdt collect` report about a dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastdt.data.arrays import Array, column_range
from fastdt.data.buffer import TrajectoryBuffer
from fastdt.data.channel_names import indexed_names
from fastdt.data.store import Store
from fastdt.spec.spaces import Space, describe, sensors

HISTOGRAM_BINS = 10


def summarize_dataset(buffer: TrajectoryBuffer) -> dict[str, Any]:
    lengths, returns, terminated = buffer.episodes
    layout, (action_low, action_high) = buffer.layout, buffer.action_range
    store, action = buffer._require_store(), layout.action_space
    spaces = sensors(layout.observation_spaces)
    observed = buffer.observation_names or [x for s in spaces for x in indexed_names(s, "obs")]
    # A Discrete action's names are those of its choices.
    acted = buffer.action_names if layout.action_shape else ()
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
        "observation_keys": {x.name: x.shape for x in layout.observation_spaces if x.name},
        "frame_stack": layout.frame_stack,
        "action_shape": layout.action_shape,
        "discrete": layout.discrete,
        "action_low": action_low.tolist(),
        "action_high": action_high.tolist(),
        "observation_space": describe(layout.observation_spaces),
        "action_space": str(action),
        "observation_channels": _channels(observed, *_observed_range(store, spaces)),
        "action_channels": _channels(
            acted or indexed_names(action, "action"), action_low, action_high
        ),
        "action_names": buffer.action_names,
        "has_rewards": buffer.has_rewards,
        "split_by": store.split_by,
    }


def _channels(names: Sequence[str], low: Array, high: Array) -> list[dict[str, Any]]:
    rows = zip(names, low.tolist(), high.tolist(), strict=True)
    return [{"name": name, "low": lowest, "high": highest} for name, lowest, highest in rows]


def _observed_range(store: Store, spaces: Sequence[Space]) -> tuple[Array, Array]:
    """The lowest and the highest value of each channel in these arrays."""
    layout, size = store.layout, sum(space.size for space in spaces)
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    for block in store.all_blocks() if size else ():
        frames = np.concatenate([block.frames, block.edges]).reshape(-1, layout.frame_bytes)
        arrays = layout.arrays_in(frames)
        values = np.concatenate([arrays[space.name] for space in spaces], axis=1)
        # The frames of a stack share their range.
        least, most = (np.tile(side, layout.frame_stack) for side in column_range(values))
        low, high = np.minimum(low, least), np.maximum(high, most)
    return low, high
