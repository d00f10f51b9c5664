"""Reads a flat table, which holds a whole dataset with a row for each step, as in D4RL."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array, Parts, as_column, holds_objects, part_name, take_rows
from fastdt.data.episodes import EpisodeBlock
from fastdt.data.readers.columns import FlatTable
from fastdt.data.readers.names import END_FLAGS, IDS, find_names
from fastdt.data.readers.ordering import differing_rows
from fastdt.data.readers.rows import reordered, reordered_parts
from fastdt.data.readers.splitting import Split, split_table
from fastdt.data.readers.tables import Dataset, ReadOptions, StartOver, read_episode_list
from fastdt.data.store import block_ranges


def read_table(source: Mapping[str, Any], options: ReadOptions) -> Dataset:
    names = find_names(source, options.rename)
    columns = {role: source[name] for role, name in names.items()}
    if _has_episode_rows(columns):
        named = {names[role]: column for role, column in columns.items() if role not in IDS}
        count = len(columns["rewards"])
        tables = [
            {name: _entry(name, named[name], i, count) for name in named} for i in range(count)
        ]
        return read_episode_list(tables, options.rename)

    table = FlatTable(source, names, columns)
    split, steps = split_table(table, options), table.steps
    if table.n_finals not in (0, 1, len(split.ends)):
        raise ValueError(
            f"{names['observations']} has {steps + table.n_finals} rows, but {steps} steps in "
            f"{len(split.ends)} episodes need {steps}, or one more for the last episode or for each"
        )
    return Dataset(steps, _read_blocks(table, split, options))


def _read_blocks(table: FlatTable, split: Split, options: ReadOptions) -> Iterator[EpisodeBlock]:
    all_lengths = np.diff(split.ends, prepend=0)
    all_observations = reordered_parts(table.observations, split.order)
    following = reordered_parts(table.next_observations or {}, split.order)
    actions, rewards = reordered(table.actions, split.order), reordered(table.rewards, split.order)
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
                    raise StartOver(_read_blocks(table, split, options))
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
            rewards=as_column(table.names["rewards"], rewards[rows]),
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


def _has_episode_rows(columns: dict[str, Any]) -> bool:
    """Whether each column holds a row for each episode rather than for each step."""
    rewards = columns["rewards"]
    if holds_objects(rewards):
        return any(np.size(row) > 1 for row in rewards if holds_objects(row) or np.ndim(row))
    shape: tuple[int, ...] = getattr(rewards, "shape", None) or ()
    if len(shape) < 2 or shape[1] == 1:
        return False
    check_fits_in_memory("rewards", 16 * shape[0] * shape[1])
    ends = np.zeros(shape[:2], bool)
    for role in END_FLAGS:
        if getattr(columns.get(role), "shape", ())[:2] == shape[:2]:
            ends |= np.asarray(columns[role]).reshape(ends.shape) != 0
    has_finals = getattr(columns["observations"], "shape", ())[:2] == (shape[0], shape[1] + 1)
    if has_finals or (ends[:, -1].all() and not ends[:, :-1].any()):
        return True
    raise ValueError(
        f"rewards has shape {shape}, so its rows could be episodes or the steps of several "
        "environments. Save one row a step, or flag the end of each episode's row"
    )


def _entry(name: str, column: Any, index: int, episodes: int) -> Any:
    if isinstance(column, Mapping):
        return {key: _entry(part_name(name, key), column[key], index, episodes) for key in column}
    if len(column) != episodes:
        raise ValueError(f"{name} has {len(column)} episodes, but rewards has {episodes}")
    return column[index]
