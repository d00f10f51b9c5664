"""What a run knows of its environment: from its settings, or else from its dataset."""

import warnings
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.training.parts.config import LIMIT_SETTINGS, RunConfig

if TYPE_CHECKING:
    from fastdt.envs import Envs


def time_limit(config: RunConfig) -> int | None:
    """The environment's limit on an episode's steps, if it declares one."""
    if not config.env:
        return None
    if not config.env_id:
        from fastdt.envs.adapters import declared_time_limit

        return declared_time_limit(config.env, config.env_options)
    import gymnasium

    module, _, name = config.env.rpartition(":")
    if module:
        with suppress(ImportError):  # Making the environment will report it.
            import_module(module)
    registered = getattr(gymnasium.registry.get(name), "max_episode_steps", None)
    return _options_used(config.env, config.env_options).get("max_episode_steps") or registered


def with_policy_options[Config: RunConfig](config: Config, policy: Checkpoint | None) -> Config:
    """The run's options over those that the policy has stored for the same environment."""
    if not (policy and config.env):
        return config
    from fastdt.envs.evaluation import environment_for

    return replace(config, env_options=environment_for(policy, config.env, config.env_options)[1])


def check_fits(policy: Checkpoint, envs: "Envs", problem: str) -> None:
    from fastdt.envs import evaluation

    try:
        evaluation.check_fits(policy, envs)
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from None


def with_stated_options(config: RunConfig, data: TrajectoryBuffer) -> dict[str, Any]:
    """The run's options over those that the dataset states for the same environment."""
    stated = data.environment.env_options
    if not config.env or config.env != data.environment.env_id:
        return config.env_options
    from fastdt.envs.envpool_tasks import in_envpool

    if in_envpool(config.env):  # A dataset's options are Gymnasium's, so EnvPool may lack some.
        known = _options_used(config.env, config.env_options)
        if unknown := sorted(stated.keys() - known.keys()):
            warnings.warn(
                f"EnvPool's {config.env} runs without the dataset's {', '.join(unknown)}",
                stacklevel=2,
            )
        stated = {name: value for name, value in stated.items() if name in known}
    return stated | config.env_options


def to_store(config: RunConfig, data: TrajectoryBuffer) -> dict[str, Any]:
    """The fields of `ActingSpec` that let `fastdt eval` make the same environment again."""
    if config.env and not config.env_id:  # A checkpoint holds no code.
        return {"env_id": None, "env_options": {}}
    if config.env:
        return {"env_id": config.env, "env_options": _options_used(config.env, config.env_options)}
    return {"env_id": data.environment.env_id, "env_options": data.environment.env_options}


def action_bounds(data: TrajectoryBuffer, envs: "Envs | None", config: RunConfig) -> Array:
    """[2, action size]: the lows and the highs, which are infinite where none is known."""
    bounds, given = _stated_bounds(data, envs), config.given()
    if "action_low" not in given:
        return bounds
    size = bounds.shape[1]
    for name in LIMIT_SETTINGS:
        if len(given[name]) not in (1, size):
            raise ValueError(f"{name} has {len(given[name])} values, but an action has {size}")
    limits = np.array([np.resize(given[name], size) for name in LIMIT_SETTINGS])
    if (limits[0] > limits[1]).any():
        raise ValueError("action_low must not exceed action_high")
    low, high = limits.astype(np.float32)  # as an environment holds them
    if envs and ((low < bounds[0]) | (high > bounds[1])).any():
        raise ValueError(
            f"action_low and action_high reach beyond the environment's limits, "
            f"{bounds[0]} to {bounds[1]}"
        )
    return limits


def _stated_bounds(data: TrajectoryBuffer, envs: "Envs | None") -> Array:
    bounds = np.full((2, data.layout.action_size), [[-np.inf], [np.inf]])
    space: Any = envs.action_space if envs else None
    if hasattr(space, "low") and space.low.size == bounds.shape[1]:
        return np.array([space.low.ravel(), space.high.ravel()], float)
    if data.environment.action_low:
        stated = np.array([data.environment.action_low, data.environment.action_high], float)
        return np.where(np.isnan(stated), bounds, stated)
    return bounds


def _options_used(env: str, options: dict[str, Any]) -> dict[str, Any]:
    from fastdt.envs.envpool_tasks import in_envpool, options_used

    # Gymnasium would be given the None, which the run's config.toml cannot hold.
    if (unset := [name for name in options if options[name] is None]) and not in_envpool(env):
        raise ValueError(f"the option {unset[0]} must be numbers, text or true or false, not None")
    return options_used(env, options)
