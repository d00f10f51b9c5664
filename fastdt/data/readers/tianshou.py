"""Tianshou's replay buffers, given as the attributes that a pickle or `save_hdf5` stores.

A buffer is a ring of steps, whose arrays are in `_meta`. A vector buffer has a ring for each
environment, and they lie end to end in the same arrays.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array, as_flags, check_rows
from fastdt.data.readers.columns import FlatTable
from fastdt.data.readers.evidence import episode_ends
from fastdt.data.readers.flags import is_terminated
from fastdt.data.readers.flat import open_table, read_split
from fastdt.data.readers.names import END_FLAGS
from fastdt.data.readers.ordering import check_few_jumps, find_jumps
from fastdt.data.readers.rows import reordered_parts
from fastdt.data.readers.splitting import Split
from fastdt.data.readers.tables import Dataset, ReadOptions

RING_FIELDS = ("_offset", "_lengths", "last_index", "_size", "_index", "_insertion_idx")
_TIME_OUT = "TimeLimit.truncated"  # in `info`, before Gym told the two kinds of end apart


def recognises(attributes: Container[str]) -> bool:
    return "_meta" in attributes and "maxsize" in attributes


def read(buffer: Mapping[str, Any], options: ReadOptions) -> Dataset:
    steps = buffer["_meta"]
    # What a buffer does not store is an empty dict.
    arrays = {name: x for name, x in steps.items() if not isinstance(x, Mapping) or len(x)}
    if not arrays:
        raise ValueError("it holds no steps")
    depth = int(buffer.get("stack_num", 1)) if buffer.get("_save_only_last_obs") else 1
    if depth > 1:  # `obs_next` then holds single frames, not stacks
        arrays.pop("obs_next", None)
    options = options._replace(rename={"obs_next": "next_observations", **options.rename})
    table = open_table(arrays, options)

    rings = [rows for rows in _rings(buffer, table.steps) if len(rows)]
    if not rings:
        raise ValueError("it holds no steps")
    order, flags = np.concatenate(rings), _flags(table)
    is_last = np.zeros(len(order), bool)
    is_last[np.cumsum([len(rows) for rows in rings]) - 1] = True
    for flag in flags.values():
        is_last |= flag[order]
    if table.next_observations is not None:  # a collector that is reset sets no flag
        both = (reordered_parts(x, order) for x in (table.observations, table.next_observations))
        jumps = find_jumps(next(both), next(both), len(order))
        check_few_jumps(jumps, is_last)
        is_last |= jumps
    ends = episode_ends(is_last)
    if depth > 1:
        table.observations = reordered_parts(table.observations, _stacks(order, ends, depth, table))
    last_flags = {role: flag[order[ends - 1]] for role, flag in flags.items()}
    terminated = is_terminated(last_flags, np.diff(ends, prepend=0) == options.time_limit)
    by = "done" + f", in each of {len(rings)} environments" * (len(rings) > 1)
    return read_split(table, Split(order, ends, terminated, by), options)


def _rings(buffer: Mapping[str, Any], capacity: int) -> Iterator[Array]:
    """The rows of each ring, oldest first."""
    if "_offset" in buffer:
        offsets, sizes = np.asarray(buffer["_offset"]), np.asarray(buffer["_lengths"])
        cursors = np.asarray(buffer["last_index"]) + 1 - offsets
    else:
        offsets, sizes = np.array([0]), np.array([buffer["_size"]])
        cursors = np.array([buffer["_index" if "_index" in buffer else "_insertion_idx"]])
    limits = [*offsets[1:], capacity]
    for offset, size, cursor, limit in zip(offsets, sizes, cursors, limits, strict=True):
        if not 0 <= offset <= limit <= capacity or not 0 <= size <= limit - offset:
            raise ValueError(f"its {size} steps from row {offset} do not fit in {capacity} rows")
        yield np.roll(np.arange(offset, offset + size), -cursor)


def _flags(table: FlatTable) -> dict[str, Array]:
    roles = table.names.keys() & END_FLAGS
    flags = {role: as_flags(table.names[role], table.flag_column(role)) for role in roles}
    if not flags:
        raise ValueError("it has no `done`, so nothing marks where its episodes end")
    if "timeouts" not in flags and _TIME_OUT in (info := table.source.get("info", {})):
        flags["timeouts"] = as_flags(_TIME_OUT, info[_TIME_OUT])
        check_rows(_TIME_OUT, flags["timeouts"], table.steps)
    return flags


def _stacks(order: Array, ends: Array, depth: int, table: FlatTable) -> Array:
    """[rows, depth]: the rows of each step's frames. An episode's first frame pads its stacks."""
    check_fits_in_memory("its stacks", 32 * table.steps * depth)
    lengths = np.diff(ends, prepend=0)
    places = np.arange(len(order))[:, None] + np.arange(1 - depth, 1)
    stacks = np.zeros((table.steps, depth), int)
    stacks[order] = order[np.maximum(places, np.repeat(ends - lengths, lengths)[:, None])]
    return stacks
