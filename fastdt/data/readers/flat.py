"""One table for a whole dataset, as in D4RL: finding its episodes, and reading them in blocks."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import (
    Array,
    Parts,
    as_column,
    as_parts,
    check_flags,
    check_rows,
    count_rows,
    holds_objects,
    part_name,
)
from fastdt.data.episodes import Episodes
from fastdt.data.readers.boundaries import Evidence, any_flag, ends_of, find_ends, flags_suffice
from fastdt.data.readers.dynamics import Dynamics, count_interleaved_envs
from fastdt.data.readers.flags import (
    FLAG_ROLES,
    check_other_flags,
    is_terminated,
    other_flags,
    with_dones,
)
from fastdt.data.readers.names import END_FLAGS, IDS, MARKERS, find_names
from fastdt.data.readers.ordering import (
    Order,
    check_few_jumps,
    concatenated_ranges,
    differing_rows,
    find_jumps,
    order_by_ids,
    order_by_outcomes,
)
from fastdt.data.readers.rows import ReorderedRows, as_rows
from fastdt.data.readers.tables import Dataset, ReadOptions, StartOver, read_episode_list
from fastdt.data.store import block_ranges

_GYM_TIME_LIMIT, _ATARI_TIME_LIMIT = 1000, 27_000


def read_table(table: Mapping[str, Any], options: ReadOptions) -> Dataset:
    names = find_names(table, options.rename)
    columns = {role: table[name] for role, name in names.items()}
    if _has_episode_rows(columns):
        named, count = (
            {names[role]: column for role, column in columns.items() if role not in IDS},
            len(columns["rewards"]),
        )
        return read_episode_list(
            [{name: _entry(name, named[name], i, count) for name in named} for i in range(count)],
            options.rename,
        )
    flat = _FlatTable(table, names, columns, options)
    return Dataset(flat.steps, flat.blocks())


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


class _FlatTable:
    """Checks a table's shapes and finds its episodes, but reads their steps only in `blocks`."""

    def __init__(
        self,
        table: Mapping[str, Any],
        names: dict[str, str],
        columns: dict[str, Any],
        options: ReadOptions,
    ) -> None:
        self.table, self.names, self.columns, self.options = table, names, columns, options
        self.rewards = as_rows(names["rewards"], columns["rewards"])
        self.steps = count_rows(names["rewards"], self.rewards)
        if self.steps == 0:
            raise ValueError("it holds no steps")
        check_fits_in_memory(f"its {self.steps:,} steps", 16 * self.steps)
        self.actions = self._column("actions")
        self.observations = as_parts(names["observations"], columns["observations"], as_rows)
        self.observation_rows = self._count_observations()
        self.next_observations = self._next_observations()

        self.order: Array | None = None  # of the rows, if they are not read as they lie
        self._find_episodes(trust_flags=True)
        self._check_other_flags()
        episodes, extra = len(self.ends), self.observation_rows - self.steps
        if extra not in (0, 1, episodes):
            raise ValueError(
                f"{names['observations']} has {self.observation_rows} rows, but {self.steps} steps "
                f"in {episodes} episodes need {self.steps}, or one more for the last episode or "
                "for each"
            )
        self.finals_inline = extra == episodes

    def blocks(self) -> Iterator[Episodes]:
        all_lengths = np.diff(self.ends, prepend=0)
        states, outcomes, actions, rewards = (
            _reordered(parts, self.order)
            for parts in (
                self.observations,
                self.next_observations or {},
                {"": self.actions},
                {"": self.rewards},
            )
        )
        row_bytes = sum(part.nbytes for part in self.observations.values()) // self.observation_rows
        for first, stop in block_ranges(all_lengths, row_bytes):
            ends, lengths = self.ends[first:stop], all_lengths[first:stop]
            start, end = int(ends[0] - lengths[0]), int(ends[-1])
            has_final = np.ones(stop - first, bool)
            finals: Parts | None = None
            if self.finals_inline:
                rows = _slice(self.observations, start + first, end + stop)
                is_final = np.zeros(end + stop - start - first, bool)
                is_final[(lengths + 1).cumsum() - 1] = True
                observations = {key: part[~is_final] for key, part in rows.items()}
                finals = {key: part[is_final] for key, part in rows.items()}
            else:
                observations = _slice(states, start, end)
                if self.unchecked:
                    following = _slice(outcomes, start, end)
                    if _jumps_inside(observations, following, ends - start):
                        self._find_episodes(trust_flags=False)
                        raise StartOver(self.blocks())
                    finals = {k: p[ends - start - 1] for k, p in following.items()}
                    del following  # before the next block is read
                elif outcomes:
                    finals = {k: p[ends - 1] for k, p in outcomes.items()}
                else:
                    has_final = (ends == self.steps) & (self.observation_rows > self.steps)
                    if has_final.any():
                        finals = {k: p[ends] for k, p in self.observations.items()}
            yield Episodes(
                observations=observations,
                final_observations=finals,
                has_final=has_final,
                actions=actions[""][start:end],
                rewards=as_column(self.names["rewards"], rewards[""][start:end]),
                lengths=lengths,
                terminated=self.terminated[first:stop],
                first_number=first,
            )

    def _column(self, role: str) -> Any:
        rows = as_rows(self.names[role], self.columns[role])
        check_rows(self.names[role], rows, self.steps, self.names["rewards"])
        return rows

    def _flag_column(self, role: str) -> Array:
        """`episode_ends` may also list the number of rows up to each episode's end."""
        name = self.names[role]
        if role == "episode_ends":
            rows = as_rows(name, self.columns[role])
            if len(rows.shape) == 1 and 0 < len(rows) < self.steps:
                ends = np.asarray(rows)
                is_whole = ends.dtype.kind in "iu" and ends[0] > 0 and ends[-1] == self.steps
                if is_whole and (ends[1:] > ends[:-1]).all():
                    return np.isin(np.arange(1, self.steps + 1), ends)
        return as_column(name, self._column(role))

    def _count_observations(self) -> int:
        name = self.names["observations"]
        first_key, first = next(iter(self.observations.items()))
        rows = count_rows(part_name(name, first_key), first)
        for key, part in self.observations.items():
            check_rows(part_name(name, key), part, rows, part_name(name, first_key))
        check_rows(name, first, max(rows, self.steps), self.names["rewards"])
        return rows

    def _next_observations(self) -> Parts | None:
        if "next_observations" not in self.names or self.observation_rows > self.steps:
            return None
        name, other = self.names["next_observations"], self.names["observations"]
        parts = as_parts(name, self.columns["next_observations"], as_rows)
        if parts.keys() != self.observations.keys():
            raise ValueError(f"{name} does not have the keys of {other}")
        for key, part in parts.items():
            if part.shape != self.observations[key].shape:
                raise ValueError(
                    f"{part_name(name, key)} has shape {part.shape}, "
                    f"but {part_name(other, key)} {self.observations[key].shape}"
                )
        return parts

    def _find_episodes(self, trust_flags: bool) -> None:
        """Sets `order`, `ends`, `terminated` and `unchecked`."""
        names, options, steps = self.names, self.options, self.steps
        roles = [role for role in FLAG_ROLES if role in names]
        numbers = {role: self._flag_column(role) for role in roles}
        flags = with_dones({role: values == np.True_ for role, values in numbers.items()})
        ids, flagged = self._ids(), any_flag(flags, (*END_FLAGS, "episode_ends"), steps)
        # In the usual case `blocks` compares the outcomes, which saves a pass over the file.
        self.unchecked = (
            trust_flags
            and self.next_observations is not None
            and not (ids or options.max_episode_steps)
            and flags_suffice(flags, flagged)
        )
        if self.unchecked:
            self.order, self.ends = None, ends_of(flagged)
            self.terminated = is_terminated({r: flag[self.ends - 1] for r, flag in flags.items()})
        else:
            self._weigh_evidence(flags, flagged, ids)

        def locate(row: int) -> str:
            place = row if self.order is None else np.flatnonzero(self.order == row)[0]
            return f"row {row}, in episode {self.ends.searchsorted(place, side='right')}"

        for role, values in numbers.items():
            check_flags(names[role], values, locate)

    def _weigh_evidence(
        self, flags: dict[str, Array], flagged: Array, ids: dict[str, Array]
    ) -> None:
        options, steps = self.options, self.steps
        order, id_changes, chained = self._find_order(flagged, ids)
        observations, actions = _reordered(self.observations, order), self.actions
        if order is not None:
            flags = {role: flag[order] for role, flag in flags.items()}
            actions = ReorderedRows(actions, order)
        if self.observation_rows > steps + 1:  # then their rows are not the steps' rows
            observations = {}
        images = any(len(p.shape) > 2 and p.shape[-2] > 1 for p in self.observations.values())
        dynamics = partial(Dynamics, observations, actions)
        usual_limit = _ATARI_TIME_LIMIT if images else _GYM_TIME_LIMIT
        limits = options.max_episode_steps, options.env_time_limit, usual_limit
        has_episode_ids = "episode_ids" in ids and bool(id_changes[:-1].any())
        ends, limit = find_ends(
            Evidence(flags, id_changes, has_episode_ids, chained, dynamics, *limits)
        )
        lengths = np.diff(ends, prepend=0)
        last_flags = {role: flag[ends - 1] for role, flag in flags.items()}
        terminated = np.broadcast_to(is_terminated(last_flags, lengths == limit), ends.shape)
        if order is not None:  # the episodes go in the order in which they began
            ranks = np.argsort(order[ends - lengths])
            order = order[concatenated_ranges((ends - lengths)[ranks], lengths[ranks])]
            ends, terminated = lengths[ranks].cumsum(), terminated[ranks]
        self.order, self.ends, self.terminated = order, ends, terminated

    def _ids(self) -> dict[str, Array]:
        """Those with a value a row. Other arrays may have the same names."""
        ids = {}
        for role in IDS:
            if role in self.names and not isinstance(self.columns[role], Mapping):
                rows = as_rows(self.names[role], self.columns[role])
                if rows.shape in ((self.steps,), (self.steps, 1)):
                    ids[role] = np.asarray(rows).ravel()
        return ids

    def _find_order(
        self, flagged: Array, ids: dict[str, Array]
    ) -> tuple[Array | None, Array, Order | None]:
        """The order of the rows, and in that order where the ids change and the outcomes jump."""
        observations, outcomes, steps = self.observations, self.next_observations, self.steps
        order, id_changes = None, np.zeros(steps, bool)
        if ids:
            order, id_changes, _ = order_by_ids(ids, flagged, outcomes is not None)
        if order is not None and self.observation_rows > steps:
            raise ValueError("its rows are interleaved, so it needs one observation for each")
        has_no_hint = outcomes is None and not ids and self.observation_rows == steps
        if has_no_hint and (lag := count_interleaved_envs(observations, flagged)):
            raise ValueError(
                f"each observation is far from the next row's but close to the one {lag} rows "
                "later, so several environments seem to have written in turns. Add "
                "next_observations, or an array of env_ids (all 0 if there was only one)"
            )
        if outcomes is None:
            return order, id_changes, None
        if id_changes.any():
            jumps = find_jumps(_reordered(observations, order), _reordered(outcomes, order), steps)
            check_few_jumps(jumps & ~id_changes, flagged if order is None else flagged[order])
            return order, id_changes, Order(order, jumps)
        limit = self.options.max_episode_steps or self.options.env_time_limit
        chained = order_by_outcomes(observations, outcomes, flagged, limit)
        return chained.rows, id_changes, chained

    def _check_other_flags(self) -> None:
        names, roles = self.names, self.names.keys()
        # If ends of both kinds are accounted for, an array needs a telling name to be doubted.
        is_complete = roles & {*MARKERS, "next_observations"} or (
            "timeouts" in roles and roles & {"terminals", "dones"}
        )
        others = list(
            other_flags(self.table, names, self.options.rename, self.steps, not is_complete)
        )
        if not others:
            return
        if self.unchecked:  # a jump may yet explain such a flag
            self._find_episodes(trust_flags=False)
        rows = np.arange(self.steps) if self.order is None else self.order
        is_last = np.zeros(self.steps, bool)
        is_last[self.ends - 1] = True
        ordered = ((name, marked[rows]) for name, marked in others)
        check_other_flags(ordered, is_last, lambda place: f"row {rows[place]}")


def _jumps_inside(observations: Parts, outcomes: Parts, ends: Array) -> bool:
    """Whether any row but an episode's last is not followed by its outcome."""
    return any(
        differing_rows(outcomes[key][:-1], part[1:], skipped=ends[:-1] - 1).any()
        for key, part in observations.items()
    )


def _reordered(parts: Parts, order: Array | None) -> dict[str, Any]:
    return {key: p if order is None else ReorderedRows(p, order) for key, p in parts.items()}


def _slice(parts: Parts, start: int, stop: int) -> Parts:
    return {key: part[start:stop] for key, part in parts.items()}
