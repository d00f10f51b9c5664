"""The model and the units that a dataset, an environment and a config call for."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastdt._util.memory import check_fits_in_memory
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.models import DecisionTransformer
from fastdt.spec import ATARI_EMBEDDING, ActingSpec, ModelSpec, PolicySpec, Space
from fastdt.spec.spaces import sensor_channels
from fastdt.training.parts import channels, environment, matching, spaces, steps
from fastdt.training.parts.config import LIMIT_SETTINGS, NAME_SETTINGS, RunConfig, field_names

if TYPE_CHECKING:
    from fastdt.envs import Envs

_ACTING_SETTINGS = "delayed_rewards", "return_scale", "target_return", "sample", *NAME_SETTINGS
# The bounds may clip this share of a dimension's actions. A Gaussian policy can exceed a half.
_MOST_CLIPPED = 0.75
_MOST_TIMESTEPS = 2**15  # more than an Atari episode may last


def derive_specs(
    data: TrajectoryBuffer, envs: "Envs | None", config: RunConfig, **fixed: Any
) -> tuple[ModelSpec, ActingSpec]:
    """`fixed` holds the values of the settings that the method does not leave to its users."""
    given = config.given() | fixed
    cloning, atari = given.get("behavior_cloning"), given.get("architecture") == "atari"
    observed, action = matching.observation_spaces(data, envs), matching.action_space(data, envs)
    if (head := given.get("head")) and (head == "categorical") != bool(action.all_choices):
        raise ValueError(f"a {head} head cannot give the actions {action}")
    model, acting = spaces.spec_fields(observed, action, data, centre_images=not atari)
    episodes = data.episodes
    model |= {
        "n_timesteps": min(int(episodes.lengths.max()), _MOST_TIMESTEPS),
        "return_token": not cloning,
    }
    if atari:
        model |= ATARI_EMBEDDING
    if given.get("span_ramp"):
        model["attention"] = "sliding"
    acting |= {
        "return_scale": typical_size(episodes.returns),
        "target_return": None if cloning else _best_return(data),
        "dataset_best_return": _best_return(data),
        "delayed_rewards": data.delayed_rewards,
        **environment.to_store(config, data),
        **_dataset_names(data, observed, action),
    }
    model_settings, acting_settings = _spec_settings(given)
    acting |= acting_settings
    if not action.all_choices:
        acting |= action_units(data, envs, config, acting.get("action_names", ()))
    return ModelSpec(**model | model_settings), ActingSpec(**acting)


def action_units(
    data: TrajectoryBuffer, envs: "Envs | None", config: RunConfig, names: Sequence[str]
) -> dict[str, Any]:
    """Maps [-1, 1] to the action's limits, or to the data's where it has none."""
    lowest, highest = environment.action_bounds(data, envs, config)
    unbounded = highest - lowest >= 2e9  # Some environments use a large number for infinity.
    if unbounded.any():
        low, high = channels.action_range(data, unbounded, names)
        lowest, highest = np.where(unbounded, low, lowest), np.where(unbounded, high, highest)
    return {
        "action_offset": (lowest + highest) / 2,
        "action_scale": np.where(highest > lowest, (highest - lowest) / 2, 1),
        "action_low": lowest,
        "action_high": highest,
        "feed_back_clipped": True,
    }


def typical_size(values: Array) -> float:
    return float(f"{math.sqrt(np.mean(values**2)):.2g}") or 1.0


def with_horizon(
    model: ModelSpec, acting: ActingSpec, horizon: int, scale: float
) -> tuple[ModelSpec, ActingSpec]:
    """The state gets one more value: the steps left, over `scale`."""
    if model.convs:  # The state becomes flat, so its shape no longer gives the image's.
        acting = dataclasses.replace(acting, observation_keys=acting.observation_spaces(model))
    mean, std = (np.resize(x, model.state_size) for x in (acting.state_mean, acting.state_std))
    return (
        spaces.with_more_values(model, 1),
        dataclasses.replace(
            acting, state_mean=(*mean, 0), state_std=(*std, scale), horizon=horizon
        ),
    )


def adapt(start: Checkpoint, data: TrajectoryBuffer, config: RunConfig) -> Checkpoint:
    """A trained checkpoint under this config. It keeps its units, which its weights expect."""
    if isinstance(start.model, ModelSpec) and start.model.lstm:
        raise ValueError("the model's LSTM reads whole episodes, so windows cannot train it")
    model, acting = _spec_settings(given := config.given())
    acting["dataset_best_return"] = best = _best_return(data)
    acting |= {name: given[name] for name in LIMIT_SETTINGS if name in given}
    if config.env or not start.acting.env_id:
        acting |= environment.to_store(config, data)
    if start.model.return_token:
        acting.setdefault("target_return", best)
    if "behavior_cloning" in given:
        model["return_token"] = not given["behavior_cloning"]
    if "architecture" in given:
        model["shared_timestep"] = given["architecture"] == "atari"
    tied = start.model.tied_to_context or start.spec(ModelSpec).positions_follow_window
    free = ("attention",) if tied else ("attention", "context")
    for name in model.keys() - free:
        if model[name] != (stored := getattr(start.model, name, None)):
            raise ValueError(f"{name} is {stored} in the starting checkpoint, not {model[name]}")
    return Checkpoint(
        dataclasses.replace(start.model, **{name: model[name] for name in free if name in model}),
        dataclasses.replace(start.acting, **acting),
        start.weights,
    )


def check_actions_fit(
    data: TrajectoryBuffer, start: Checkpoint, envs: "Envs | None", config: RunConfig
) -> None:
    """Training clips its labels, so this refuses actions that the environment did not clip."""
    acting = start.acting
    if start.model.head == "categorical":
        if config.given().keys() & LIMIT_SETTINGS:
            raise ValueError(
                "action_low and action_high are for continuous actions, "
                f"but these are {acting.action_space_for(start.model)}"
            )
        return
    actions = steps.side_by_side([steps.sampled(data, 4096).actions])
    outliers = np.apply_along_axis(channels.is_outlier, 0, actions)
    actions = np.where(outliers, np.median(actions, 0), actions)
    low, high = environment.action_bounds(data, envs, config)
    if (share := ((actions < low) | (actions > high)).mean(0).max()) > _MOST_CLIPPED:
        raise ValueError(
            f"{share:.0%} of the dataset's actions lie outside their limits, "
            f"{low} to {high}, so they seem to be in other units"
        )
    actions = actions.clip(low, high)
    low, high = acting.action_low or -np.inf, acting.action_high or np.inf
    if start.model.head != "linear":
        low = np.maximum(low, np.subtract(acting.action_offset, acting.action_scale))
        high = np.minimum(high, np.add(acting.action_offset, acting.action_scale))
    excess = np.abs(actions - actions.clip(low, high))
    if (excess.mean(0) > 0.02 * np.ptp(actions, axis=0) + 1e-6 * np.abs(actions).max(0)).any():
        raise ValueError(
            f"the starting checkpoint can act only from {low} to {high}, but the dataset's actions "
            f"reach from {actions.min(0)} to {actions.max(0)}. If the environment clips them, "
            "name it (--env) or give its limits (--action-low, --action-high)"
        )


def check_can_train(model: PolicySpec) -> None:
    # Each weight comes with a gradient, two moments, and copies of those while saving.
    n_weights = sum(map(math.prod, model.weight_shapes().values()))
    check_fits_in_memory("training this model", 8 * 4 * n_weights)


def initialized(model: ModelSpec, acting: ActingSpec, seed: int) -> Checkpoint:
    check_can_train(model)
    torch.default_generator.manual_seed(seed)
    return Checkpoint(model, acting, DecisionTransformer(model).unchecked_weights())


def _best_return(data: TrajectoryBuffer) -> float | None:
    return float(data.episodes.returns.max()) if data.has_rewards else None


def _dataset_names(
    data: TrajectoryBuffer, observed: Sequence[Space], action: Space
) -> dict[str, Sequence[str]]:
    """Those that still fit, since the environment's spaces may have replaced the dataset's."""
    names = {"observation_names": data.observation_names, "action_names": data.action_names}
    counts = len(sensor_channels(observed)), action.n_action_names
    return {x: names[x] for x, count in zip(names, counts, strict=True) if len(names[x]) == count}


def _spec_settings(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that are fields of the model's spec, and those of the acting spec."""
    model = {name: given[name] for name in field_names(ModelSpec) if name in given}
    return model, {name: given[name] for name in _ACTING_SETTINGS if name in given}
