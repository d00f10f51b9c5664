"""Puts a table's rows in the order of time, by its episode, step and time columns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastdt.data.arrays import Array
from fastdt.data.readers.flags import of_next_row
from fastdt.data.readers.frame_cells import Cells
from fastdt.data.readers.frame_columns import Columns
from fastdt.data.readers.ordering import ends_of_runs, order_by_ids


class Order(NamedTuple):
    rows: Array | None  # [rows], or None if they are in order
    is_last: Array  # [rows], in that order: where these columns or the files show an episode's end
    split_by: str = ""  # what shows it, if anything does

    def take(self, values: Array) -> Array:
        return values if self.rows is None else values[self.rows]


def order_rows(cells: Cells, columns: Columns, flagged: Array) -> Order:
    """`flagged` masks the rows that have an end flag, or only a final observation."""
    step, time = _clock(cells, columns, "step"), _clock(cells, columns, "time")
    if "episode_ids" in columns:
        order = _by_episode(cells, columns, flagged, step, time)
    else:
        is_last = np.zeros(len(flagged), bool)
        is_last[cells.lengths.cumsum() - 1] = True
        order = Order(None, is_last, "a file an episode" * cells.is_folder)
        if "env_ids" in columns:  # Their rows are put together later, like those of flat arrays.
            return order
        if step and (restarts := step.restarts() & ~is_last).any():
            order = Order(None, is_last | restarts, f"restarts of the column {step.name!r}")
    if step and order.split_by:
        step.check_counts(cells, order)
    elif clock := step or time or _clock(cells, columns, "index"):
        may_restart = order.take(flagged)
        if not order.split_by:
            may_restart = may_restart | clock.restarts()
        clock.check_rises(cells, order.rows, order.is_last | may_restart)
    return order


def without_final_rows(
    order: Order, is_final: Array, flagged: Array, locate: Callable[[int], str]
) -> tuple[Order, Array]:
    """The order of the steps alone, and [steps]: the final row that follows each, or -1."""
    rows = order.take(np.arange(len(is_final)))
    is_final, flagged, is_last = is_final[rows], flagged[rows], order.is_last
    # An action could also be missing by mistake, so something else must show that an episode ends.
    if not order.split_by and not (flagged & ~is_final & ~of_next_row(is_final))[:-1].any():
        is_last = is_last | (is_final & (flagged | np.roll(flagged, 1)))
    if (stray := is_final & ~is_last).any():
        raise ValueError(f"{locate(rows[stray.argmax()])} has no action, but its episode goes on")
    if is_final.all():
        raise ValueError("no row has an action")
    has_final = of_next_row(is_final) & ~is_last
    finals = np.where(has_final, np.roll(rows, -1), -1)[~is_final]
    return Order(rows[~is_final], (is_last | has_final)[~is_final], order.split_by), finals


class _Clock(NamedTuple):
    """A step, time or index column, which shows the order of the rows."""

    name: str
    values: Array  # [rows]

    def restarts(self) -> Array:
        """Where the next row falls back to the lowest value."""
        at_lowest = self.values == self.values.min()
        return np.append(at_lowest[1:] & ~at_lowest[:-1], False)

    def miscounts(self, rows: Array | None, is_last: Array) -> Array:
        """Where the next row of an episode is not one stride further."""
        strides, inner = np.diff(self.values if rows is None else self.values[rows]), ~is_last[:-1]
        if not (wrong := inner & (strides != 1)).any():
            return wrong
        forward = strides[inner & (strides > 0)]
        return inner & (strides != (forward.min() if len(forward) else 1))

    def check_counts(self, cells: Cells, order: Order) -> None:
        wrong = self.miscounts(order.rows, order.is_last)
        self._refuse(cells, order.rows, wrong, "rows are missing, repeated or out of order")

    def check_rises(self, cells: Cells, rows: Array | None, is_last: Array) -> None:
        falls = np.diff(self.values if rows is None else self.values[rows]) < 0
        self._refuse(cells, rows, falls & ~is_last[:-1], "the rows are out of order")

    def _refuse(self, cells: Cells, rows: Array | None, wrong: Array, cause: str) -> None:
        if wrong.any():
            pair = wrong.argmax() + np.arange(2)
            before, row = pair if rows is None else rows[pair]
            raise ValueError(
                f"{cells.locate(self.name, row)} is {self.values[row]}, after "
                f"{self.values[before]} in the same episode, so {cause}. If that column does not "
                f"show their order, pass rename={{{self.name!r}: None}}"
            )


def _clock(cells: Cells, columns: Columns, role: str) -> _Clock | None:
    if role not in columns or not cells.is_numeric(name := columns[role][0]):
        return None
    values = cells.labels(name)
    return _Clock(name, values if values.dtype.kind == "f" else values.astype(np.int64, copy=False))


def _by_episode(
    cells: Cells, columns: Columns, flagged: Array, step: _Clock | None, time: _Clock | None
) -> Order:
    (name,) = columns["episode_ids"]
    keys, split_by = _episode_keys(cells, columns), f"the column {name!r}"
    is_last = ends_of_runs(keys)
    firsts = np.flatnonzero(np.roll(is_last, 1))
    distinct, earliest = np.unique(keys[firsts], return_index=True)
    recur = len(distinct) < len(firsts)
    if step:
        # Numbers recur in joined files too, but there each run of rows begins at the first step.
        are_whole = not recur or (step.values[firsts] == step.values.min()).all()
        if are_whole and not step.miscounts(None, is_last).any():
            return Order(None, is_last, split_by)
        rows = np.lexsort((step.values, keys))
        return Order(rows, ends_of_runs(keys[rows]), f"{split_by}, in the order of {step.name!r}")
    if not recur:
        return Order(None, is_last, split_by)
    try:
        return Order(*order_by_ids({"episode_ids": keys}, flagged, has_next=False), split_by)
    except ValueError:
        if not (time or "next_observations" in columns):  # either would reveal a wrong order
            raise ValueError(
                f"{cells.locate(name, np.delete(firsts, earliest)[0])} returns to an earlier "
                "episode, so the rows could be interleaved or shuffled. Add a column named step "
                "that counts each episode's rows"
            ) from None
    rows = np.argsort(keys, kind="stable")
    return Order(rows, ends_of_runs(keys[rows]), split_by)


def _episode_keys(cells: Cells, columns: Columns) -> Array:
    """[rows]: a number for each episode, also if environments or files each count their own."""
    keys = cells.labels(columns["episode_ids"][0])
    owners = [cells.labels(name) for name in columns.get("env_ids", ())]
    first_keys = keys[cells.lengths.cumsum() - cells.lengths]
    if len(first_keys) > 1 and (first_keys == first_keys[0]).all():
        owners.append(np.arange(len(first_keys)).repeat(cells.lengths))
    for owner in owners:
        keys, owner = (np.unique(each, return_inverse=True)[1] for each in (keys, owner))
        keys = owner * len(keys) + keys
    return keys
