"""Filling a buffer from a dataset, whatever its format."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from fastdt._util.memory import TooLargeError, check_fits_in_memory
from fastdt._util.plain_data import convert
from fastdt.data import images, inference, readers, storage
from fastdt.data.arrays import Array, as_column, check_rows, take_rows
from fastdt.data.environment import Environment, stated_spaces
from fastdt.data.episodes import EpisodeBlock, one_episode
from fastdt.data.layout import Layout
from fastdt.data.read_options import RewardFunction, count_of_steps
from fastdt.data.readers import minari
from fastdt.data.readers.tables import Dataset, ReadOptions, StartOver
from fastdt.data.store import BufferSettings, Store, count_within

# Also a data frame or a `MinariDataset`, whose libraries are optional.
Source = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Any
_SPACES = "observation_space", "action_space"
_SETTINGS = tuple(field.name for field in dataclasses.fields(BufferSettings))
OPTION_NAMES = "max_steps", *ReadOptions._fields, "memory_map", *_SETTINGS, *_SPACES


def check_option_names(names: Iterable[str], error: type[Exception]) -> None:
    """Raises `error` unless each name is a keyword of `TrajectoryBuffer.load`."""
    if unknown := {*names} - {*OPTION_NAMES}:
        raise error(f"there is no option {min(unknown)!r}, only {', '.join(OPTION_NAMES)}")


def load_store(
    source: Source,
    options: dict[str, Any],
    max_steps: int | None,
    reading: ReadOptions,
    reward_function: RewardFunction | None,
    memory_map: bool | None,
) -> Store:
    """`options` are the arguments of the buffer's constructor that the caller gave."""
    check_option_names(options, TypeError)
    convert("memory_map", memory_map, bool | None)
    settings = {name: value for name, value in options.items() if name not in _SPACES}
    dataclasses.replace(BufferSettings(1), **settings)  # now, or the error would blame the file
    loader = _Loader(
        settings,
        stated_spaces(*map(options.get, _SPACES)),
        count_of_steps("max_steps", max_steps),
        reading.image_size,
        reward_function,
    )
    if minari.is_dataset(source):
        return loader.fill(lambda: minari.open_object(source, reading))
    if not isinstance(source, str | os.PathLike):
        return loader.fill(lambda: nullcontext(readers.read_object(source, reading)))

    path = readers.locate(source)
    try:
        if path.is_file() and storage.is_buffer_file(path):
            reading.refuse("a saved buffer", also=("rewards", "success"))
            return loader.read_saved(path, memory_map)
        return loader.fill(lambda: readers.open_dataset(path, reading))
    except (FileNotFoundError, PermissionError, ImportError):
        raise
    except Exception as error:  # each format's library has its own ways to report damage
        raise ValueError(f"cannot load {Path(source)}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if type(error) in (ValueError, TooLargeError):
        return str(error)
    return f"it may be damaged or cut short ({type(error).__name__}: {error})"


class _NotChoices(Exception):
    """The first integer actions looked like choices, but later ones do not."""


@dataclasses.dataclass(frozen=True)
class _Loader:
    options: dict[str, Any]  # fields of `BufferSettings`
    stated: dict[str, Any]  # fields of `Environment`, which replace the dataset's
    max_steps: int | None
    image_size: images.Size | None
    reward_function: RewardFunction | None

    def read_saved(self, path: Path, memory_map: bool | None) -> Store:
        with path.open("rb") as file:
            if self.stated or self.image_size or self.reward_function:
                saved = storage.read(file, {}, self.max_steps, memory_map=True)
                if saved.core.steps() and self._changes(saved):
                    return self._convert(saved)
            store = storage.read(file, self.options, self.max_steps, memory_map, self.stated)
        if self.max_steps and store.core.steps() == 0:
            raise self._too_long()
        return store

    def fill(self, open_dataset: Callable[[], AbstractContextManager[Dataset]]) -> Store:
        try:
            with open_dataset() as dataset:
                try:
                    return self._add_blocks(dataset)
                except StartOver as again:
                    dataset = dataset._replace(blocks=again.blocks, split_by=again.split_by)
                return self._add_blocks(dataset)  # outside `except`, so the old store is freed
        except _NotChoices:
            continuous = dataclasses.replace(self, options=self.options | {"discrete": False})
        return continuous.fill(open_dataset)

    def _changes(self, saved: Store) -> bool:
        """Whether a saved buffer's steps must be checked or changed, and so added anew."""
        layout, given = saved.current_layout(), Environment(**self.stated)
        return bool(
            self.image_size
            or self.reward_function
            or set(given.observation_spaces) - set(layout.observation_spaces)
            or given.action_space not in (None, layout.action_space)
        )

    def _convert(self, saved: Store) -> Store:
        layout = saved.layout
        dataset = Dataset(saved.core.steps(), iter(()), None, saved.environment)
        kept = dataclasses.asdict(saved.settings) | {"observation_keys": tuple(layout.columns)}
        kept["discrete"] = None if "action_space" in self.stated else layout.discrete
        loader = dataclasses.replace(self, options=kept | self.options)
        store = loader.fill(lambda: nullcontext(dataset._replace(blocks=_episodes_of(saved))))
        if saved.frozen and store.layout.observation_shape == layout.observation_shape:
            store.freeze(*saved.core.normalization())
        return store

    def _add_blocks(self, dataset: Dataset) -> Store:
        room = min(dataset.steps, self.max_steps or dataset.steps)
        store, episodes, steps = None, 0, 0
        for block in dataset.blocks:
            kept, all_episodes = count_within(block.lengths, room - steps), len(block.lengths)
            if kept == 0:
                if store is None:
                    raise self._too_long()
                break
            block = block if kept == all_episodes else block.head(kept)
            if self.reward_function:
                block = _with_rewards(block, self.reward_function)
            if store is None:
                store = self._new_store(dataset, block, room)
                is_guess = store.settings.discrete is None and not store.environment.action_space
                # True while the actions could be discrete ones that were saved as floats.
                whole = is_guess and store.layout.action_size == 1 and not store.layout.discrete
            if self.image_size:
                block = images.resized_block(block, store.layout.observation_spaces)
            if is_guess and not _keeps_guess(store.layout, block.actions):
                raise _NotChoices
            episodes, steps = episodes + kept, steps + len(block.rewards)
            storage.check_room(store.settings, episodes, steps)
            store.add(block)
            whole = whole and bool((block.actions == np.abs(block.actions).round()).all())
            if kept < all_episodes:
                break
        if store is None:
            raise ValueError("it holds no steps")
        if whole:
            raise ValueError(
                "actions are floats, but in every episode whole numbers, so they could be discrete "
                "or continuous. Pass discrete=True or discrete=False"
            )
        return store

    def _new_store(self, dataset: Dataset, block: EpisodeBlock, room: int) -> Store:
        present = (
            x for x in dataset.environment.observation_spaces if x.name in block.observations
        )
        fields: dict[str, Any] = {"observation_spaces": tuple(present)} | self.stated
        if self.reward_function:
            fields["has_rewards"] = True
        stated = dataclasses.replace(dataset.environment, **fields)
        defaults = BufferSettings(room, discrete=None if stated.action_space else dataset.discrete)
        settings = dataclasses.replace(defaults, **self.options)
        if self.image_size:
            found = inference.observation_spaces(
                settings.select(block.observations, stated), stated
            )
            if not any(space.kind == "image" for space in found):
                raise ValueError("image_size is given, but the observations hold no image")
            spaces = tuple(images.resized_space(space, self.image_size) for space in found)
            stated = dataclasses.replace(stated, observation_spaces=spaces)
        layout = settings.layout_of(block, stated)
        advice = ". Pass max_steps to read only its first episodes"
        check_fits_in_memory("it", room * layout.step_bytes, advice)
        store = Store(settings, layout, stated)
        store.split_by = dataset.split_by
        return store

    def _too_long(self) -> ValueError:
        return ValueError(f"its first episode is longer than max_steps={self.max_steps}")


def _keeps_guess(layout: Layout, actions: Array) -> bool:
    """False if several columns were taken for choices, which these actions are not."""
    if not (layout.discrete and layout.action_shape):
        return True
    is_binary = layout.action_space.kind == "binary"
    return actions.dtype == bool if is_binary else inference.look_like_choices(actions)


def _episodes_of(store: Store) -> Iterator[EpisodeBlock]:
    """Its episodes, in shapes and types from which the same spaces are inferred again."""
    observed, acted = store.layout.observation_spaces[0], store.layout.action_space
    for index in range(store.core.episode_count()):
        observations, actions, rewards, terminated = store.episode(index)
        if isinstance(observations, np.ndarray) and observed.choices:
            observations = observations.reshape(-1, *observed.shape).astype(int)
        actions = actions.reshape(-1, *acted.shape)
        actions = actions.astype(bool) if acted.kind == "binary" else actions
        yield one_episode(index, observations, actions, rewards, terminated)


def _with_rewards(block: EpisodeBlock, function: RewardFunction) -> EpisodeBlock:
    rewards = []
    for index, (end, length) in enumerate(zip(block.lengths.cumsum(), block.lengths, strict=True)):
        where = f"the reward function's result for episode {block.first_number + index}"
        rows = np.arange(end - length, end)  # copies, which the function may change
        observations = take_rows(block.observations, rows)
        try:
            result = function(observations.get("", observations), block.actions[rows])
        except Exception as error:
            raise ValueError(
                f"the reward function failed on episode {block.first_number + index}: {error!r}"
            ) from error
        rewards.append(as_column(where, result))
        check_rows(where, rewards[-1], length, "the episode")
    return dataclasses.replace(block, rewards=np.concatenate(rewards))
