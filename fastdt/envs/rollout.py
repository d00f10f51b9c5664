"""The one loop that plays a policy: for evaluation, for collecting data and for learning online."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from fastdt.envs.adapters import Envs, Ids, Observations, map_observations


class Agent(Protocol):
    """The part of a `Policy` with `num_envs` that a rollout uses."""

    def act(
        self, obs: Observations, reward: NDArray[Any], *, first: NDArray[np.bool_], env_ids: Ids
    ) -> Any: ...


class RandomAgent:
    """Samples the action space of one environment, for up to `num_envs` of them."""

    def __init__(self, space: Space[Any], num_envs: int, seed: int) -> None:
        self._batch = batch_space(space, num_envs)
        self._batch.seed(seed)

    def act(self, obs: Observations, reward: NDArray[Any], **_: Any) -> NDArray[Any]:
        return self._batch.sample()[: len(reward)]


class RolloutStep(NamedTuple):
    """One real step of some environments, a row for each. No array is reused or changed later."""

    env_ids: Ids
    observations: Observations
    actions: NDArray[Any]
    rewards: NDArray[np.floating]
    next_observations: Observations  # at an episode's end, its final observation
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


def rollout(agent: Agent, envs: Envs, episodes: int | None = None) -> Iterator[RolloutStep]:
    """Plays `episodes` whole episodes, or goes on for as long as it is iterated.

    Each environment's share is fixed beforehand: taking the first episodes to finish would favour
    short ones. A finished environment is reset here, so there is no discarded auto-reset step.
    """
    left = np.full(envs.num_envs, np.inf)
    if episodes is not None:
        left[:] = episodes // envs.num_envs + (np.arange(envs.num_envs) < episodes % envs.num_envs)
    ids = np.flatnonzero(left > 0)
    if len(ids) == 0:
        return
    observations = envs.reset(ids)
    rewards: NDArray[np.floating] = np.zeros(len(ids))
    first = np.ones(len(ids), bool)

    while len(ids):
        actions = np.asarray(agent.act(observations, rewards, first=first, env_ids=ids))
        following, rewards, terminated, truncated = envs.step(actions, ids)
        yield RolloutStep(ids, observations, actions, rewards, following, terminated, truncated)

        observations, first = following, terminated | truncated
        if first.any():
            left[ids[first]] -= 1
            going = left[ids] > 0
            ids, rewards, first = ids[going], rewards[going], first[going]
            observations = map_observations(operator.itemgetter(going), observations)
            if first.any():
                overwrite = functools.partial(_overwrite_rows, first)
                observations = map_observations(overwrite, observations, envs.reset(ids[first]))


def _overwrite_rows(mask: NDArray[np.bool_], rows: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    rows[mask] = new
    return rows
