"""A buffer's raw steps as tables, for the statistics and checks that come before training."""

from collections.abc import Iterator, Sequence

import numpy as np

from fastdt.data import TrajectoryBuffer, Windows
from fastdt.data.arrays import Array, as_parts
from fastdt.spec import Space

_MOST_SAMPLED_VALUES = 2**26
_FEWEST_SAMPLED_STEPS = 16


def sensor_rows(
    data: TrajectoryBuffer, observed: Sequence[Space], first: int = 0
) -> Iterator[Array]:
    """Each episode as [steps, channels]. Its final observation has no action, so is left out."""
    images = {space.name for space in observed if space.kind == "image"}
    for index in range(first, data.n_episodes):
        episode = data.episode(index)
        parts = as_parts("observations", episode.observations)
        yield side_by_side([x[: len(episode.rewards)] for k, x in parts.items() if k not in images])


def action_rows(data: TrajectoryBuffer) -> Iterator[Array]:
    """Each episode as [steps, action size]."""
    return (side_by_side([data.episode(index).actions]) for index in range(data.n_episodes))


def side_by_side(arrays: Sequence[Array]) -> Array:
    """Arrays with a row for each step -> [steps, all their values]"""
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)


def affordable(data: TrajectoryBuffer, count: int) -> int:
    """How many steps to sample at once: `count`, or fewer if their images would fill the memory."""
    held = data.layout.observation_spaces
    pixels = sum(space.size for space in held if space.kind == "image")
    return min(count, max(_MOST_SAMPLED_VALUES // max(pixels, 1), _FEWEST_SAMPLED_STEPS))


def sampled(data: TrajectoryBuffer, count: int) -> Windows:
    """Windows of one step, the same at every call."""
    return data.sample(affordable(data, count), 1, normalize=False, seed=0)
