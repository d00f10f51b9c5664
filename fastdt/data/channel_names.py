"""The names of a buffer's channels, from those that its dataset states."""

from collections.abc import Sequence

import numpy as np

from fastdt.data.environment import Environment
from fastdt.data.layout import Layout
from fastdt.spec import Space
from fastdt.spec.spaces import sensors


def observation_names(layout: Layout, stated: Environment) -> tuple[str, ...]:
    """One for each value outside the images, or none. Arrays without names get their indices."""
    spaces = sensors(layout.observation_spaces)
    given = [_usable(stated.observation_names.get(x.name, ()), x.size) for x in spaces]
    if not any(given):
        return ()
    pairs = list(zip(spaces, given, strict=True))
    plain = [name for space, own in pairs for name in own or indexed_names(space, "obs")]
    # Two arrays may name their channels alike, as the positions and speeds of the same joints do.
    qualified = [
        name
        for space, own in pairs
        for name in [f"{space.name}/{each}" for each in own] or indexed_names(space, "obs")
    ]
    return _usable(plain, len(plain)) or _usable(qualified, len(qualified))


def action_names(layout: Layout, stated: Environment) -> tuple[str, ...]:
    """One for each value, or for each choice of a Discrete action, or none."""
    return _usable(stated.action_names, layout.action_space.n_action_names)


def indexed_names(space: Space, unnamed: str) -> list[str]:
    """Such as arm[0] and arm[1]. `unnamed` stands for the name of a lone array."""
    indices = (str(list(index)) if index else "" for index in np.ndindex(space.shape))
    return [(space.name or unnamed) + index for index in indices]


def _usable(names: Sequence[str], count: int) -> tuple[str, ...]:
    """The names if a checkpoint could hold them, or else none. Bad names never stop a load."""
    is_text = all(isinstance(name, str) and name and name.isprintable() for name in names)
    return tuple(names) if is_text and len(names) == len(set(names)) == count else ()
