"""Which of a dataset's episodes train the policy, and which validate it."""

from typing import NamedTuple, Self

import numpy as np

from fastdt.data.arrays import Array
from fastdt.training.parts.config import ValidationConfig

_ODD = np.int64(0x5851F42D4C957F2D)  # Its multiples give an episode's copies unrelated ranks.


class Split(NamedTuple):
    """Indices of episodes. Both are None if every episode is trained on."""

    training: Array | None = None
    validation: Array | None = None

    @classmethod
    def of(cls, held_out: Array, n_episodes: int) -> Self:
        return (
            cls(np.setdiff1d(np.arange(n_episodes), held_out), held_out) if len(held_out) else cls()
        )


def choose_held_out(hashes: Array, seen_before: Array, config: ValidationConfig) -> Array:
    """Whole episodes, since neighbouring steps are nearly copies of each other.

    Their hashes decide, so all runs on a dataset are judged on the same episodes, and most of
    those stay held out as a log grows. None is among those that a starting policy has seen.
    """
    count = round(config.validation_share * len(hashes))
    if config.validation:  # The default does not split a handful of episodes.
        if len(hashes) < 2:
            raise ValueError("validation holds out whole episodes, but the dataset has only one")
        count = max(count, 1)
    # Copies of one episode each get a rank of their own, or training could lose all of them.
    order = hashes.argsort(kind="stable")
    copies = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    ranked = order[(hashes[order] + _ODD * copies).argsort(kind="stable")]
    unseen = ranked[~np.isin(hashes[ranked], seen_before)]
    # Training also needs some of the new episodes.
    return np.sort(unseen[: min(count, len(unseen) // 2 if len(seen_before) else len(unseen) - 1)])
