"""Finding a buffer's spaces: those that are stated, or else those that its arrays suggest."""

import math

import numpy as np

from fastdt.data.arrays import Array, Parts, check_numeric, count_rows, part_name
from fastdt.data.environment import Environment
from fastdt.data.layout import ATARI_STACK, Layout
from fastdt.data.stacks import look_stacked
from fastdt.spec import MAX_VALUES, Space
from fastdt.spec.spaces import MAX_CHOICES

# More columns of integers than this, or larger ones, are likelier quantities than choices.
_MOST_COLUMNS, _LARGEST_CHOICE = 64, 64


def infer_layout(
    observations: Parts,
    actions: Array,
    stated: Environment,
    frame_stack: int | None,
    discrete: bool | None,
    consecutive: bool,
) -> Layout:
    """The rows are one episode's steps if `consecutive`, and otherwise episodes' first ones."""
    spaces = observation_spaces(observations, stated)
    action_space = _action_space(actions, stated, discrete)
    if "" not in observations:
        images = (x.name for x in spaces if x.kind == "image")
        uint8_keys = tuple(key for key in images if observations[key].dtype == np.uint8)
        return Layout(spaces, action_space, uint8_keys, frame_stack or 1)
    array, (space,) = observations[""], spaces
    is_bytes = array.dtype == np.uint8 and len(space.shape) > 1 and not space.all_choices
    if frame_stack is None:
        is_stack = is_bytes and look_stacked(array, ATARI_STACK, consecutive)
        frame_stack = ATARI_STACK if is_stack else 1
    return Layout(spaces, action_space, ("",) * is_bytes, frame_stack)


def observation_spaces(observations: Parts, stated: Environment) -> tuple[Space, ...]:
    known, spaces = {space.name: space for space in stated.observation_spaces}, []
    for key, array in observations.items():
        count_rows(name := part_name("observations", key), array)
        check_numeric(name, array, ". Leave it out with observation_keys" * bool(key))
        shape = array.shape[1:]
        if key in known:
            spaces.append(known[key])
        elif key:
            spaces.append(Space.of_array(key, shape, array.dtype))
        elif not shape:
            is_integer = array.dtype.kind != "f"
            spaces.append(with_states(Space.discrete(1), array) if is_integer else Space("", (1,)))
        else:
            is_wrapped = len(shape) == 2 and shape[0] == 1  # by a vector environment that holds one
            spaces.append(Space.of_array("", shape[is_wrapped:], array.dtype))
    return tuple(spaces)


def with_states(space: Space, values: Array) -> Space:
    """A Discrete space that also holds these observations, or a Box if they are no choices."""
    check_numeric("observations", values)
    low, high = float(values.min(initial=space.start[0])), float(values.max(initial=0))
    is_whole = values.dtype.kind != "f" or (values == values.round()).all()
    if not is_whole or max(high + 1, space.start[0] + space.choices[0]) - low > MAX_CHOICES:
        return Space("", (1,))
    return widened(space, np.array([low]), np.array([high]))


def widened(space: Space, low: Array, high: Array) -> Space:
    """A discrete space that also holds the values from `low` to `high`, [size] each."""
    ends = np.add(space.start, space.choices)
    if (low >= space.start).all() and (high < ends).all():
        return space
    start = np.minimum(space.start, low).astype(int)
    # A buffer takes single actions with more choices than a policy can have.
    choices = np.minimum(np.maximum(ends, high + 1) - start, MAX_CHOICES).astype(int)
    return Space.discrete(choices.reshape(space.shape), start.reshape(space.shape))


def look_like_choices(actions: Array) -> bool:
    """Whether several columns of actions are MultiDiscrete or MultiBinary, if nothing says."""
    return bool(
        actions.dtype.kind in "biu"
        and math.prod(actions.shape[1:]) <= _MOST_COLUMNS
        and -_LARGEST_CHOICE <= actions.min(initial=0) <= actions.max(initial=0) <= _LARGEST_CHOICE
    )


def allowed_choices(space: Space, is_stated: bool) -> list[tuple[int, int]]:
    """The lowest and the highest value that a buffer takes in each column of a discrete action."""
    if is_stated or space.kind != "discrete":
        pairs = zip(space.all_starts, space.all_choices, strict=True)
        return [(start, start + choices - 1) for start, choices in pairs]
    reach = (MAX_CHOICES // space.size - 1) // 2
    return [(-reach, reach if space.shape else MAX_VALUES - 1)] * space.size


def _action_space(actions: Array, stated: Environment, discrete: bool | None) -> Space:
    count_rows("actions", actions)
    check_numeric("actions", actions)
    if (space := stated.action_space) and discrete in (None, bool(space.all_choices)):
        return space
    size = math.prod(actions.shape[1:])
    shape = actions.shape[1:] if sum(n > 1 for n in actions.shape[1:]) > 1 else (size,)
    if discrete is None:
        discrete = actions.dtype.kind != "f" if size == 1 else look_like_choices(actions)
    if not discrete:
        return Space("", shape)
    if size == 1:
        return Space.discrete(min(stated.n_choices or 1, MAX_CHOICES))
    if actions.dtype == bool:
        return Space("", shape, "binary")
    return Space.discrete(np.ones(shape, int))  # `widened` counts the choices
