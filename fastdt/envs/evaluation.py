"""A policy's return in an environment."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from fastdt._util.plain_data import whole_number
from fastdt.checkpoint import Checkpoint
from fastdt.envs.adapters import Envs, EnvSource, make_envs, map_observations
from fastdt.envs.rollout import Agent, rollout
from fastdt.policy import Policy
from fastdt.spec import Space
from fastdt.spec.spaces import action_space_of, describe, is_composite, spaces_of

MAX_EPISODES = 10_000_000

# The returns of a random policy and of an expert, from D4RL (Fu et al., 2020).
_D4RL_RANGES = {
    "Ant": (-325.6, 3879.7),
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each episode that `evaluate` played."""

    env_id: str | None
    returns: list[float]  # environment 0's episodes, then environment 1's, and so on
    lengths: list[int]

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def standard_error(self) -> float | None:
        n = len(self.returns)
        return float(np.std(self.returns, ddof=1)) / math.sqrt(n) if n > 1 else None

    @property
    def normalized_score(self) -> float | None:
        """The mean return on D4RL's scale, where a random policy gets 0 and an expert 100."""
        bounds = _D4RL_RANGES.get((self.env_id or "").partition("-v")[0])
        return bounds and 100 * (self.mean_return - bounds[0]) / (bounds[1] - bounds[0])


def evaluate(
    policy: Policy,
    env: EnvSource | None = None,
    episodes: int = 10,
    *,
    seed: int = 0,
    env_options: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Plays whole episodes, as many at once as the policy has environments.

    Args:
        env: an EnvPool or Gymnasium id, a Gymnasium environment, or a function that makes one.
            By default, the id that the checkpoint stores.
        env_options: they override those that the checkpoint stores for that id.
        seed: of the environments. Sampled actions follow the policy's own.
        progress: called after every step with the episodes finished and the steps taken.
    """
    episodes = whole_number("episodes", episodes, 1, MAX_EPISODES)
    env, options = environment_for(policy.checkpoint, env, env_options or {})
    num_envs = min(policy.num_envs or 1, episodes)
    finished: list[tuple[int, float, int]] = []  # environment, return, length
    returns, lengths, n_steps = np.zeros(num_envs), np.zeros(num_envs, int), 0
    with closing(make_envs(env, num_envs, seed, **options)) as envs:
        check_fits(policy.checkpoint, envs)
        agent: Agent = policy if policy.num_envs else _BatchOfOne(policy)
        (read, *_) = policy.checkpoint.acting.observation_spaces(policy.checkpoint.model)
        if envs.observation_space.shape == () and read.shape:
            agent = _ReadingVectors(agent)
        for step in rollout(agent, envs, episodes):
            returns[step.env_ids] += step.rewards
            lengths[step.env_ids] += 1
            for i in step.env_ids[step.terminated | step.truncated]:
                finished.append((i, float(returns[i]), int(lengths[i])))
                returns[i] = lengths[i] = 0
            n_steps += len(step.env_ids)
            if progress:
                progress(len(finished), n_steps)
    policy.reset()
    finished.sort(key=lambda episode: episode[0])
    return Evaluation(
        env if isinstance(env, str) else None,
        [episode[1] for episode in finished],
        [episode[2] for episode in finished],
    )


def check_fits(checkpoint: Checkpoint, envs: Envs) -> None:
    """Raises a ValueError unless the checkpoint can act in these environments."""
    model, acting = checkpoint.model, checkpoint.acting
    read, offered = acting.observation_spaces(model), spaces_of(envs.observation_space)
    by_name = {space.name: space for space in offered}
    for space in read:
        if space.name not in by_name or not _can_read(space, by_name[space.name]):
            which = f", which differ in {space.name!r}" * is_composite(read)
            found = describe(offered) if offered else envs.observation_space
            raise ValueError(
                f"the policy reads observations {describe(read)}, "
                f"but the environment's are {found}{which}"
            )
    taken, allowed = acting.action_space_for(model), envs.action_space
    if taken.all_choices:
        fits = _values(taken) == _values(action_space_of(allowed))
    else:
        fits = isinstance(allowed, spaces.Box) and allowed.shape == taken.shape
    if not fits:
        raise ValueError(f"the policy's actions are {taken}, but the environment's are {allowed}")


def _can_read(read: Space, offered: Space) -> bool:
    """Any array can be read as plain numbers, but a one-hot input needs its own choices."""
    if read.choices:
        return _values(read) == _values(offered)
    return read.shape == offered.shape or (read.name, read.shape, offered.shape) == ("", (1,), ())


def _values(space: Space) -> tuple[Any, ...]:
    return space.shape, space.all_choices, space.all_starts


def environment_for(
    checkpoint: Checkpoint, env: EnvSource | None, options: Mapping[str, Any]
) -> tuple[EnvSource, dict[str, Any]]:
    """The environment and its options: those given, with the checkpoint's as the defaults."""
    env_id = checkpoint.acting.env_id
    if env is not None and env != env_id:
        return env, dict(options)
    if env_id is None:
        raise ValueError("the checkpoint names no environment, so give one (--env)")
    if env is None and ":" in env_id:  # Gymnasium would import the module before the colon
        raise ValueError(
            f"the checkpoint's environment {env_id!r} imports a module, which a file may not "
            "ask for; give it yourself (--env) if you trust it"
        )
    return env_id, checkpoint.acting.env_options | dict(options)


@dataclass(frozen=True)
class _ReadingVectors:
    """For a policy that reads a lone number, such as a Discrete's, as a vector of one."""

    agent: Agent

    def act(self, obs: Any, reward: Any, **keywords: Any) -> Any:
        return self.agent.act(obs[:, None], reward, **keywords)


@dataclass(frozen=True)
class _BatchOfOne:
    """A policy without `num_envs`, as a batch of one."""

    policy: Policy

    def act(self, obs: Any, reward: Any, *, first: Any, env_ids: Any) -> Any:
        row = map_observations(lambda rows: rows[0], obs)
        return [self.policy.act(row, reward[0], first=first[0])]
