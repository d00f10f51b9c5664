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
from fastdt.data.layout import Layout
from fastdt.models import DecisionTransformer
from fastdt.spec import ATARI_CONVS, ATARI_EMBEDDING, ActingSpec, ConvLayer, ModelSpec, PolicySpec
from fastdt.training.parts import channels, environment
from fastdt.training.parts.config import NAME_SETTINGS, RunConfig, field_names

if TYPE_CHECKING:
    from fastdt.envs import Envs

_ACTING_SETTINGS = "delayed_rewards", "return_scale", "target_return", "sample", *NAME_SETTINGS
_SMALLEST_ATARI_SIDE = 36
# The bounds may clip this share of a dimension's actions. A Gaussian policy can exceed a half.
_MOST_CLIPPED = 0.75
_SAMPLED_PIXELS = 2**25
_MOST_TIMESTEPS = 2**15  # more than an Atari episode may last


def derive_specs(
    data: TrajectoryBuffer, envs: "Envs | None", config: RunConfig, **fixed: Any
) -> tuple[ModelSpec, ActingSpec]:
    """`fixed` holds the values of the settings that the method does not leave to its users."""
    given = config.given() | fixed
    cloning, atari = given.get("behavior_cloning"), given.get("architecture") == "atari"
    layout, episodes, space = data.layout, data.episodes, envs.action_space if envs else None
    model: dict[str, Any] = {
        "state_shape": layout.observation_shape,
        "convs": _convs_for(layout),
        "n_actions": layout.action_size,
        "n_timesteps": min(int(episodes.lengths.max()), _MOST_TIMESTEPS),
        "return_token": not cloning,
    }
    if atari:
        model |= ATARI_EMBEDDING
    if given.get("span_ramp"):
        model["attention"] = "sliding"
    mean, std, _ = data.normalization
    if layout.images and not atari:
        mean, std = _image_statistics(data)
    acting: dict[str, Any] = {
        "state_mean": _compact(mean),
        "state_std": _compact(std),
        "observation_keys": layout.observation_keys,
        "return_scale": typical_size(episodes.returns),
        "target_return": None if cloning else float(episodes.returns.max()),
        "dataset_best_return": float(episodes.returns.max()),
        "delayed_rewards": data.delayed_rewards,
        **environment.to_store(config, data),
    }
    if layout.discrete:
        n_choices = getattr(space, "n", data.environment.n_choices)
        n_choices = n_choices or channels.action_range(data, [True])[1][0] + 1
        model |= {"head": "categorical", "n_actions": int(n_choices)}
    else:
        acting |= action_units(data, envs, config.action_names or ())
    model_settings, acting_settings = _spec_settings(given)
    return ModelSpec(**model | model_settings), ActingSpec(**acting | acting_settings)


def action_units(
    data: TrajectoryBuffer, envs: "Envs | None", names: Sequence[str]
) -> dict[str, Any]:
    """Maps [-1, 1] to the environment's bounds, or to the data's where it has none."""
    lowest, highest = environment.action_bounds(data, envs)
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
    if model.convs:
        raise ValueError("this method needs observations that are vectors or dicts, not images")
    mean, std = (np.resize(x, model.state_size) for x in (acting.state_mean, acting.state_std))
    return (
        dataclasses.replace(model, state_shape=(model.state_size + 1,)),
        dataclasses.replace(
            acting, state_mean=(*mean, 0), state_std=(*std, scale), horizon=horizon
        ),
    )


def adapt(start: Checkpoint, data: TrajectoryBuffer, config: RunConfig) -> Checkpoint:
    """A trained checkpoint under this config. It keeps its units, which its weights expect."""
    if isinstance(start.model, ModelSpec) and start.model.lstm:
        raise ValueError("the model's LSTM reads whole episodes, so windows cannot train it")
    model, acting = _spec_settings(given := config.given())
    acting["dataset_best_return"] = best = float(data.episodes.returns.max())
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


def check_data_fits(data: TrajectoryBuffer, model: PolicySpec, acting: ActingSpec) -> None:
    layout = data.layout
    held, read = (
        {key.name: key.shape for key in keys} if keys else shape
        for keys, shape in (
            (layout.observation_keys, layout.observation_shape),
            (acting.observation_keys, acting.observation_shape(model)),
        )
    )
    if layout.observation_keys != acting.observation_keys or held != read:
        raise ValueError(f"the dataset's observations are {held}, but the model reads {read}")
    if layout.discrete != (model.head == "categorical"):
        kind = "discrete" if layout.discrete else "continuous"
        raise ValueError(f"the dataset's actions are {kind}, which a {model.head} head is not")
    if layout.discrete and (highest := int(data.action_range[1][0])) >= model.n_actions:
        raise ValueError(
            f"the dataset holds action {highest}, but there are only {model.n_actions} choices"
        )
    if not layout.discrete and layout.action_size != model.n_actions:
        raise ValueError(
            f"the dataset's actions have {layout.action_size} values, "
            f"but the model's {model.n_actions}"
        )


def check_actions_fit(data: TrajectoryBuffer, start: Checkpoint, envs: "Envs | None") -> None:
    """Training clips its labels, so this refuses actions that the environment did not clip."""
    if data.layout.discrete:
        return
    actions, acting = data.sample(4096, 1, normalize=False, seed=0).actions[:, 0], start.acting
    outliers = np.apply_along_axis(channels.is_outlier, 0, actions)
    actions = np.where(outliers, np.median(actions, 0), actions)
    low, high = environment.action_bounds(data, envs)
    if (share := ((actions < low) | (actions > high)).mean(0).max()) > _MOST_CLIPPED:
        raise ValueError(
            f"{share:.0%} of the dataset's actions lie outside the environment's bounds, "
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
            "name it (--env)"
        )


def check_can_train(model: PolicySpec) -> None:
    # Each weight comes with a gradient, two moments, and copies of those while saving.
    n_weights = sum(map(math.prod, model.weight_shapes().values()))
    check_fits_in_memory("training this model", 8 * 4 * n_weights)


def initialized(model: ModelSpec, acting: ActingSpec, seed: int) -> Checkpoint:
    check_can_train(model)
    torch.default_generator.manual_seed(seed)
    return Checkpoint(model, acting, DecisionTransformer(model).unchecked_weights())


def _image_statistics(data: TrajectoryBuffer) -> tuple[Array, Array]:
    """The mean image, and one spread for all pixels: a still background then reads as zero."""
    size = math.prod(data.layout.observation_shape)
    count = min(max(_SAMPLED_PIXELS // size, 16), 4096)
    images = data.sample(count, 1, normalize=False, seed=0).observations.reshape(count, size)
    spread = math.sqrt(images.var(0, dtype=np.float32).mean())
    return images.mean(0).round(), np.array([max(spread, 1)])


def _convs_for(layout: Layout) -> tuple[ConvLayer, ...]:
    shape = layout.observation_shape
    if len(shape) == 1:
        return ()
    if len(shape) != 3 or shape[2] <= 4 < min(shape[:2]):
        raise ValueError(
            "observations must be vectors, dicts or [channels, height, width] images, "
            f"but the dataset's have shape {shape}"
        )
    side = min(shape[1:])
    return ATARI_CONVS if side >= _SMALLEST_ATARI_SIDE else (ConvLayer(32, min(side, 3), 1),)


def _spec_settings(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that are fields of the model's spec, and those of the acting spec."""
    model = {name: given[name] for name in field_names(ModelSpec) if name in given}
    return model, {name: given[name] for name in _ACTING_SETTINGS if name in given}


def _compact(values: Array) -> Array:
    return values[:1] if (values == values[0]).all() else values
