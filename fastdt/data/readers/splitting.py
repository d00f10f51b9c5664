"""Splits a flat table into episodes: first it puts the rows in order, then it finds the ends."""

from typing import NamedTuple

import numpy as np

from fastdt.data.arrays import Array, check_flags
from fastdt.data.readers.boundaries import find_ends, flags_suffice
from fastdt.data.readers.columns import FlatTable
from fastdt.data.readers.dynamics import count_interleaved_envs
from fastdt.data.readers.evidence import Evidence, episode_ends
from fastdt.data.readers.flags import (
    FLAG_ROLES,
    check_unknown_flags,
    flagged_rows,
    has_terminals,
    is_terminated,
    unknown_flags,
    with_dones,
)
from fastdt.data.readers.names import END_FLAGS, MARKERS
from fastdt.data.readers.ordering import (
    RowOrder,
    check_few_jumps,
    concatenated_ranges,
    find_jumps,
    order_by_ids,
    order_by_next_observations,
)
from fastdt.data.readers.rows import reordered, reordered_parts
from fastdt.data.readers.tables import ReadOptions

_GYM_TIME_LIMIT, _ATARI_TIME_LIMIT = 1000, 27_000


class Split(NamedTuple):
    order: Array | None  # [steps]: the rows to read in turn, or None if they are in order
    ends: Array  # [episodes]: the place in that order after each episode's last row
    terminated: Array  # [episodes]
    by: str  # see `Dataset.split_by`
    jumps_unchecked: bool = False  # if so, the reader must look for jumps inside episodes


def split_table(table: FlatTable, options: ReadOptions, trust_flags: bool = True) -> Split:
    """With `trust_flags`, flags that leave no doubt decide, which saves a pass over the file."""
    numbers = {role: table.flag_column(role) for role in FLAG_ROLES if role in table.names}
    flags = with_dones({role: values == np.True_ for role, values in numbers.items()})
    ids, flagged = table.ids(), flagged_rows(flags, (*END_FLAGS, "episode_ends"), table.steps)
    # If both kinds of end are accounted for, another array counts as a flag only by its name.
    roles = table.names.keys()
    is_complete = roles & {*MARKERS, "next_observations"} or (
        "timeouts" in roles and has_terminals(table.names)
    )
    unknown = list(
        unknown_flags(table.source, table.names, options.rename, table.steps, not is_complete)
    )
    if (
        trust_flags
        and table.next_observations is not None
        and not (ids or unknown or options.max_episode_steps)
        and flags_suffice(flags, flagged)
    ):
        ends = episode_ends(flagged)
        terminated = is_terminated({role: flag[ends - 1] for role, flag in flags.items()})
        by = _describe(_flag_causes(table, flags), ends)
        split = Split(None, ends, terminated, by, jumps_unchecked=True)
    else:
        split = _split_by_evidence(table, options, flags, flagged, ids)

    def locate(row: int) -> str:
        place = row if split.order is None else np.flatnonzero(split.order == row)[0]
        return f"row {row}, in episode {split.ends.searchsorted(place, side='right')}"

    for role, values in numbers.items():
        check_flags(table.names[role], values, locate)
    if unknown:
        rows = np.arange(table.steps) if split.order is None else split.order
        is_last = np.zeros(table.steps, bool)
        is_last[split.ends - 1] = True
        ordered = ((name, marked[rows]) for name, marked in unknown)
        check_unknown_flags(ordered, is_last, lambda place: f"row {rows[place]}")
    return split


def _split_by_evidence(
    table: FlatTable,
    options: ReadOptions,
    flags: dict[str, Array],
    flagged: Array,
    ids: dict[str, Array],
) -> Split:
    (order, jumps, reaches_start), id_changes = _find_order(table, options, flagged, ids)
    flags = {role: flag if order is None else flag[order] for role, flag in flags.items()}
    has_images = any(len(p.shape) > 2 and p.shape[-2] > 1 for p in table.observations.values())
    evidence = Evidence(
        # With final observations between them, the rows would not line up with the steps.
        observations={} if table.n_finals > 1 else reordered_parts(table.observations, order),
        actions=reordered(table.actions, order),
        flags=flags,
        id_changes=id_changes,
        has_episode_ids="episode_ids" in ids and bool(id_changes[:-1].any()),
        jumps=jumps,
        reaches_start=reaches_start,
        options=options,
        usual_limit=_ATARI_TIME_LIMIT if has_images else _GYM_TIME_LIMIT,
    )
    ends, limit = find_ends(evidence)
    lengths = np.diff(ends, prepend=0)
    last_flags = {role: flag[ends - 1] for role, flag in flags.items()}
    terminated = np.broadcast_to(is_terminated(last_flags, lengths == limit), ends.shape)
    causes = {" and ".join(table.names[role] for role in ids): id_changes}
    causes |= _flag_causes(table, flags)
    if jumps is not None:
        causes[f"jumps in {table.names['next_observations']}"] = jumps
    by = _describe(causes, ends, limit)
    if order is None:
        return Split(None, ends, terminated, by)
    ranks = np.argsort(order[ends - lengths])  # episodes go in the order in which they began
    order = order[concatenated_ranges((ends - lengths)[ranks], lengths[ranks])]
    by += ", with interleaved rows put in order"
    return Split(order, lengths[ranks].cumsum(), terminated[ranks], by)


def _flag_causes(table: FlatTable, flags: dict[str, Array]) -> dict[str, Array]:
    """The rows that each flag marks as last, by the table's name for it. Markers come first."""
    return {
        table.names.get(role) or table.names["not_dones"]: flagged_rows(flags, (role,), table.steps)
        for role in (*MARKERS, *END_FLAGS)
        if role in flags
    }


def _describe(causes: dict[str, Array], ends: Array, limit: int | None = None) -> str:
    """Names each of the masks that explains an end which those before it do not."""
    rows, used = ends[:-1] - 1, []
    for name, is_last in causes.items():
        if is_last[rows].any():
            rows = rows[~is_last[rows]]
            used.append(name)
    if len(rows):
        used.append(f"a time limit of {limit:,} steps" if limit else "resets in the observations")
    return " and ".join(used) or "nothing: it is one episode"


def _find_order(
    table: FlatTable, options: ReadOptions, flagged: Array, ids: dict[str, Array]
) -> tuple[RowOrder, Array]:
    """Orders the rows by their ids, or else their observations. Also returns where ids change."""
    observations, following = table.observations, table.next_observations
    order, id_changes = order_by_ids(ids, flagged, following is not None)
    if order is not None and table.n_finals:
        raise ValueError("its rows are interleaved, so it needs one observation for each")
    if following is None:
        if not (ids or table.n_finals) and (n := count_interleaved_envs(observations, flagged)):
            raise ValueError(
                f"each observation is far from the next row's but close to the one {n} rows "
                "later, so several environments seem to have written in turns. Add "
                "next_observations, or an array of env_ids (all 0 if there was only one)"
            )
        return RowOrder(order, None), id_changes
    if not id_changes.any():
        limit = options.time_limit
        return order_by_next_observations(observations, following, flagged, limit), id_changes
    observations, following = (reordered_parts(parts, order) for parts in (observations, following))
    jumps = find_jumps(observations, following, table.steps)
    check_few_jumps(jumps & ~id_changes, flagged if order is None else flagged[order])
    return RowOrder(order, jumps), id_changes
