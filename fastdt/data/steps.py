"""What a vector environment's `reset` and `step` return, checked for the C++ core."""

from typing import Any, Literal, NamedTuple

import numpy as np

from fastdt.data.arrays import (
    Array,
    Parts,
    as_array,
    as_column,
    as_flags,
    as_parts,
    cast,
    check_rows,
    count_rows,
)
from fastdt.data.store import Store

Autoreset = Literal["next_step", "same_step"]


class VectorReset(NamedTuple):
    env_ids: Array
    observations: Parts

    def add_to(self, store: Store) -> None:
        ids = self.env_ids
        store.add_rows(ids, self.observations, lambda x: store.core.start_episodes(ids, x))


class VectorStep(NamedTuple):
    env_ids: Array
    observations: Parts
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array

    def add_to(self, store: Store, autoreset: Autoreset | None) -> None:
        def add(frames: Array) -> None:
            actions = store.layout.encode_actions(self.actions)
            outcome = self.rewards, self.terminated, self.truncated
            store.core.add_steps(self.env_ids, frames, actions, *outcome, autoreset)

        store.add_rows(self.env_ids, self.observations, add)


def parse_reset(observations: Any, env_ids: Any) -> VectorReset:
    parts = as_parts("observations", observations)
    rows = count_rows("observations", next(iter(parts.values())))
    if env_ids is None:
        return VectorReset(np.arange(rows, dtype=np.int64), parts)
    ids = as_column("env_ids", env_ids)
    if ids.dtype.kind not in "iu" and rows:
        raise ValueError(f"env_ids must hold integers, not {ids.dtype}")
    check_rows("env_ids", ids, rows, "observations")
    return VectorReset(ids.astype(np.int64), parts)


def parse_step(
    observations: Any, actions: Any, rewards: Any, terminated: Any, truncated: Any, env_ids: Any
) -> VectorStep:
    step = VectorStep(
        *parse_reset(observations, env_ids),
        as_array("actions", actions),
        cast("rewards", as_column("rewards", rewards), np.float32),
        as_flags("terminated", terminated),
        as_flags("truncated", truncated),
    )
    for name in VectorStep._fields[2:]:
        check_rows(name, getattr(step, name), len(step.env_ids), "observations")
    return step
