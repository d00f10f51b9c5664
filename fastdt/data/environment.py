"""What a dataset states about the environment that it came from."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fastdt._util.plain_data import PlainData
from fastdt.spec import Space
from fastdt.spec.spaces import action_space_of, spaces_of


@dataclass(frozen=True)
class Environment(PlainData):
    """A field is None or empty where the dataset does not say."""

    env_id: str | None = None
    env_options: dict[str, Any] = field(default_factory=dict)  # for `gymnasium.make`
    action_low: tuple[float | None, ...] = ()  # [action size], with None where there is no bound
    action_high: tuple[float | None, ...] = ()
    n_choices: int | None = None  # of a discrete action
    observation_spaces: tuple[Space, ...] = ()  # by name; those not listed follow from their arrays
    action_space: Space | None = None
    # The names of the channels of each array but the images, by `Space.name`.
    observation_names: dict[str, Any] = field(default_factory=dict)
    action_names: tuple[str, ...] = ()
    has_rewards: bool = True  # otherwise they are stored as zeros

    @cached_property
    def tuple_keys(self) -> tuple[str, ...]:
        """The names of the observation's arrays that lie in a Tuple."""
        names = (space.name for space in self.observation_spaces)
        return tuple(name for name in names if any(map(str.isdecimal, name.split("/"))))


def stated_spaces(observation_space: Any = None, action_space: Any = None) -> dict[str, Any]:
    """The fields of `Environment` that Gymnasium's spaces, or a `Layout`'s, fill."""
    stated: dict[str, Any] = {}
    if observation_space is not None:
        types = set(map(type, observation_space)) if isinstance(observation_space, tuple) else None
        spaces = observation_space if types == {Space} else spaces_of(observation_space)
        if not spaces:
            raise ValueError(
                f"observation_space must be a Gymnasium space of numbers, not {observation_space!r}"
            )
        stated["observation_spaces"] = spaces
    if isinstance(action_space, Space):
        stated["action_space"] = action_space
    elif action_space is not None:
        if not hasattr(action_space, "shape"):
            raise ValueError(f"action_space must be a Gymnasium space, not {action_space!r}")
        stated |= _stated_actions(action_space)
    return stated


def can_state(**spaces: Any) -> dict[str, Any]:
    """The spaces that `stated_spaces` accepts. The others, such as huge ones, are inferred."""
    usable = {}
    for name, space in spaces.items():
        with suppress(ValueError):
            stated_spaces(**{name: space})
            usable[name] = space
    return usable


def _stated_actions(space: Any) -> dict[str, Any]:
    stated: dict[str, Any] = dict.fromkeys(("action_low", "action_high"), ())
    is_box = hasattr(space, "low")
    for side in ("low", "high") if is_box else ():
        bounds = np.ravel(getattr(space, side)).astype(float).tolist()
        stated[f"action_{side}"] = [x if math.isfinite(x) else None for x in bounds]
    try:
        own = action_space_of(space)
    except ValueError:
        if not is_box:
            raise
        own = Space("", space.shape)  # of integers, but too many to be choices
    n_choices = own.start[0] + own.choices[0] if own.choices and not own.shape else None
    return stated | {"action_space": own, "n_choices": n_choices}
