"""Filling a buffer from a dataset, whatever its format."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastdt import _buffer
from fastdt._util.memory import TooLargeError, check_fits_in_memory
from fastdt._util.plain_data import convert, whole_number
from fastdt.data import readers, storage
from fastdt.data.readers.names import check_rename
from fastdt.data.readers.tables import Dataset, ReadOptions, StartOver
from fastdt.data.store import BufferSettings, Store, count_within

Source = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def load_store(
    source: Source,
    options: dict[str, Any],
    max_steps: int | None,
    reading: ReadOptions,
    memory_map: bool | None,
) -> Store:
    """`options` are the fields of `BufferSettings` that the caller gave."""
    max_steps, max_episode_steps, env_time_limit = (
        None if value is None else whole_number(name, value, 1, _buffer.MAX_STEPS)
        for name, value in (
            ("max_steps", max_steps),
            ("max_episode_steps", reading.max_episode_steps),
            ("env_time_limit", reading.env_time_limit),
        )
    )
    check_rename(rename := convert("rename", reading.rename, dict[str, Any]))
    reading = ReadOptions(max_episode_steps, env_time_limit, rename)
    known = [field.name for field in dataclasses.fields(BufferSettings)]
    if unknown := options.keys() - known:
        raise TypeError(
            f"there is no option {min(unknown)!r}, only max_steps, max_episode_steps, "
            f"env_time_limit, rename, memory_map, {', '.join(known)}"
        )
    convert("memory_map", memory_map, bool | None)
    dataclasses.replace(
        BufferSettings(1), **options
    )  # check now, or the error would blame the file
    if not isinstance(source, str | os.PathLike):
        return _fill(readers.read_object(source, reading), options, max_steps)

    path = readers.locate(source)
    try:
        if path.is_file() and storage.is_buffer_file(path):
            with path.open("rb") as file:
                return _with_episodes(storage.read(file, options, max_steps, memory_map), max_steps)
        with readers.open_dataset(path, reading) as dataset:
            return _fill(dataset, options, max_steps)
    except (FileNotFoundError, PermissionError, ImportError):
        raise
    except Exception as error:  # each format's library has its own ways to report damage
        raise ValueError(f"cannot load {Path(source)}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if type(error) in (ValueError, TooLargeError):
        return str(error)
    return f"it may be damaged or cut short ({type(error).__name__}: {error})"


def _with_episodes(store: Store, max_steps: int | None) -> Store:
    if max_steps is not None and store.core.steps() == 0:
        raise ValueError(f"its first episode is longer than max_steps={max_steps}")
    return store


def _fill(dataset: Dataset, options: dict[str, Any], max_steps: int | None) -> Store:
    try:
        return _add_blocks(dataset, options, max_steps)
    except StartOver as again:
        dataset = dataset._replace(blocks=again.blocks)
    return _add_blocks(dataset, options, max_steps)  # outside `except`, so the old store is freed


def _add_blocks(dataset: Dataset, options: dict[str, Any], max_steps: int | None) -> Store:
    room = min(dataset.steps, max_steps or dataset.steps)
    settings = dataclasses.replace(
        BufferSettings(max(room, 1), discrete=dataset.discrete), **options
    )
    store, episodes, steps = None, 0, 0
    # True while the actions could be discrete ones that were saved as floats.
    whole_actions = settings.discrete is None
    for block in dataset.blocks:
        if store is None:
            layout = settings.layout_of(block)
            advice = ". Pass max_steps to read only its first episodes"
            check_fits_in_memory("it", room * layout.step_bytes, advice)
            store = Store(settings, layout, dataset.environment)
            whole_actions &= layout.action_size == 1 and not layout.discrete
        kept = count_within(block.lengths, room - steps)
        packed = store.pack(block).head(kept)
        episodes, steps = episodes + kept, steps + len(packed.rewards)
        storage.check_room(settings, episodes, steps)
        store.core.add(packed, block.first_number)
        if whole_actions:
            whole_actions = bool((packed.actions == np.abs(packed.actions).round()).all())
        if kept < len(block.lengths):
            break
    if store is None:
        raise ValueError("it holds no steps")
    _with_episodes(store, max_steps)
    if whole_actions:
        raise ValueError(
            "actions are floats, but in every episode whole numbers, so they could be discrete "
            "or continuous. Pass discrete=True or discrete=False"
        )
    return store
