"""Reads tables with a row a step and named columns, by turning them into flat arrays."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastdt.data.arrays import Array, check_flags
from fastdt.data.environment import Environment
from fastdt.data.episodes import EpisodeBlock
from fastdt.data.readers.evidence import episode_lengths
from fastdt.data.readers.flags import FLAG_ROLES, flagged_rows, with_dones
from fastdt.data.readers.flat import read_table
from fastdt.data.readers.frame_cells import Cells, Column, Sheet
from fastdt.data.readers.frame_columns import VECTORS, Columns, find_columns
from fastdt.data.readers.frame_order import Order, order_rows, without_final_rows
from fastdt.data.readers.names import role_of
from fastdt.data.readers.rows import LazyRows, reordered
from fastdt.data.readers.tables import Dataset, ReadOptions

_Data = dict[str, list[Column]]  # by role


def read_sheets(sheets: Sequence[Sheet], options: ReadOptions) -> Dataset:
    options.refuse("a table", but=("observations", "actions", "episode"))
    if not (filled := [sheet for sheet in sheets if len(sheet.table)]):
        raise ValueError("it holds no steps")
    cells = Cells(filled)
    columns = find_columns(cells.names, options)
    data = {
        role: [cells.numbers(name) for name in columns[role]]
        for role in (*VECTORS, "rewards", "success", *FLAG_ROLES)
        if role in columns
    }
    # A row with no action holds only the observation that its episode ended in.
    is_final = np.full(cells.lengths.sum(), "episode_ids" in columns or "env_ids" not in columns)
    for column in data["actions"]:
        is_final &= column.missing
    _check_cells(cells, columns, data, is_final)
    roles = data.keys() & {*FLAG_ROLES, "success"}
    flags = with_dones({role: _flags(cells, columns, data, role) for role in sorted(roles)})
    flagged = flagged_rows(flags, FLAG_ROLES, len(is_final))
    order, finals = order_rows(cells, columns, flagged | is_final), None
    if is_final.any():
        locate = partial(cells.locate, columns["actions"][0])
        order, finals = without_final_rows(order, is_final, flagged, locate)
        for role in flags.keys() - {"episode_starts"}:  # a final row's flags are its last step's
            flags[role][order.take(np.arange(len(is_final)))] |= (finals >= 0) & flags[role][finals]

    source = {role: reordered(_joined(data[role]), order.rows) for role in VECTORS if role in data}
    source |= {role: order.take(flag) for role, flag in flags.items()}
    if "success" not in data:
        rewards = data["rewards"][0].values if "rewards" in data else np.zeros(len(is_final), "f")
        source["rewards"] = order.take(rewards)
    source |= _signs_of_ends(cells, columns, order, order.take(flagged), options)
    success = "success" if "success" in data else None
    reading = ReadOptions(options.max_episode_steps, options.env_time_limit, {}, success=success)
    dataset = read_table(source, reading)
    blocks = dataset.blocks
    if finals is not None and "next_observations" not in data:
        blocks = _with_finals(blocks, _joined(data["observations"]), finals)
    return dataset._replace(
        blocks=blocks,
        environment=_environment(columns, data),
        split_by=order.split_by or dataset.split_by,
    )


def _check_cells(cells: Cells, columns: Columns, data: _Data, is_final: Array) -> None:
    for role, found in data.items():
        for name, (values, missing) in zip(columns[role], found, strict=True):
            if role not in VECTORS and values.ndim > 1:
                raise ValueError(f"{cells.locate(name, 0)} must be one number, not a list")
            if missing.any() and (bad := missing & (~is_final | (role == "observations"))).any():
                raise ValueError(f"{cells.locate(name, bad.argmax())} is empty, NaN or infinite")
            if (
                role == "rewards"
                and is_final.any()
                and (late := is_final & ~missing & (values != 0)).any()
            ):
                raise ValueError(
                    f"{cells.locate(name, late.argmax())} has a reward, but that row has no "
                    "action. Put each reward in the row of the action that earned it"
                )


def _flags(cells: Cells, columns: Columns, data: _Data, role: str) -> Array:
    (name,), (column,) = columns[role], data[role]
    values = np.where(column.missing, role == "not_dones", column.values)
    check_flags("a flag", values, partial(cells.locate, name))
    return values.astype(bool, copy=False)


def _signs_of_ends(
    cells: Cells, columns: Columns, order: Order, flagged: Array, options: ReadOptions
) -> dict[str, Array]:
    """The arrays besides the flags by which the steps are to be split."""
    signs = {}
    if "env_ids" in columns and "episode_ids" not in columns:
        signs["env_ids"] = cells.labels(columns["env_ids"][0])
    if order.split_by or order.is_last[:-1].any():
        if not (signs or order.is_last[:-1].any() or flagged[:-1].any()):
            signs["episode_ends"] = order.is_last  # an id that never changes would not count
        lengths = episode_lengths(order.is_last)
        signs["episode_ids"] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    elif not (columns.keys() & {*FLAG_ROLES, "next_observations"} or options.max_episode_steps):
        raise ValueError(
            "nothing marks where its episodes end. Name the column that tells them apart with "
            "episode=, or pass max_episode_steps. If a file is one episode, load its folder"
        )
    if not order.split_by:  # An end flag could hide among the other columns.
        used = {name for names in columns.values() for name in names} | options.rename.keys()
        used |= columns.keys() & {"success"}  # a column of this name would replace the chosen one
        others = (name for name in cells.names if name not in used and not role_of(name))
        signs |= {n: order.take(cells.numbers(n).values) for n in others if cells.is_numeric(n)}
    return signs


class _SideBySide(LazyRows):
    """Columns as one array of [rows, channels], which is made a block at a time."""

    def __init__(self, columns: Sequence[Array]) -> None:
        self._columns = [each.reshape(len(each), -1) for each in columns]
        dtype = np.result_type(*{each.dtype for each in columns})
        self._dtype = np.dtype(np.float32) if dtype.kind == "f" else dtype
        self.shape = len(columns[0]), sum(each.shape[1] for each in self._columns)
        self.nbytes = math.prod(self.shape) * self._dtype.itemsize

    def __getitem__(self, rows: Any) -> Array:
        with np.errstate(over="ignore"):  # the buffer refuses an infinity
            return np.hstack([each[rows] for each in self._columns], dtype=self._dtype)


def _joined(columns: list[Column]) -> Any:
    """A single column keeps its shape, which may be an image's."""
    return _SideBySide([each.values for each in columns]) if columns[1:] else columns[0].values


def _with_finals(
    blocks: Iterator[EpisodeBlock], observations: Any, finals: Array
) -> Iterator[EpisodeBlock]:
    steps = 0
    for block in blocks:
        rows = finals[steps + block.lengths.cumsum() - 1]
        steps += int(block.lengths.sum())
        yield dataclasses.replace(
            block, final_observations={"": observations[rows]}, has_final=rows >= 0
        )


def _environment(columns: Columns, data: _Data) -> Environment:
    def names(role: str) -> list[str]:
        return [
            name + "".join(f"[{i}]" for i in index)
            for name, column in zip(columns[role], data[role], strict=True)
            for index in np.ndindex(column.values.shape[1:])
        ]

    first, *others = data["observations"]
    is_vector = others or first.values.ndim <= 2
    return Environment(
        observation_names={"": names("observations")} if is_vector else {},
        action_names=tuple(names("actions")),
        has_rewards="rewards" in data or "success" in data,
    )
