"""What `fastdt collect` does, apart so that other commands start without importing Gymnasium."""

import importlib
import math
import operator
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from fastdt._buffer import MAX_STEPS
from fastdt._util.memory import PHYSICAL_MEMORY
from fastdt.data import TrajectoryBuffer, record
from fastdt.data.arrays import Array, as_array, check_numeric
from fastdt.data.layout import ATARI_STACK
from fastdt.envs import Envs, Transitions, rollout
from fastdt.envs.adapters import Observations, map_observations
from fastdt.envs.rollout import Agent, RandomAgent


class _CheckedAgent:
    """Keeps a function from changing the observations, or crashing EnvPool with a bad action."""

    def __init__(self, name: str, act: Callable[..., Any], space: spaces.Space[Any]) -> None:
        self._name, self._act, self._space = f"the result of {name}", act, space

    def act(self, obs: Observations, reward: Array, *, first: Array, env_ids: Array) -> Array:
        name, space = self._name, self._space
        obs = map_observations(np.copy, obs)
        actions = as_array(name, self._act(obs, reward, first=first, env_ids=env_ids))
        check_numeric(name, actions)
        if actions.shape != (shape := (len(env_ids), *(space.shape or ()))):
            raise ValueError(
                f"{name} must have shape {shape}, an action for each observation, "
                f"not {actions.shape}"
            )
        valid = np.isfinite(actions)
        if isinstance(space, spaces.Discrete):
            valid &= (actions >= space.start) & (actions < space.start + space.n)
            valid &= actions == actions.round()
        if not valid.all():
            raise ValueError(f"{name} holds {actions[~valid][0]}, which is not in {space}")
        return actions.astype(space.dtype)


def names_checkpoint(source: str) -> bool:
    return source != "random" and (":" not in source or Path(source).expanduser().exists())


def plain_agent(source: str, envs: Envs, seed: int) -> Agent:
    """The random policy or the user's own that `source` names."""
    if envs.action_space.shape is None:
        raise ValueError(
            f"actions must be one array, but the environment's are {envs.action_space}"
        )
    if source == "random":
        return RandomAgent(envs.action_space, envs.num_envs, seed)
    policy = _import(source)
    if hasattr(policy, "act"):
        return _CheckedAgent(source, policy.act, envs.action_space)
    if not callable(policy):
        raise ValueError(f"{source} is neither a function nor an object with an `act` method")
    return _CheckedAgent(source, lambda obs, reward, **_: policy(obs), envs.action_space)


def _import(source: str) -> Any:
    module, _, name = source.rpartition(":")
    folder = Path()
    if module.endswith(".py"):
        file = Path(module).expanduser().resolve(strict=True)
        folder, module = file.parent, file.stem
    elif not all(map(str.isidentifier, module.split("."))):
        raise ValueError(f"{module!r} is no module's name. For a file, give {module}.py:{name}")
    sys.path.insert(0, str(folder.resolve()))
    imported = importlib.import_module(module)
    try:
        return operator.attrgetter(name)(imported)
    except AttributeError:
        raise ValueError(f"{imported.__file__} defines no {name!r}") from None


def buffer_for(envs: Envs, steps: int | None) -> TrajectoryBuffer:
    """With room for as many steps as this process can hold. Only those added take memory."""
    observed, allowed = envs.observation_space, envs.action_space
    capacity = min(PHYSICAL_MEMORY // (12 + _fewest_bytes(observed)), MAX_STEPS)
    if (free := _free_address_space()) is not None:
        # The whole capacity counts against the limit at once. Half is left for all else.
        step_bytes = 12 + _most_bytes(observed) + _most_bytes(allowed)
        capacity = max(min(capacity, free // 2 // step_bytes), 1)
    if steps and steps > capacity:
        raise ValueError(
            f"{steps:,} steps do not fit in this process's memory, which holds {capacity:,}"
        )
    discrete = bool(isinstance(allowed, spaces.Discrete) and allowed.start >= 0)
    return TrajectoryBuffer(capacity, discrete=discrete)


def _free_address_space() -> int | None:
    """The bytes left under `ulimit -v` or `ulimit -d`, or None without such a limit."""
    columns = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}  # what counts against each
    free = [
        limit - int(Path("/proc/self/statm").read_text().split()[column]) * resource.getpagesize()
        for kind, column in columns.items()
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(free, default=None)


def _most_bytes(space: spaces.Space[Any]) -> int:
    """That a value can take: all but images are stored as 32-bit numbers."""
    is_image = space.dtype == np.uint8 and len(space.shape or ()) == 3
    return _n_values(space) * (1 if is_image else 4)


def _n_values(space: spaces.Space[Any]) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_n_values, space.values()))
    return math.prod(space.shape or ())


def _fewest_bytes(space: spaces.Space[Any]) -> int:
    """That one step's observation can take: an image may be a stack that adds one frame."""
    if isinstance(space, spaces.Dict):
        return sum(map(_fewest_bytes, space.values()))
    values = math.prod(space.shape or ())
    return values // ATARI_STACK if space.dtype == np.uint8 else 4 * values


def play(
    agent: Agent, envs: Envs, buffer: TrajectoryBuffer, episodes: int | None, steps: int | None
) -> Iterator[int]:
    """Fills the buffer, and yields the number of steps taken so far."""
    played, n_steps = rollout(agent, envs, episodes), 0
    played = _finishing(played, steps) if steps else played
    for step in record(_within(played, buffer.capacity), buffer):
        n_steps += len(step.env_ids)
        yield n_steps


def _within(played: Iterator[Transitions], capacity: int) -> Iterator[Transitions]:
    """A full buffer would drop its oldest episodes."""
    n_steps = 0
    for step in played:
        n_steps += len(step.env_ids)
        if n_steps > capacity:
            raise MemoryError(f"This process can hold only {capacity:,} steps")
        yield step


def _finishing(played: Iterator[Transitions], steps: int) -> Iterator[Transitions]:
    """`steps` steps, and the rest of the episodes begun by then.

    Cutting those off would store wrong returns, and dropping them would favour short episodes.
    """
    for step in played:
        yield step
        steps -= len(step.env_ids)
        if steps <= 0:
            break
    unfinished = ~(step.terminated | step.truncated)  # an endless rollout steps all environments
    while unfinished.any():
        step = next(played)
        keep = operator.itemgetter(unfinished)
        yield Transitions._make(map_observations(keep, field) for field in step)
        unfinished &= ~(step.terminated | step.truncated)
