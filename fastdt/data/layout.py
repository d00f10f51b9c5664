"""The spaces and types that a buffer stores, and how arrays are packed to fit them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastdt import _buffer
from fastdt._util.plain_data import PlainData, check_range
from fastdt.data.arrays import Array, Parts, cast, count_rows, part_name
from fastdt.data.episodes import EpisodeBlock, PackedEpisodes
from fastdt.data.stacks import check_stacks
from fastdt.spec import MAX_VALUES, Shape, Space
from fastdt.spec.spaces import describe, is_composite, with_columns

ATARI_STACK = 4
_NO_CHOICE = np.iinfo(np.int32).min


@dataclass(frozen=True)
class Layout(PlainData):
    """The spaces of a buffer's steps. Choices that nothing states are those seen so far."""

    observation_spaces: tuple[Space, ...]  # in the order in which they are flattened
    action_space: Space
    uint8_keys: tuple[str, ...] = ()  # the names of the arrays that are not stored as float32
    frame_stack: int = 1  # frames along an observation's first axis, each stored once

    def __post_init__(self) -> None:
        super().__post_init__()
        spaces, shape = self.observation_spaces, self.observation_shape
        if min(shape) < 1 or math.prod(shape) > MAX_VALUES:
            raise ValueError(f"an observation must hold 1 to {MAX_VALUES:,} values, not {shape}")
        names = {space.name for space in spaces}
        if len(names) < len(spaces) or ("" in names and len(names) > 1):
            raise ValueError(f"the observation's keys must be distinct, not {describe(spaces)}")
        check_range("an action's size", self.action_size, 1, MAX_VALUES)
        stack = self.frame_stack
        if stack != 1 and (stack < 1 or not self.images or shape[0] % stack):
            raise ValueError(
                f"frame_stack={stack} needs uint8 images whose first axis it divides, "
                f"but the observations are {self.frame_dtype} with shape {shape}"
            )

    @cached_property
    def observation_shape(self) -> Shape:
        """As sampled: (size,) for a dict or a tuple, and (1,) for a lone number."""
        spaces = self.observation_spaces
        if len(spaces) == 1 and not spaces[0].name:
            return spaces[0].shape or (1,)
        return (sum(space.size for space in spaces),)

    @property
    def observation_keys(self) -> tuple[Space, ...]:
        """For `ActingSpec`. Empty for a vector or a channels-first image, which a model implies."""
        shape = self.observation_shape
        implied = Space("", shape, "image" if len(shape) == 3 else "box")
        is_implied = len(shape) in (1, 3) and self.observation_spaces == (implied,)
        return () if is_implied else self.observation_spaces

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Where each key of a dict or a tuple lies in a flattened observation."""
        return {space.name: at for space, at in with_columns(self.observation_spaces) if space.name}

    @cached_property
    def images(self) -> bool:
        """Whether the observation is one uint8 array."""
        return bool(self.uint8_keys) and not is_composite(self.observation_spaces)

    @property
    def frame_dtype(self) -> np.dtype:
        """Of observations that are sampled raw."""
        return np.dtype(np.uint8 if self.images else np.float32)

    @cached_property
    def frame_size(self) -> int:
        return math.prod(self.observation_shape) // self.frame_stack

    @cached_property
    def pixels(self) -> list[tuple[int, int]]:
        """The first column and the size of each uint8 image in a dict or a tuple."""
        images = (at for name, at in self.columns.items() if name in self.uint8_keys)
        return [(at.start, at.stop - at.start) for at in images]

    @cached_property
    def n_floats(self) -> int:
        return 0 if self.images else self.frame_size - sum(size for _, size in self.pixels)

    @cached_property
    def frame_bytes(self) -> int:
        """A frame holds its floats, then its pixels. A dict's is padded to align the next one."""
        size = 3 * self.n_floats + self.frame_size
        return size if self.images else size + -size % 4

    @cached_property
    def discrete(self) -> bool:
        return bool(self.action_space.all_choices)

    @cached_property
    def action_size(self) -> int:
        return self.action_space.size

    @property
    def action_dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.discrete else np.float32)

    @property
    def action_shape(self) -> Shape:
        """As sampled: () for a Discrete action, and otherwise flat."""
        return () if self.discrete and not self.action_space.shape else (self.action_size,)

    @property
    def step_bytes(self) -> int:
        """The bytes of one stored step, with its reward and return-to-go."""
        return self.frame_bytes + 4 * self.action_size + 8

    def encode_observations(self, parts: Parts, name: str = "observations", at: str = "") -> Array:
        """Returns [rows, *observation_shape]. In messages, `at` follows the array's name."""
        if parts.keys() != (self.columns.keys() or {""}):
            given = "is an array" if "" in parts else f"has the keys {sorted(parts)}"
            raise ValueError(
                f"{name}{at} {given}, but the buffer holds {list(self.columns) or 'arrays'}"
            )
        if self.columns:
            return np.concatenate(self._flattened(parts, name, at), axis=1, dtype=np.float32)
        return _as_stored(name + at, parts[""], self.observation_shape, self.images)

    def encode_frames(self, parts: Parts, name: str = "observations", at: str = "") -> Array:
        """Observations as the core stores them: as above, or [rows, frame_bytes] with `pixels`."""
        if not self.pixels or parts.keys() != self.columns.keys():
            return self.encode_observations(parts, name, at)
        arrays = self._flattened(parts, name, at)
        frames = np.zeros((len(arrays[0]), self.frame_bytes), np.uint8)
        stored = self.arrays_in(frames)
        for key, array in zip(self.columns, arrays, strict=True):
            stored[key][:] = array
        return frames

    def check_choices(self, frames: Array, locate: Callable[[int], str]) -> None:
        """Refuses a value outside a discrete space. `locate` names the place of a row."""
        for space, low, high in self._observed_choices:
            values = self.arrays_in(frames)[space.name]
            if not (valid := (values >= low) & (values <= high) & (values == values.round())).all():
                raise ValueError(
                    f"{part_name('observations', space.name)}{locate(int(valid.all(1).argmin()))} "
                    f"has {values[~valid][0]:g}, which is not in {space}"
                )

    def encode_actions(self, actions: Array, at: str = "") -> Array:
        name = "actions" + at
        count_rows(name, actions)
        if math.prod(actions.shape[1:]) != self.action_size:
            raise ValueError(
                f"{name} has rows of shape {actions.shape[1:]}, "
                f"but the buffer's have shape {self.action_shape}"
            )
        encoded = cast(name, actions, self.action_dtype)
        if self.discrete and encoded is not actions:
            encoded[encoded != actions] = _NO_CHOICE  # not an int32, so the core reports its place
        return encoded

    def pack(
        self, episodes: EpisodeBlock, parts: Parts, final_parts: Parts | None
    ) -> PackedEpisodes:
        """The parts are those of the episodes' observations that the buffer keeps."""
        number, at = episodes.first_number, f" of episode {episodes.first_number}"
        stack, lengths, ends = self.frame_stack, episodes.lengths, episodes.lengths.cumsum()
        frames = self.encode_frames(parts, at=at)
        stacks = frames.reshape(len(frames), stack, -1)
        if final_parts is None:
            finals = stacks[ends - 1]
        else:
            finals = self.encode_frames(final_parts, "next_observations", at)
            finals = finals.reshape(-1, *stacks.shape[1:])
            if not episodes.has_final.all():
                finals = np.where(episodes.has_final[:, None, None], finals, stacks[ends - 1])

        def locate(row: int) -> str:
            i = ends.searchsorted(row, side="right")
            return f" of episode {number + i}: step {row - ends[i] + lengths[i]}"

        self.check_choices(frames, locate)
        self.check_choices(finals, lambda i: f" of episode {number + i}: the final one")
        edges = finals
        if stack > 1:
            check_stacks(stacks, finals, episodes)
            edges = np.concatenate([stacks[ends - lengths, :-1], finals[:, -1:]], axis=1)
        flags = episodes.terminated * _buffer.TERMINATED + episodes.has_final * _buffer.HAS_FINAL
        return PackedEpisodes(
            lengths.astype(np.int64),
            flags.astype(np.uint8),
            edges,
            np.ascontiguousarray(stacks[:, -1]),
            self.encode_actions(episodes.actions, at),
            cast("rewards" + at, episodes.rewards, np.float32),
        )

    def unpack_observations(self, episode: PackedEpisodes) -> Array | Parts:
        """One episode's observations as they were added, the final one included if known."""
        edges = episode.edges.reshape(self.frame_stack, -1)
        frames = episode.frames.reshape(-1, self.frame_bytes)
        frames = np.concatenate([edges[:-1], frames, edges[-1:]])
        count = episode.lengths[0] + bool(episode.flags[0] & _buffer.HAS_FINAL)
        stacks = frames.take(np.arange(count)[:, None] + np.arange(self.frame_stack), axis=0)
        arrays = self.arrays_in(stacks)
        if not self.columns:
            return arrays[""].reshape(count, *self.observation_shape)
        return {x.name: arrays[x.name].reshape(count, *x.shape) for x in self.observation_spaces}

    @cached_property
    def _observed_choices(self) -> list[tuple[Space, Array, Array]]:
        """Each discrete array, with its lowest and highest values."""
        return [
            (space, np.array(space.all_starts), np.add(space.all_starts, space.all_choices) - 1)
            for space in self.observation_spaces
            if space.all_choices
        ]

    def arrays_in(self, frames: Array) -> Parts:
        """Views [rows, size] of each array in what `encode_frames` returns."""
        arrays, end = {}, 0
        frames = frames.reshape(len(frames), -1).view(np.uint8)
        for space in sorted(self.observation_spaces, key=lambda x: x.name in self.uint8_keys):
            dtype = np.dtype(np.uint8 if space.name in self.uint8_keys else np.float32)
            start, end = end, end + space.size * dtype.itemsize
            arrays[space.name] = frames[:, start:end].view(dtype)
        return arrays

    def _flattened(self, parts: Parts, name: str, at: str) -> list[Array]:
        """A dict's arrays in their order and stored types, [rows, size] each."""
        flat: list[Array] = []
        for space in self.observation_spaces:
            key, label = space.name, part_name(name, space.name) + at
            array = _as_stored(label, parts[key], space.shape, key in self.uint8_keys)
            if flat and len(array) != len(flat[0]):
                raise ValueError(f"{label} has {len(array)} rows, but other keys {len(flat[0])}")
            flat.append(array.reshape(len(array), space.size))
        return flat


def _as_stored(name: str, array: Array, shape: Shape, is_uint8: bool) -> Array:
    rows = count_rows(name, array)
    if array.shape[1:] != shape:
        if shape != (1, *array.shape[1:]) and array.shape[1:] != (1, *shape):
            raise ValueError(
                f"{name} has rows of shape {array.shape[1:]}, but the buffer's have shape {shape}"
            )
        array = array.reshape(rows, *shape)
    if is_uint8 and array.dtype != np.uint8:
        raise ValueError(f"{name} is {array.dtype}, but the buffer holds uint8 images")
    return cast(name, array, np.uint8 if is_uint8 else np.float32)
