"""Observations and actions as Gymnasium describes them, in plain data.

An observation is one array, or a dict or tuple of them. Everywhere in fastdt it is flattened: its
arrays lie side by side, each in its own order of axes, with the values that the environment gave.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastdt._util.plain_data import PlainData, check_range

Shape = tuple[int, ...]
SpaceKind = Literal["box", "image", "discrete", "binary"]

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"  # Gymnasium-Robotics' keys for goals
MAX_CHOICES = 65_536  # of all the values of one space together
_EXACT_UP_TO = 2**24  # whole numbers in float32
_LEAST_GREY_SIDE = 16  # A smaller grid of bytes is more likely a board than a picture.


@dataclass(frozen=True)
class Space(PlainData):
    """One array of an observation, or an action.

    A "discrete" space is Gymnasium's Discrete if its shape is (), and otherwise its MultiDiscrete.
    """

    name: str  # its key. Nested keys are joined by "/", a tuple's are "0", "1"; a lone array has ""
    shape: Shape
    kind: SpaceKind = "box"
    channels_last: bool = False  # of an image with three axes
    choices: tuple[int, ...] = ()  # if discrete: how many each value has
    start: tuple[int, ...] = ()  # if discrete: each value's first choice

    def __post_init__(self) -> None:
        super().__post_init__()
        label = f"the space {self.name!r}" if self.name else "the space"
        if min(self.shape, default=0) < 0:
            raise ValueError(f"{label} has the shape {self.shape}")
        if self.kind == "image" and not (2 <= len(self.shape) <= 4 and self.size):
            raise ValueError(f"{label} is an image, which the shape {self.shape} cannot be")
        n_values = self.size * (self.kind == "discrete")
        if not len(self.choices) == len(self.start) == n_values:
            raise ValueError(f"{label} needs {n_values} values in choices and in start")
        if self.choices:
            check_range(f"each number of choices of {label}", min(self.choices), 1, MAX_CHOICES)
            check_range(f"the number of choices of {label}", sum(self.choices), 1, MAX_CHOICES)
            farthest = max(map(abs, self.start))
            check_range(
                f"the size of the start of {label}", farthest, 0, _EXACT_UP_TO - MAX_CHOICES
            )

    @classmethod
    def discrete(cls, choices: Any, start: Any = 0, name: str = "") -> Self:
        """`choices` is a number, or an array of them."""
        counts = np.asarray(choices)
        firsts = tuple(np.broadcast_to(start, counts.shape).ravel().tolist())
        return cls(name, counts.shape, "discrete", False, tuple(counts.ravel().tolist()), firsts)

    @classmethod
    def of_array(cls, name: str, shape: Shape, dtype: DTypeLike) -> Self:
        """For an observation's array of which no more is known: a box, or an image."""
        is_bytes = np.dtype(dtype) == np.uint8
        if len(shape) == 3:
            last = shape[2] <= 4 < min(shape[:2]) or shape[0] == shape[1] > shape[2]
            return cls(name, shape, "image", channels_last=last)
        grey = len(shape) == 2 and min(shape) >= _LEAST_GREY_SIDE
        stacked = len(shape) == 4 and shape[3] <= 4 < min(shape[1:3])
        return cls(name, shape, "image" if is_bytes and (grey or stacked) else "box")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def image_shape(self) -> tuple[int, int, int, int]:
        """Any image as (frames or channels before the rows, height, width, channels after them)."""
        before = (1,) * (len(self.shape) == 2 or (len(self.shape) == 3 and self.channels_last))
        outer, height, width, inner, *_ = (*before, *self.shape, 1)
        return outer, height, width, inner

    @property
    def all_choices(self) -> tuple[int, ...]:
        """Each value's number of choices, also if it is binary. Empty if it is continuous."""
        return (2,) * self.size if self.kind == "binary" else self.choices

    @property
    def n_action_names(self) -> int:
        """A Discrete action has a name for each choice, and any other for each value."""
        return self.choices[0] if self.choices and not self.shape else self.size

    @property
    def all_starts(self) -> tuple[int, ...]:
        return (0,) * self.size if self.kind == "binary" else self.start

    def one_hot(self, values: Any) -> NDArray[np.float64]:
        """One discrete action, as a model reads it: [n choices]."""
        indices = np.ravel(values) - self.all_starts
        parts = [np.arange(n) == i for n, i in zip(self.all_choices, indices, strict=True)]
        return np.concatenate(parts, dtype=np.float64)

    def best(self, logits: NDArray[Any]) -> NDArray[np.int64]:
        """[..., n choices] -> the likeliest values [..., size]."""
        parts = np.split(logits, np.cumsum(self.all_choices[:-1], dtype=int), -1)
        return np.stack([part.argmax(-1) for part in parts], -1) + self.all_starts

    def joined_mask(self, mask: tuple[Any, ...], batched: bool) -> Any:
        """Gymnasium's tuple of masks, one for each value, side by side. Other tuples stay."""
        parts = list(_leaves(mask))
        lengths = [np.shape(part)[-1] for part in parts if np.ndim(part)]
        by_row = batched and {np.shape(part) for part in parts} == {(sum(self.all_choices),)}
        if by_row or not (lengths and self.all_choices):
            return mask
        if lengths != list(self.all_choices):
            raise ValueError(
                f"action_mask has parts of lengths {lengths}, but the actions are {self}"
            )
        return np.concatenate(parts, -1)

    def __str__(self) -> str:
        if self.kind == "discrete":
            choices, start = (
                np.reshape(x, self.shape).tolist() for x in (self.choices, self.start)
            )
            offset = f", start={start}" * any(self.start)
            return f"{'Multi' * bool(self.shape)}Discrete({choices}{offset})"
        kind = {"box": "Box", "image": "Image", "binary": "MultiBinary"}[self.kind]
        return f"{kind}({', '.join(map(str, self.shape))})"


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, tuple):
        for each in nested:
            yield from _leaves(each)
    else:
        yield nested


def is_composite(spaces: Sequence[Space]) -> bool:
    """Whether the observation is a dict or a tuple."""
    return any(space.name for space in spaces)


def with_columns(spaces: Sequence[Space]) -> Iterator[tuple[Space, slice]]:
    """Where each array lies in a flattened observation."""
    end = 0
    for space in spaces:
        yield space, slice(end, end := end + space.size)


def sensors(spaces: Sequence[Space]) -> list[Space]:
    """All arrays but the images. Their values are the observation's channels."""
    return [space for space in spaces if space.kind != "image"]


def sensor_channels(spaces: Sequence[Space]) -> NDArray[np.int64]:
    """The columns that can have a name and a range: all but the pixels."""
    columns = (range(x.start, x.stop) for space, x in with_columns(spaces) if space.kind != "image")
    return np.array([column for each in columns for column in each], np.int64)


def entry_of(obs: Any, name: str, all_names: Sequence[str]) -> Any:
    """The array of this name, from dicts and tuples of any depth."""
    if not isinstance(obs, Mapping | tuple | list):
        raise TypeError(
            f"obs must be a dict with the keys {', '.join(all_names)}, not {type(obs).__name__}"
        )
    parts = obs.items() if isinstance(obs, Mapping) else enumerate(obs)
    for key, part in parts:
        if name == str(key):
            return part
        if name.startswith(f"{key}/") and isinstance(part, Mapping | tuple | list):
            with suppress(ValueError):  # a key may itself hold a slash
                return entry_of(part, name.removeprefix(f"{key}/"), all_names)
    raise ValueError(f"obs has no key {name!r}")


def describe(spaces: Sequence[Space]) -> str:
    listed = ", ".join(f"{space.name}: {space}" for space in spaces)
    return f"{{{listed}}}" if is_composite(spaces) else str(spaces[0])


def spaces_of(space: Any, name: str = "") -> tuple[Space, ...]:
    """The arrays of a Gymnasium space, sorted by name. Text and other such entries are left out."""
    parts = getattr(space, "spaces", None)
    if parts is not None:
        named = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
        prefix = f"{name}/" * bool(name)
        found = (each for key, part in named for each in spaces_of(part, f"{prefix}{key}"))
        return tuple(sorted(found, key=lambda each: each.name))
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds:
        return (Space.discrete(space.n, space.start, name),)
    if "MultiDiscrete" in kinds:
        return (Space.discrete(space.nvec, space.start, name),)
    if "MultiBinary" in kinds:
        return (Space(name, space.shape, "binary"),)
    return (Space.of_array(name, space.shape, space.dtype),) if "Box" in kinds else ()


def action_space_of(space: Any) -> Space:
    """Raises a ValueError unless that Gymnasium space is one array of numbers."""
    found = spaces_of(space)
    if len(found) != 1 or found[0].name:
        raise ValueError(f"actions must be one array, but the environment's are {space}")
    if found[0].kind in ("discrete", "binary"):
        return found[0]
    if np.dtype(space.dtype).kind in "iu":  # a Box of integers
        return Space.discrete(space.high.astype(np.int64) - space.low + 1, space.low)
    return Space("", space.shape)
