"""Restores the order of a flat table's rows, when several environments wrote in turns.

A jump is a row whose `next_observations` is not the next row's observation. A run is a series of
rows up to a jump or an end flag. Without ids, a run's successor is the run whose first
observation is its last `next_observations`.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastdt.data.arrays import Array, Parts
from fastdt.data.store import BLOCK_BYTES

_SAMPLED_ROWS = 4096
_SHUFFLED = (
    "next_observations is often not a later row of observations, so the rows are shuffled or some "
    "are missing. If they are whole and in order, leave that array out with rename"
)


class RowOrder(NamedTuple):
    rows: Array | None  # [steps]: each environment's rows together, or None if they are in order
    jumps: Array | None  # [steps], in that order. None if there are no `next_observations`
    # [steps], only if observations often repeat: the rows inside a run whose next observation is
    # also the first of some run. An episode could end there without a jump.
    reaches_start: Array | None = None


def order_by_ids(
    ids: dict[str, Array], flagged: Array, has_next: bool
) -> tuple[Array | None, Array]:
    """Returns `RowOrder.rows` and, in that order, where the next row has another id."""
    if not ids:
        return None, np.zeros(len(flagged), bool)
    if "env_ids" not in ids:  # usually each episode's rows lie together
        changes = ends_of_runs(ids["episode_ids"])
        if changes.sum() == len(np.unique(ids["episode_ids"][changes])):
            return None, changes
    rows, breaks = np.arange(len(flagged)), np.zeros(len(flagged), bool)
    if "env_ids" in ids:
        rows = np.argsort(ids["env_ids"], kind="stable")
        breaks = ends_of_runs(ids["env_ids"][rows])
    if "episode_ids" in ids:
        episodes = ids["episode_ids"][rows]
        changes = ends_of_runs(episodes)
        recur = changes.sum() > len(np.unique(episodes))
        # Numbers also recur in joined files, and when each environment counts its own episodes.
        if not recur or "env_ids" in ids or flagged[changes][:-1].all():
            breaks |= changes
        else:
            grouped = np.argsort(episodes, kind="stable")
            changes = ends_of_runs(episodes[grouped])
            if (has_next or flagged.any()) and not (flagged[grouped] & ~changes).any():
                rows, breaks = grouped, changes
            elif not has_next:
                raise ValueError(
                    "an episode's number recurs after other episodes, so its rows could be one "
                    "episode or several. Give each episode a number of its own, and an end flag"
                )
    return None if (np.diff(rows) == 1).all() else rows, breaks


def ends_of_runs(ids: Array) -> Array:
    return np.append(ids[1:] != ids[:-1], True)


def find_jumps(observations: Parts, next_observations: Parts, steps: int) -> Array:
    """A mask of the jumps. The last row has none."""
    jumps = np.zeros(steps, bool)
    for key, part in observations.items():
        for start, stop in _ranges(part, steps - 1):
            expected, actual = next_observations[key][start:stop], part[start + 1 : stop + 1]
            jumps[start:stop] |= differing_rows(expected, actual)
    return jumps


def differing_rows(expected: Array, actual: Array, skipped: Array | None = None) -> Array:
    """[rows]: where the two differ by more than rounding, except in the `skipped` rows."""
    differs, unequal = np.zeros(len(expected), bool), expected != actual
    if skipped is not None:
        unequal[skipped] = False
    if not unequal.any():
        return differs
    differs[np.flatnonzero(unequal) // expected[0:1].size] = True
    floats = [array.dtype for array in (expected, actual) if array.dtype.kind == "f"]
    if floats:
        rounding = 2 * max(float(np.finfo(dtype).eps) for dtype in [np.dtype("f"), *floats])
        with np.errstate(all="ignore"):
            a, b = expected[differs].astype(float), actual[differs].astype(float)
            close = np.abs(a - b) <= rounding * np.abs(np.nan_to_num(b)).max(axis=0)
        # A NaN observation is reported later, and must not renumber episodes.
        differs[differs] = ~(close | np.isnan(b)).reshape(len(a), -1).all(axis=1)
    return differs


def check_few_jumps(jumps: Array, flagged: Array) -> None:
    """Unmarked time-outs explain some jumps, but jumps at most rows mean shuffled data."""
    if (jumps & ~flagged).sum() > max(10, 0.4 * (~flagged).sum()):
        raise ValueError(_SHUFFLED)


def order_by_next_observations(
    observations: Parts, next_observations: Parts, flagged: Array, time_limit: int | None
) -> RowOrder:
    """Joins the runs, or refuses a table in which that could be done in several ways."""
    steps = len(flagged)
    jumps = find_jumps(observations, next_observations, steps)
    if not (jumps & ~flagged).any():
        return RowOrder(None, jumps)
    lasts = np.flatnonzero(np.append((jumps | flagged)[:-1], True))
    firsts, is_open = np.r_[0, lasts[:-1] + 1], ~flagged[lasts]  # an open run has no end flag
    lengths = lasts + 1 - firsts
    states, next_states = _hash_rows(observations, next_observations, steps)
    start_keys, end_keys = states[firsts], next_states[lasts]
    successors, is_ambiguous = _link(start_keys, end_keys, is_open)
    is_linked, is_start = successors >= 0, ~np.isin(np.arange(len(firsts)), successors)
    n_open, n_links = is_open.sum(), (is_open & is_linked).sum()

    # Equal observations prove a link only if they rarely repeat, which a grid world's do.
    moves = np.flatnonzero(states != next_states)[:_SAMPLED_ROWS]
    are_distinct = len(np.unique(states[moves])) >= 0.9 * len(moves)
    # A new episode could have taken the place of one that stood at the same observation.
    is_ambiguous |= bool(np.isin(end_keys[is_open & is_linked], start_keys[is_start]).any())
    loose = is_open & ~is_linked
    # A run that continues in an earlier row shows that the rows were shuffled.
    n_backward = np.isin(end_keys[loose], start_keys[is_start]).sum() if are_distinct else 0
    if n_backward > max(1, 0.1 * n_open):
        raise ValueError(_SHUFFLED)
    check_few_jumps(np.isin(np.arange(steps), lasts[loose]), flagged)
    if n_links and are_distinct and not is_ambiguous:
        return _chained(firsts, lengths, successors, is_start)
    # The rows may still be in order: then the open runs timed out, so they have one length, and
    # their few links are coincidences.
    cut_off = lengths[:-1][is_open[:-1]]
    is_chance = 2 * n_links < n_open and not (cut_off % cut_off.min()).any()
    if n_links and not is_chance and (cut_off != time_limit).any():
        raise ValueError(
            "its rows seem shuffled or interleaved, and observations repeat, so next_observations "
            "does not show which row follows which. Add an array of env_ids or, if the rows are "
            "in order, pass the environment's time limit as max_episode_steps"
        )
    if are_distinct:
        return RowOrder(None, jumps)
    reaches_start = np.isin(next_states, start_keys)
    reaches_start[lasts] = False
    return RowOrder(None, jumps, reaches_start)


def _link(start_keys: Array, end_keys: Array, is_open: Array) -> tuple[Array, bool]:
    """Each run's successor or -1, and whether any run could have followed several."""
    # A flagged run may have a successor too, if its flag is sticky or it ends with the reset.
    keys, counts = np.unique(start_keys, return_counts=True)
    may_lead = np.isin(end_keys, keys) & (is_open | np.isin(end_keys, keys[counts == 1]))
    runs = np.flatnonzero(may_lead | np.isin(start_keys, end_keys[may_lead]))
    successors, is_ambiguous = np.full(len(start_keys), -1), False
    waiting: dict[int, list[int]] = defaultdict(list)
    columns = (array.tolist() for array in (runs, start_keys[runs], end_keys[runs], may_lead[runs]))
    for run, start, end, leads in zip(*columns, strict=True):
        if earlier := waiting.pop(start, None):
            successors[earlier.pop()] = run
            if earlier:
                waiting[start], is_ambiguous = earlier, True
        if leads:
            waiting[end].append(run)
    return successors, is_ambiguous


def _chained(firsts: Array, lengths: Array, successors: Array, is_start: Array) -> RowOrder:
    runs, following = [], successors.tolist()
    for run in np.flatnonzero(is_start).tolist():
        while run >= 0:
            runs.append(run)
            run = following[run]
    rows = concatenated_ranges(firsts[runs], lengths[runs])
    breaks = np.zeros(len(rows), bool)
    breaks[lengths[runs].cumsum()[:-1] - 1] = successors[runs[:-1]] < 0
    return RowOrder(rows, breaks)


def concatenated_ranges(firsts: Array, lengths: Array) -> Array:
    return np.arange(lengths.sum()) + np.repeat(firsts - lengths.cumsum() + lengths, lengths)


def _hash_rows(observations: Parts, next_observations: Parts, steps: int) -> Array:
    """[2, steps]: a hash of each observation, and of each next observation."""
    hashes, rng = np.zeros((2, steps), np.uint64), np.random.default_rng(0)
    for key, part in observations.items():
        factors = rng.integers(2**64, size=part[:1].size, dtype=np.uint64) | np.uint64(1)
        for start, stop in _ranges(part, steps):
            pair = part[start:stop], next_observations[key][start:stop]
            if any(rows.dtype.kind not in "biuf" for rows in pair):
                break
            coarser = np.float16 if any(rows.dtype == np.float16 for rows in pair) else np.float32
            for side, rows in zip(hashes, pair, strict=True):
                with np.errstate(all="ignore"):
                    rounded: Array = rows.astype(coarser, order="C")
                    values = rounded + np.float32(0)  # makes -0 into 0
                side[start:stop] += values.reshape(len(rows), -1).view(np.uint32) @ factors
    return hashes


def _ranges(part: Array, steps: int) -> Iterator[tuple[int, int]]:
    rows = max(1, BLOCK_BYTES * len(part) // max(part.nbytes, 1))
    return ((start, min(start + rows, steps)) for start in range(0, steps, rows))
