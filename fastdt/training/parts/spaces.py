"""From the spaces of observations and actions to a model's inputs, its head and their units."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.data.layout import Layout
from fastdt.spec import ATARI_CONVS, ConvLayer, ModelSpec, Space, StatePart
from fastdt.spec.spaces import with_columns

Fields = dict[str, Any]

_SMALLEST_ATARI_SIDE = 36
_SAMPLED_PIXELS = 2**25


def spec_fields(
    observed: tuple[Space, ...], action: Space, data: TrajectoryBuffer, centre_images: bool
) -> tuple[Fields, Fields]:
    """The fields of `ModelSpec` and `ActingSpec`. Those that the shapes imply are left out."""
    parts, keys = (
        [_part_for(space) for space in observed],
        Layout(observed, action).observation_keys,
    )
    model: Fields = {"state_shape": (sum(part.size for part in parts),)}
    if parts[0].convs and not keys:
        model = {"state_shape": observed[0].shape, "convs": parts[0].convs}
    elif any(part.convs or part.choices for part in parts):
        model["parts"] = parts
    acting = {"observation_keys": keys, **_state_units(observed, data, centre_images)}

    model["n_actions"] = n_actions = sum(action.all_choices) or action.size
    if action.all_choices:
        model["head"] = "categorical"
    if action != (Space.discrete(n_actions) if action.all_choices else Space("", (n_actions,))):
        acting["action_space"] = action
    return model, acting


def with_more_values(model: ModelSpec, count: int) -> ModelSpec:
    """The model for a flat state that ends with `count` further numbers."""
    parts = (*model.state_parts, StatePart((count,))) if model.parts or model.convs else ()
    return replace(model, state_shape=(model.state_size + count,), convs=(), parts=parts)


def feature_columns(model: ModelSpec) -> Array:
    """[state size]: the feature that each value becomes, or -1 for pixels and discrete values."""
    columns, first = [], 0
    for part in model.state_parts:
        is_encoded = part.convs or part.choices
        columns.append(np.full(part.size, -1) if is_encoded else first + np.arange(part.size))
        first += part.n_features
    return np.concatenate(columns)


def _part_for(space: Space) -> StatePart:
    if space.kind != "image":
        return StatePart((space.size,), choices=space.choices)
    side = min(space.image_shape[1:3])
    small = (ConvLayer(32, min(side, 3), 1),)
    return StatePart(space.image_shape, ATARI_CONVS if side >= _SMALLEST_ATARI_SIDE else small)


def _state_units(observed: Sequence[Space], data: TrajectoryBuffer, centre_images: bool) -> Fields:
    size = sum(space.size for space in observed)
    mean, std = (np.resize(x, size).astype(float) for x in data.normalization[:2])
    for space, columns in with_columns(observed):
        if space.choices:  # The model reads the index of the choice.
            mean[columns], std[columns] = space.start, 1
        elif space.kind == "image" and centre_images and space.name in data.layout.uint8_keys:
            mean[columns], std[columns] = _image_statistics(data, columns, size)
    return {"state_mean": _compact(mean), "state_std": _compact(std)}


def _image_statistics(data: TrajectoryBuffer, columns: slice, size: int) -> tuple[Array, float]:
    """The mean image, and one spread for all pixels: a still background then reads as zero."""
    count = min(max(_SAMPLED_PIXELS // size, 16), 4096)
    steps = data.sample(count, 1, normalize=False, seed=0)
    images = steps.observations.reshape(count, size)[:, columns]
    return images.mean(0).round(), max(math.sqrt(images.var(0, dtype=np.float32).mean()), 1)


def _compact(values: Array) -> Array:
    return values[:1] if (values == values[0]).all() else values
