"""The forms that episodes take: for the user, from a reader, and packed for the C++ core."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastdt.data.arrays import (
    Array,
    Parts,
    as_array,
    as_column,
    as_parts,
    check_rows,
    count_rows,
    part_name,
    take_rows,
)


class Episode(NamedTuple):
    """A copy of T steps as they were added. The fields are `add_episode`'s arguments."""

    observations: Array | Parts  # T + 1 rows, or T if the final one is not known
    actions: Array
    rewards: Array
    terminated: bool  # otherwise truncated


class EpisodeTable(NamedTuple):
    """One entry for each stored episode, oldest first."""

    lengths: Array
    returns: Array  # float64, undiscounted
    terminated: Array


@dataclass(frozen=True)
class EpisodeBlock:
    """Whole episodes laid end to end, still in the number types of their source."""

    observations: Parts  # [steps, ...]
    final_observations: Parts | None  # [episodes, ...]
    has_final: Array  # [episodes]: which rows of `final_observations` are real
    actions: Array  # [steps, ...]
    rewards: Array  # [steps]
    lengths: Array  # [episodes]
    terminated: Array  # [episodes]
    first_number: int  # of the first episode, for messages

    def head(self, episodes: int) -> "EpisodeBlock":
        first, steps = slice(episodes), slice(int(self.lengths[:episodes].sum()))
        return EpisodeBlock(
            take_rows(self.observations, steps),
            self.final_observations and take_rows(self.final_observations, first),
            self.has_final[first],
            self.actions[steps],
            self.rewards[steps],
            self.lengths[first],
            self.terminated[first],
            self.first_number,
        )


class PackedEpisodes(NamedTuple):
    """The arrays of the C++ struct of this name, in csrc/buffer/episodes.h."""

    lengths: Array
    flags: Array
    edges: Array
    frames: Array
    actions: Array
    rewards: Array


def one_episode(
    number: int,
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: bool,
    next_observations: Any = None,
) -> EpisodeBlock:
    """An episode of T steps, from T or T + 1 observations. Rewards of None are zeros."""
    where = f" of episode {number}"
    actions = as_array("actions" + where, actions)
    counted = "actions" if rewards is None else "rewards"
    if rewards is None:
        rewards = np.zeros(count_rows("actions" + where, actions), np.float32)
    rewards = as_column("rewards" + where, rewards)
    steps = len(rewards)
    if steps == 0:
        raise ValueError(f"episode {number} has no steps")
    check_rows("actions" + where, actions, steps)

    parts = as_parts("observations", observations, lambda name, part: as_array(name + where, part))
    counts = {
        key: count_rows(part_name("observations", key) + where, part) for key, part in parts.items()
    }
    for key, count in counts.items():
        if count not in (steps, steps + 1) or count != max(counts.values()):
            raise ValueError(
                f"{part_name('observations', key)}{where} has {count} rows, but {steps} {counted} "
                f"need {steps} or {steps + 1} observations" + (", alike for all keys" * bool(key))
            )
    last = parts if max(counts.values()) > steps else None
    if last is None and next_observations is not None:
        last = as_parts("next_observations" + where, next_observations)
        for key, part in last.items():
            check_rows(part_name("next_observations", key) + where, part, steps)
    return EpisodeBlock(
        observations=take_rows(parts, slice(steps)),
        final_observations=last and take_rows(last, slice(-1, None)),
        has_final=np.array([last is not None]),
        actions=actions,
        rewards=rewards,
        lengths=np.array([steps]),
        terminated=np.array([terminated]),
        first_number=number,
    )
