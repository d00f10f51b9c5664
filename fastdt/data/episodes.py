"""Episodes on their way into the buffer: as a user gave them, then packed for the core."""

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
)


@dataclass(frozen=True)
class Episodes:
    """Episodes laid end to end, in any number type."""

    observations: Parts  # [steps, ...]
    final_observations: Parts | None  # [episodes, ...]
    has_final: Array  # [episodes]: which rows of `final_observations` are real
    actions: Array  # [steps, ...]
    rewards: Array  # [steps]
    lengths: Array  # [episodes]
    terminated: Array  # [episodes]
    first_number: int  # of the first episode, for messages


class Packed(NamedTuple):
    """The arrays of `PackedEpisodes` in csrc/buffer/episodes.h."""

    lengths: Array
    flags: Array
    edges: Array
    frames: Array
    actions: Array
    rewards: Array

    def head(self, episodes: int) -> "Packed":
        steps = self.lengths[:episodes].sum()
        return Packed(*(a[:episodes] for a in self[:3]), *(a[:steps] for a in self[3:]))


def one_episode(
    number: int,
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: bool,
    next_observations: Any = None,
) -> Episodes:
    """An episode of T steps, from T or T + 1 observations."""
    where = f" of episode {number}"
    rewards = as_column("rewards" + where, rewards)
    steps = len(rewards)
    if steps == 0:
        raise ValueError(f"episode {number} has no steps")
    actions = as_array("actions" + where, actions)
    check_rows("actions" + where, actions, steps)

    parts = as_parts("observations", observations, lambda name, part: as_array(name + where, part))
    counts = {
        key: count_rows(part_name("observations", key) + where, part) for key, part in parts.items()
    }
    for key, count in counts.items():
        if count not in (steps, steps + 1) or count != max(counts.values()):
            raise ValueError(
                f"{part_name('observations', key)}{where} has {count} rows, but {steps} rewards "
                f"need {steps} or {steps + 1} observations" + (", alike for all keys" * bool(key))
            )
    last = parts if max(counts.values()) > steps else None
    if last is None and next_observations is not None:
        last = as_parts("next_observations" + where, next_observations)
        for key, part in last.items():
            check_rows(part_name("next_observations", key) + where, part, steps)
    return Episodes(
        observations={key: part[:steps] for key, part in parts.items()},
        final_observations=last and {key: part[-1:] for key, part in last.items()},
        has_final=np.array([last is not None]),
        actions=actions,
        rewards=rewards,
        lengths=np.array([steps]),
        terminated=np.array([terminated]),
        first_number=number,
    )
