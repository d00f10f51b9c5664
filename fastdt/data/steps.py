"""One call's rows from a vector environment, on their way to the core."""

import copy
from typing import Any, Literal, NamedTuple, Self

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


class Resets(NamedTuple):
    env_ids: Array
    observations: Parts

    @classmethod
    def parse(cls, observations: Any, env_ids: Any) -> Self:
        parts = as_parts("observations", observations)
        rows = count_rows("observations", next(iter(parts.values())))
        if env_ids is None:
            return cls(np.arange(rows, dtype=np.int64), parts)
        ids = as_column("env_ids", env_ids)
        if ids.dtype.kind not in "iu" and rows:
            raise ValueError(f"env_ids must hold integers, not {ids.dtype}")
        check_rows("env_ids", ids, rows, "observations")
        return cls(ids.astype(np.int64), parts)

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def add_to(self, store: Store) -> None:
        store.core.start_episodes(self.env_ids, store.encode_observations(self.observations))


class Steps(NamedTuple):
    env_ids: Array
    observations: Parts
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array

    @classmethod
    def parse(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        env_ids: Any,
    ) -> Self:
        steps = cls(
            *Resets.parse(observations, env_ids),
            as_array("actions", actions),
            cast("rewards", as_column("rewards", rewards), np.float32),
            as_flags("terminated", terminated),
            as_flags("truncated", truncated),
        )
        for name in cls._fields[2:]:
            check_rows(name, getattr(steps, name), len(steps.env_ids), "observations")
        return steps

    def add_to(self, store: Store, autoreset: Autoreset | None) -> None:
        store.core.add_steps(
            self.env_ids,
            store.encode_observations(self.observations),
            store.layout.encode_actions(self.actions),
            self.rewards,
            self.terminated,
            self.truncated,
            autoreset,
        )
