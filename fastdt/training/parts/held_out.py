"""Which of a dataset's episodes train the policy, and which validate it."""

from typing import NamedTuple

import numpy as np

from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.training.parts.config import ValidationConfig
from fastdt.training.run.record import episode_hashes


class Split(NamedTuple):
    """Indices of episodes. Both are None if every episode is trained on."""

    training: Array | None = None
    validation: Array | None = None

    def seen_episodes(self, data: TrajectoryBuffer) -> Array:
        """The hashes of the episodes trained on, unless a held-out one has the same."""
        hashes = episode_hashes(data)
        return hashes if self.validation is None else np.setdiff1d(hashes, hashes[self.validation])


def split_episodes(data: TrajectoryBuffer, config: ValidationConfig) -> Split:
    """Holds out whole episodes, since neighbouring steps are nearly copies of each other."""
    count = round(config.validation_share * data.n_episodes)
    if config.validation:  # The default leaves a handful of episodes whole.
        if data.n_episodes < 2:
            raise ValueError("validation holds out whole episodes, but the dataset has only one")
        count = min(max(count, 1), data.n_episodes - 1)
    if not count:
        return Split()
    # The run's seed plays no part, so that all runs on a dataset are judged on the same episodes.
    order = np.random.default_rng(0).permutation(data.n_episodes)
    return Split(np.sort(order[count:]), np.sort(order[:count]))
