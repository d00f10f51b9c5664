"""The agents that `fastdt collect` takes besides checkpoints: a random one, or the user's code."""

import importlib
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from fastdt.data.arrays import Array, as_array, check_numeric
from fastdt.envs.adapters import Envs, Observations, map_observations
from fastdt.envs.rollout import Agent, RandomAgent


def load_agent(source: str, envs: Envs, seed: int) -> Agent:
    """`source` is "random", `module:name` or `file.py:name`."""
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
        if choices := _choices_of(space):
            start, count = choices
            valid &= (actions >= start) & (actions < start + count) & (actions % 1 == 0)
        if not valid.all():
            raise ValueError(f"{name} holds {actions[~valid][0]}, which is not in {space}")
        return actions.astype(space.dtype)


def _choices_of(space: spaces.Space[Any]) -> tuple[Any, Any] | None:
    """The first choice and the number of choices, if the space is discrete."""
    if isinstance(space, spaces.Discrete):
        return space.start, space.n
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.nvec
    return (0, 2) if isinstance(space, spaces.MultiBinary) else None
