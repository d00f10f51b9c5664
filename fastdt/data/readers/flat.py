"""Reads a flat table, which holds a whole dataset with a row for each step, as in D4RL."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array, Parts, holds_objects, part_name, take_rows
from fastdt.data.environment import Environment
from fastdt.data.episodes import EpisodeBlock
from fastdt.data.readers.columns import FlatTable
from fastdt.data.readers.names import END_FLAGS, IDS
from fastdt.data.readers.ordering import differing_rows
from fastdt.data.readers.rewards import step_rewards
from fastdt.data.readers.rows import reordered, reordered_parts
from fastdt.data.readers.splitting import Split, split_table
from fastdt.data.readers.tables import (
    Dataset,
    ReadOptions,
    StartOver,
    find_array,
    find_roles,
    has_rewards,
    read_episode_list,
)
from fastdt.data.store import block_ranges


def read_table(source: Mapping[str, Any], options: ReadOptions) -> Dataset:
    names = find_roles(source, options)
    columns = {role: find_array(source, name) for role, name in names.items()}
    if count := _count_episode_rows(names, columns):
        named = {names[role]: column for role, column in columns.items() if role not in IDS}
        if not has_rewards(source, names, options.rename, count):
            # Only an episode's own row shows whether an unknown array has one number a step.
            unknown = ((name, source[name]) for name in source if name not in names.values())
            named |= {name: x for name, x in unknown if _count_entries(x) == count}
        tables = [
            {name: _entry(name, named[name], i, count) for name in named} for i in range(count)
        ]
        return read_episode_list(tables, options)

    table = FlatTable(source, names, columns)
    return read_split(table, split_table(table, options), options)


def open_table(source: Mapping[str, Any], options: ReadOptions) -> FlatTable:
    """For a format whose rows are known to be steps."""
    names = find_roles(source, options)
    return FlatTable(
        source, names, {role: find_array(source, name) for role, name in names.items()}
    )


def read_split(table: FlatTable, split: Split, options: ReadOptions) -> Dataset:
    names, steps = table.names, int(split.ends[-1])
    environment = Environment(
        has_rewards=has_rewards(table.source, names, options.rename, table.steps)
    )
    if table.n_finals not in (0, 1, len(split.ends)):
        raise ValueError(
            f"{names['observations']} has {steps + table.n_finals} rows, but {steps} steps in "
            f"{len(split.ends)} episodes need {steps}, or one more for the last episode or for each"
        )
    return Dataset(steps, _read_blocks(table, split, options), None, environment, split.by)


def _read_blocks(table: FlatTable, split: Split, options: ReadOptions) -> Iterator[EpisodeBlock]:
    all_lengths = np.diff(split.ends, prepend=0)
    all_observations = reordered_parts(table.observations, split.order)
    following = reordered_parts(table.next_observations or {}, split.order)
    actions = reordered(table.actions, split.order)
    outcomes = reordered_parts(table.outcomes, split.order)
    n_bytes = sum(part.nbytes for part in table.observations.values())
    for first, stop in block_ranges(all_lengths, n_bytes // (table.steps + table.n_finals)):
        ends, lengths = split.ends[first:stop], all_lengths[first:stop]
        start, end = int(ends[0] - lengths[0]), int(ends[-1])
        rows, has_final = slice(start, end), np.ones(stop - first, bool)
        finals: Parts | None
        if table.n_finals == len(split.ends):  # each episode's final observation follows its steps
            mixed = take_rows(table.observations, slice(start + first, end + stop))
            is_final = np.zeros(end + stop - start - first, bool)
            is_final[(lengths + 1).cumsum() - 1] = True
            observations, finals = take_rows(mixed, ~is_final), take_rows(mixed, is_final)
        else:
            observations = take_rows(all_observations, rows)
            if split.jumps_unchecked:
                finals = _finals_unless_jumps(
                    observations, take_rows(following, rows), ends - start
                )
                if finals is None:
                    split = split_table(table, options, trust_flags=False)
                    raise StartOver(_read_blocks(table, split, options), split.by)
            elif following:
                finals = take_rows(following, ends - 1)
            else:  # at most the last episode has a final observation
                has_final = (ends == table.steps) & (table.n_finals > 0)
                finals = take_rows(table.observations, ends) if has_final.any() else None
        yield EpisodeBlock(
            observations=observations,
            final_observations=finals,
            has_final=has_final,
            actions=actions[rows],
            rewards=step_rewards(table.names, take_rows(outcomes, rows), lengths),
            lengths=lengths,
            terminated=split.terminated[first:stop],
            first_number=first,
        )


def _finals_unless_jumps(observations: Parts, following: Parts, ends: Array) -> Parts | None:
    """Each episode's final observation, or None if `next_observations` jumps inside an episode."""
    for key, part in observations.items():
        if differing_rows(following[key][:-1], part[1:], skipped=ends[:-1] - 1).any():
            return None
    return take_rows(following, ends - 1)


def _count_episode_rows(names: dict[str, str], columns: dict[str, Any]) -> int:
    """The number of episodes if each column has a row for each, or 0 if its rows are steps."""
    # An array with one number a step shows which it is. Actions do only if they are ragged.
    guide = next(role for role in ("rewards", *END_FLAGS, "success", "actions") if role in columns)
    column = columns[guide]
    if holds_objects(column):
        sizes = (np.size(row) for row in column if holds_objects(row) or np.ndim(row))
        are_episodes = len(set(sizes)) > 1 if guide == "actions" else any(n > 1 for n in sizes)
        return len(column) * are_episodes
    shape: tuple[int, ...] = getattr(column, "shape", None) or ()
    if guide == "actions" or len(shape) < 2 or shape[1] == 1:
        return 0
    check_fits_in_memory(names[guide], 16 * shape[0] * shape[1])
    ends = np.zeros(shape[:2], bool)
    for role in END_FLAGS:
        if getattr(columns.get(role), "shape", ())[:2] == shape[:2]:
            ends |= np.asarray(columns[role]).reshape(ends.shape) != 0
    has_finals = getattr(columns["observations"], "shape", ())[:2] == (shape[0], shape[1] + 1)
    if has_finals or (ends[:, -1].all() and not ends[:, :-1].any()):
        return shape[0]
    raise ValueError(
        f"{names[guide]} has shape {shape}, so its rows could be episodes or the steps of several "
        "environments. Save one row a step, or flag the end of each episode's row"
    )


def _count_entries(column: Any) -> int:
    return len(column) if holds_objects(column) or getattr(column, "shape", None) else 0


def _entry(name: str, column: Any, index: int, episodes: int) -> Any:
    if isinstance(column, Mapping):
        return {key: _entry(part_name(name, key), column[key], index, episodes) for key in column}
    if len(column) != episodes:
        raise ValueError(f"{name} has {len(column)} episodes, but other arrays have {episodes}")
    return column[index]
