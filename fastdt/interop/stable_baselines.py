"""Stable-Baselines3's `predict` takes one observation or a batch, and answers in the same form."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdt.spec import Space
from fastdt.spec.spaces import entry_of, is_composite


def predict(
    act: Callable[..., Any],
    num_envs: int | None,
    spaces: Sequence[Space],
    observation: Any,
    episode_start: Any,
    action_masks: Any,
) -> NDArray[Any]:
    """`act` takes the observation, `first`, `env_ids` and `action_mask` of `Policy.act`."""
    names = [space.name for space in spaces]
    parts = (
        [entry_of(observation, x, names) for x in names] if is_composite(spaces) else [observation]
    )
    is_batch = np.ndim(parts[0]) > len(spaces[0].shape)
    n_rows = len(parts[0]) if is_batch else 1
    if n_rows > (num_envs or 1):
        raise ValueError(
            f"predict was given {n_rows} observations: load the policy with num_envs={n_rows}"
        )

    def in_policy_form(value: Any) -> Any:
        if value is None or is_batch == bool(num_envs):
            return value
        return value[0] if is_batch else np.asarray(value)[None]

    obs = dict(zip(names, map(in_policy_form, parts), strict=True))
    first = None if episode_start is None else np.reshape(episode_start, -1 if num_envs else ())
    env_ids = np.arange(n_rows) if num_envs else None
    actions = np.asarray(act(obs.get("", obs), first, env_ids, in_policy_form(action_masks)))
    return actions if is_batch == bool(num_envs) else actions[None] if is_batch else actions[0, ...]
