"""The shapes and types that a buffer stores: taken from its first data, then enforced."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastdt import _buffer
from fastdt._util.plain_data import PlainData, check_range
from fastdt.data.arrays import Array, Parts, cast, check_numeric, count_rows, part_name
from fastdt.data.episodes import EpisodeBlock, PackedEpisodes
from fastdt.spec import MAX_VALUES, Shape, Space

ATARI_STACK = 4
_COMPARED_BYTES = 2**20  # at a time, to keep temporary arrays in the cache


@dataclass(frozen=True)
class Layout(PlainData):
    observation_shape: Shape  # (size,) for a dict, which is flattened
    observation_keys: tuple[Space, ...]
    images: bool  # uint8 rather than float32
    frame_stack: int  # frames along an observation's first axis, each stored once
    action_size: int
    discrete: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        shape, keys = self.observation_shape, self.observation_keys
        if min(shape, default=0) < 1 or math.prod(shape) > MAX_VALUES:
            raise ValueError(f"an observation must hold 1 to {MAX_VALUES:,} values, not {shape}")
        if keys and shape != (sum(math.prod(key.shape) for key in keys),):
            raise ValueError(f"the observation's keys do not add up to its shape {shape}")
        check_range("an action's size", self.action_size, 1, MAX_VALUES)
        if self.discrete and self.action_size != 1:
            raise ValueError(f"a discrete action is one number, not {self.action_size}")
        stack = self.frame_stack
        if stack != 1 and (stack < 1 or not self.images or shape[0] % stack):
            raise ValueError(
                f"frame_stack={stack} needs uint8 images whose first axis it divides, "
                f"but the observations are {self.frame_dtype} with shape {shape}"
            )

    @property
    def frame_dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.images else np.float32)

    @cached_property
    def frame_size(self) -> int:
        return math.prod(self.observation_shape) // self.frame_stack

    @property
    def action_dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.discrete else np.float32)

    @property
    def action_shape(self) -> Shape:
        return () if self.discrete else (self.action_size,)

    @property
    def step_bytes(self) -> int:
        """The bytes of one stored step, with its reward and return-to-go."""
        return self.frame_size * self.frame_dtype.itemsize + 4 * self.action_size + 8

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Where each key lies in a flattened observation."""
        columns, start = {}, 0
        for key in self.observation_keys:
            columns[key.name] = slice(start, start + math.prod(key.shape))
            start = columns[key.name].stop
        return columns

    def to_core(self) -> _buffer.Layout:
        return _buffer.Layout.create(
            self.frame_size, self.frame_stack, self.images, self.action_size, self.discrete
        )

    def encode_observations(self, parts: Parts, name: str = "observations", at: str = "") -> Array:
        """Returns [rows, *observation_shape]. In messages, `at` follows the array's name."""
        if parts.keys() != (self.columns.keys() or {""}):
            given = "is an array" if "" in parts else f"has the keys {sorted(parts)}"
            raise ValueError(
                f"{name}{at} {given}, but the buffer holds {list(self.columns) or 'arrays'}"
            )
        if not self.observation_keys:
            array = _with_row_shape(name + at, parts[""], self.observation_shape)
            if self.images and array.dtype != np.uint8:
                raise ValueError(f"{name}{at} is {array.dtype}, but the buffer holds uint8 images")
            return cast(name + at, array, self.frame_dtype)
        flat: list[Array] = []
        for key in self.observation_keys:
            label = part_name(name, key.name) + at
            check_numeric(label, parts[key.name], ". Leave it out with observation_keys")
            part = cast(label, _with_row_shape(label, parts[key.name], key.shape), np.float32)
            if flat and len(part) != len(flat[0]):
                raise ValueError(f"{label} has {len(part)} rows, but other keys {len(flat[0])}")
            flat.append(part.reshape(len(part), math.prod(key.shape)))
        return np.concatenate(flat, axis=1)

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
            encoded[encoded != actions] = -1  # not an int32, so make the core report its place
        return encoded

    def pack(self, episodes: EpisodeBlock) -> PackedEpisodes:
        at = f" of episode {episodes.first_number}"
        stack, lengths = self.frame_stack, episodes.lengths
        observations = self.encode_observations(episodes.observations, at=at)
        stacks = observations.reshape(-1, stack, self.frame_size)
        ends = lengths.cumsum()
        if episodes.final_observations is None:
            finals = stacks[ends - 1]
        else:
            finals = self.encode_observations(episodes.final_observations, "next_observations", at)
            finals = finals.reshape(-1, stack, self.frame_size)
            if not episodes.has_final.all():
                finals = np.where(episodes.has_final[:, None, None], finals, stacks[ends - 1])
        edges = finals
        if stack > 1:
            _check_stacks(stacks, finals, episodes)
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
        edges = episode.edges.view(self.frame_dtype).reshape(self.frame_stack, -1)
        frames = episode.frames.view(self.frame_dtype).reshape(-1, self.frame_size)
        frames = np.concatenate([edges[:-1], frames, edges[-1:]])
        count = episode.lengths[0] + bool(episode.flags[0] & _buffer.HAS_FINAL)
        stacks = frames[np.arange(count)[:, None] + np.arange(self.frame_stack)]
        observations = stacks.reshape(count, *self.observation_shape)
        return {
            key.name: observations[:, self.columns[key.name]].reshape(count, *key.shape)
            for key in self.observation_keys
        } or observations


def infer_layout(
    observations: Parts,
    actions: Array,
    frame_stack: int | None,
    discrete: bool | None,
    consecutive: bool,
) -> Layout:
    """The rows are one episode's steps if `consecutive`, and otherwise episodes' first ones."""
    for key, part in observations.items():
        count_rows(part_name("observations", key), part)
    count_rows("actions", actions)
    check_numeric("actions", actions)
    action_size = math.prod(actions.shape[1:])
    if discrete is None:
        discrete = actions.dtype.kind != "f" and action_size == 1
    if "" not in observations:
        keys = tuple(Space(key, part.shape[1:]) for key, part in observations.items())
        size = sum(math.prod(key.shape) for key in keys)
        return Layout((size,), keys, False, frame_stack or 1, action_size, discrete)
    array = observations[""]
    if array.ndim == 3 and array.shape[1] == 1:  # from a vector environment that holds one
        array = array[:, 0]
    images = array.dtype == np.uint8 and array.ndim > 2
    if frame_stack is None:
        frame_stack = ATARI_STACK if images and _look_stacked(array, consecutive) else 1
    return Layout(array.shape[1:] or (1,), (), images, frame_stack, action_size, discrete)


def _look_stacked(images: Array, consecutive: bool) -> bool:
    if images.ndim < 4 or images.shape[1] not in (ATARI_STACK, 3 * ATARI_STACK) or not images.size:
        return False
    stacks = images.reshape(len(images), ATARI_STACK, -1)
    if consecutive and len(stacks) > 1:
        return _first_break(stacks) is None
    return bool((stacks[:, 1:-1] == stacks[:, :1]).all())  # a reset pads with one repeated frame


def _first_break(stacks: Array) -> int | None:
    """The first step of [steps, stack, frame] that is not the one before, shifted by a frame."""
    rows = max(1, _COMPARED_BYTES // stacks[0].size)
    for start in range(0, len(stacks) - 1, rows):
        run = stacks[start : start + rows + 1]
        if (broken := (run[1:, :-1] != run[:-1, 1:]).any(axis=(1, 2))).any():
            return start + 1 + int(broken.argmax())
    return None


def _check_stacks(stacks: Array, finals: Array, episodes: EpisodeBlock) -> None:
    for i, steps in enumerate(np.split(stacks, episodes.lengths.cumsum()[:-1])):
        step = _first_break(steps)
        if step is None and episodes.has_final[i] and (finals[i, :-1] != steps[-1, 1:]).any():
            step = len(steps)
        if step is not None:
            raise ValueError(
                f"observations of episode {episodes.first_number + i}: step {step} does not "
                "continue the stack of frames. Pass frame_stack=1 to store images whole"
            )


def _with_row_shape(name: str, array: Array, shape: Shape) -> Array:
    rows = count_rows(name, array)
    if array.shape[1:] == shape:
        return array
    if shape != (1, *array.shape[1:]) and array.shape[1:] != (1, *shape):
        raise ValueError(
            f"{name} has rows of shape {array.shape[1:]}, but the buffer's have shape {shape}"
        )
    return array.reshape(rows, *shape)
