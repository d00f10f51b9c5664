"""Which spaces a run takes from its dataset and its environment, and whether the data fit them."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.spec import Space
from fastdt.spec.spaces import (
    action_space_of,
    describe,
    is_composite,
    sensors,
    spaces_of,
    with_columns,
)
from fastdt.training.parts import channels, steps

if TYPE_CHECKING:
    from fastdt.envs import Envs

ColumnOrder = list[int] | slice


def observation_spaces(data: TrajectoryBuffer, envs: "Envs | None") -> tuple[Space, ...]:
    """The dataset's arrays, as the environment describes them where it has one that fits."""
    held = data.layout.observation_spaces
    if envs is None:
        return held
    offered = {space.name: space for space in spaces_of(envs.observation_space)}
    in_turn = tuple(offered[key] for key in map(str, range(len(offered))) if key in offered)
    if len(in_turn) == len(offered) and _is_joined_tuple(held, in_turn):
        return in_turn
    stated = data.environment.observation_spaces
    return tuple(_preferred(space, offered.get(space.name), space in stated) for space in held)


def action_space(data: TrajectoryBuffer, envs: "Envs | None") -> Space:
    """The environment's if it fits, or else the dataset's."""
    held = data.layout.action_space
    is_stated = bool(data.environment.action_space or data.environment.n_choices)
    if envs is None:
        if held.choices and not is_stated:  # A missing value's mark would pass for many choices.
            channels.action_range(data, [True] * held.size)
        return held
    allowed: Any = envs.action_space
    is_continuous = hasattr(allowed, "low") and not held.all_choices  # even in a Box of integers
    offered = Space("", allowed.shape) if is_continuous else action_space_of(allowed)
    return _preferred(held, offered, is_stated) if _can_stand_for(held, offered) else held


def checked_buffer(buffer: TrajectoryBuffer, reading_options: Collection[str]) -> TrajectoryBuffer:
    """A buffer that was given in place of a dataset's file, which those options would be for."""
    if reading_options:
        raise ValueError(f"{min(reading_options)} is for files, not buffers")
    if buffer.n_episodes == 0:
        raise ValueError("the buffer holds no finished episode")
    return buffer


def check_data_fits(data: TrajectoryBuffer, policy: Checkpoint) -> None:
    held, read = data.layout.observation_spaces, policy.acting.observation_spaces(policy.model)
    same_arrays = [(x.name, _axes(x)) for x in held] == [(x.name, _axes(x)) for x in read]
    if not (same_arrays or _is_joined_tuple(held, read)):
        raise ValueError(
            f"the dataset's observations are {describe(held)}, but the model reads {describe(read)}"
        )
    for space, columns in with_columns(sensors(read)):
        if space.all_choices and space not in held:
            rows = (each[:, columns] for each in steps.sensor_rows(data, read))
            _check_choices(rows, space, f"observation {space.name}".strip())

    taken, given = data.layout.action_space, policy.acting.action_space_for(policy.model)
    if not _can_stand_for(taken, given):
        raise ValueError(f"the dataset's actions are {taken}, but the model's are {given}")
    if given.all_choices and given != taken:
        _check_choices(steps.action_rows(data), given, "action")


def policy_columns(data: TrajectoryBuffer, policy: Checkpoint) -> tuple[ColumnOrder, ColumnOrder]:
    """Indices that put the data's observations and actions into the policy's order."""
    has_several = data.layout.action_space.size > 1  # A Discrete's names are those of its choices.
    observations = _channel_order(data, policy, "observation")
    actions = _channel_order(data, policy, "action") if has_several else None
    return observations or slice(None), actions or slice(None)


def _channel_order(data: TrajectoryBuffer, policy: Checkpoint, kind: str) -> list[int] | None:
    """Where the policy's channels of this `kind` lie in the data, if not in their own order."""
    held, read = (getattr(each, f"{kind}_names") for each in (data, policy.acting))
    if all(held.index(name) == read.index(name) for name in {*held} & {*read}):
        return None
    if {*held} != {*read}:
        raise _misordered(data, policy, kind)
    return [held.index(name) for name in read]


def check_names_agree(data: TrajectoryBuffer, policy: Checkpoint) -> None:
    """The same channels in another order would be misread, with no other error."""
    for kind in ("observation", "action"):
        if _channel_order(data, policy, kind):
            raise _misordered(data, policy, kind)


def _misordered(data: TrajectoryBuffer, policy: Checkpoint, kind: str) -> ValueError:
    held, read = (", ".join(getattr(each, f"{kind}_names")) for each in (data, policy.acting))
    return ValueError(
        f"the dataset has the {kind}s {held}, but the policy's order is {read}. "
        f"Name them in that order (--{kind}s)"
    )


def _preferred(held: Space, offered: Space | None, is_stated: bool) -> Space:
    """A space that does not fit stays the dataset's, so that the refusal can name both."""
    if offered is None or _axes(offered) != _axes(held):
        return held
    return held if is_stated and held.all_choices else offered


def _can_stand_for(taken: Space, given: Space) -> bool:
    """One integer a step is a choice, and never a quantity. Several may be either."""
    is_choice = taken.all_choices and taken.size == 1
    return taken.size == given.size and bool(given.all_choices or not is_choice)


def _axes(space: Space) -> list[int]:
    """Files hold a single value as [steps] or as [steps, 1], so an axis of 1 does not count."""
    return [length for length in space.shape if length != 1]


def _is_joined_tuple(held: Sequence[Space], read: Sequence[Space]) -> bool:
    """Whether the data hold as one vector what is a tuple, as `np.array` makes of Blackjack's."""
    is_tuple = all(x.name == str(i) and x.kind != "image" for i, x in enumerate(read))
    return is_tuple and not is_composite(held) and held[0].shape == (sum(x.size for x in read),)


def _check_choices(episodes: Iterable[Array], space: Space, name: str) -> None:
    first, counts = np.array(space.all_starts), np.array(space.all_choices)
    for number, rows in enumerate(episodes):
        invalid = (rows < first) | (rows >= first + counts) | (rows != rows.round())
        if invalid.any():
            raise ValueError(
                f"the dataset holds {name} {rows[invalid][0]:g} in episode {number}, "
                f"which is not in {space}"
            )
