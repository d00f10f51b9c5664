"""Where the episodes of a flat table end, from its flags, its observations and the time limit.

A mask here has a value for each row, and says something of the step from that row to the next.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from fastdt.data.arrays import Array
from fastdt.data.readers.dynamics import Dynamics
from fastdt.data.readers.names import END_FLAGS, MARKERS
from fastdt.data.readers.ordering import Order

_LONG_EPISODE = 8  # beside episodes of this mean length, many of one step are no coincidence


@dataclass(frozen=True)
class Evidence:
    flags: Mapping[str, Array]  # by role
    id_changes: Array  # mask: where the episode's or the environment's number changes
    has_episode_ids: bool
    outcomes: Order | None  # what `next_observations` shows, if it was compared
    dynamics: Callable[[int, Array], Dynamics]  # takes the last two arguments of `Dynamics`
    max_episode_steps: int | None  # the user's word
    env_time_limit: int | None  # the environment's, which the data need not have had
    usual_limit: int  # a longer episode needs evidence

    @property
    def jumps(self) -> Array | None:
        """A mask of where `next_observations` is not the next row's observation."""
        return self.outcomes.breaks if self.outcomes else None


def any_flag(flags: Mapping[str, Array], roles: tuple[str, ...], steps: int) -> Array:
    """The rows that these flags mark as an episode's last."""
    mask = np.zeros(steps, bool)
    for role in flags.keys() & roles:
        mask |= _next(flags[role]) if role == "episode_starts" else flags[role]
    return mask


def flags_suffice(flags: Mapping[str, Array], flagged: Array) -> bool:
    """Whether episodes end at the `flagged` rows, unless `next_observations` jumps at others."""
    if "timeouts" not in flags or not _has_terminals(flags) or flags.keys() & MARKERS:
        return False
    rows, timeouts = np.flatnonzero(flagged), flags["timeouts"]
    if not timeouts[rows].any() or (np.diff(rows) == 1).any():
        return False
    is_doubtful = not timeouts[rows].all() and _are_evenly_spaced(timeouts)
    return not is_doubtful and _exceeded_limit(flagged, timeouts) is None


def find_ends(evidence: Evidence) -> tuple[Array, int | None]:
    """One past each episode's last row, and the time limit if it is known."""
    flags, jumps, steps = evidence.flags, evidence.jumps, len(evidence.id_changes)
    if not (flags or evidence.has_episode_ids or evidence.max_episode_steps) and jumps is None:
        raise ValueError(
            "nothing marks where its episodes end: it has no terminals, timeouts, dones or "
            "next_observations. Add one, or pass max_episode_steps"
        )
    timeouts, markers = any_flag(flags, ("timeouts",), steps), any_flag(flags, MARKERS, steps)
    certain = evidence.id_changes | markers | (timeouts & ~_next(timeouts))
    certain |= False if jumps is None else jumps
    certain[-1] = True
    flagged = any_flag(flags, END_FLAGS, steps)
    # A column of zeros is often only a placeholder.
    has_markers = any(flags[role].any() for role in flags.keys() & MARKERS)
    # Markers win: d3rlpy's CartPole file sets `terminals` on an episode's last two steps.
    is_last = certain if has_markers else _ends_at_flags(evidence, certain, flagged)

    limit = evidence.max_episode_steps
    has_jumps = jumps is not None and jumps.any()
    is_settled = limit or has_markers or has_jumps or evidence.has_episode_ids
    if has_jumps and not (limit or has_markers):
        is_last = _split_at_starts(evidence, is_last, flagged)
    if not is_settled:
        if timeouts.any():
            is_last = _split_joined_files(evidence, is_last, timeouts)
        else:
            limit = _unmarked_limit(evidence, is_last)
    if limit:
        is_last[_limit_rows(is_last, limit)] = True
    if not is_settled and not (timeouts.any() and _has_terminals(flags)):
        _check_no_end_is_missing(evidence, is_last, timeouts)
    return ends_of(is_last), limit or evidence.env_time_limit


def _has_terminals(flags: Mapping[str, Array]) -> bool:
    return "terminals" in flags or "dones" in flags


def _check_no_end_is_missing(evidence: Evidence, is_last: Array, timeouts: Array) -> None:
    """For flags that may mark only one of the two ways in which an episode ends."""
    ends, lengths = ends_of(is_last), _lengths(is_last)
    dynamics = _dynamics_at(evidence, (ends - lengths)[lengths.argmax()], is_last)
    advice = (
        "Add the missing terminals or timeouts or, if none is missing, "
        f"pass max_episode_steps={lengths.max()}"
    )
    if (row := dynamics.find_reset(ends)) is not None:
        raise ValueError(
            f"the observations seem to be reset after row {row}, where no flag is set. {advice}"
        )
    flags = evidence.flags
    # A time-out that comes later than the others follows an episode that terminated.
    is_regular = _are_evenly_spaced(is_last) and not np.ptp(lengths[:-1])
    if timeouts.any() and not is_regular:
        raise ValueError(
            "it has no terminals, and its timeouts do not come at regular intervals, so other "
            f"episodes could end between them. {advice}"
        )
    is_one_sided = evidence.jumps is None and flags.keys() in ({"terminals"}, {"timeouts"})
    if is_one_sided and len(ends) == 1 and not any(flag.any() for flag in flags.values()):
        raise ValueError(f"no flag is set, so it could be one episode or several. {advice}")


def _split_at_starts(evidence: Evidence, is_last: Array, flagged: Array) -> Array:
    """An episode that ends at the observation where the next one begins leaves no jump."""
    if not evidence.outcomes or not (reaches_start := evidence.outcomes.reaches_start).any():
        return is_last
    lengths = _lengths(is_last)
    if not _has_terminals(evidence.flags):
        raise ValueError(
            "it has no terminals, and episodes pass through observations at which others begin, "
            "so next_observations does not show every end. Add terminals or, if no episode "
            "terminates, pass the time limit as max_episode_steps"
        )
    timed_out = lengths[:-1][~flagged[ends_of(is_last)[:-1] - 1]]
    if len(timed_out) and not any_flag(evidence.flags, ("timeouts",), len(flagged)).any():
        rows = _limit_rows(is_last, timed_out.min())
        is_last[rows] = reaches_start[rows].all()
    return is_last


def _ends_at_flags(evidence: Evidence, certain: Array, flagged: Array) -> Array:
    """Each flag ends an episode, unless the flag stays on while its run continues."""
    doubtful = flagged & ~certain
    repeated, dropped = doubtful & _next(flagged), doubtful & ~_next(flagged)
    limit = evidence.max_episode_steps or evidence.env_time_limit
    fixed = certain
    if limit and len(certain) % limit == 0 and not certain[:-1].any():
        fixed = np.arange(len(certain)) % limit == limit - 1
    # Resets at the flags would have moved the time-outs that follow.
    is_even = doubtful.any() and _are_evenly_spaced(fixed)
    if not repeated.any() and not is_even:
        return certain | flagged

    run_starts = ~np.roll(doubtful, 1)  # the last row is never doubtful
    firsts = np.flatnonzero(run_starts & (repeated if repeated.any() else doubtful))
    dynamics = _dynamics_at(evidence, firsts[0], fixed | flagged)
    known_ends = np.flatnonzero(fixed), np.flatnonzero(dropped)
    verdict = dynamics.judge(firsts, *known_ends)
    if verdict != "reset" and _outcomes_continue(evidence, flagged, repeated):
        return certain

    n_repeats, lengths = repeated.sum(), _lengths(certain | flagged)
    # Of the flags that are not only a time-out's.
    repeat_share = n_repeats / (doubtful.sum() + (certain & np.roll(repeated, 1)).sum())
    are_long = lengths.max() > 1 and lengths[lengths > 1].mean() >= _LONG_EPISODE
    are_suspect = are_long and n_repeats >= (3 if repeat_share > 0.5 else 8) and repeat_share >= 0.5
    goes_on = verdict == "no reset" and (len(firsts) >= 3 or are_suspect)
    are_few_runs = (run_starts & doubtful).sum() <= fixed.sum()
    if is_even and (
        goes_on or (n_repeats >= 3 and repeat_share > 0.5 and (are_long or are_few_runs))
    ):
        return fixed
    if goes_on:
        verdict = dynamics.judge(known_ends[1], known_ends[0])
        if verdict == "no reset" or not dropped.any():
            return certain
        if dynamics.reset_share(known_ends[1]) >= 0.97:
            return certain | dropped
    if goes_on or are_suspect:
        raise ValueError(
            f"an end flag is set on consecutive rows, as from row {firsts[0]}, which could be "
            "episodes of one step or a run that continues. Add an array episode_ends that marks "
            "each episode's last row, or the true next_observations"
        )
    return certain | flagged


def _outcomes_continue(evidence: Evidence, flagged: Array, repeated: Array) -> bool:
    """Whether `next_observations` jumps where runs of flags end, but not where they begin.

    That it does not jump proves nothing alone, because it may hold the reset's observation.
    """
    if (jumps := evidence.jumps) is None:
        return False
    ending = any_flag(evidence.flags, ("terminals", "dones"), len(flagged))
    lasts = (ending & ~_next(ending))[:-1]
    pairs = flagged & _next(flagged)
    return bool(
        4 * repeated.sum() >= ending.sum()
        and 2 * jumps[:-1][lasts].sum() >= max(lasts.sum(), 1)
        and 2 * repeated.sum() >= pairs.sum() > 0
    )


def _split_joined_files(evidence: Evidence, is_last: Array, timeouts: Array) -> Array:
    """Splits a run that outlasts the time-outs, as when one file's tail meets another's head."""
    if (limit := _exceeded_limit(is_last, timeouts)) is None:
        return is_last
    ends, lengths = ends_of(is_last), _lengths(is_last)
    number = int((lengths > limit).argmax())
    # The episode that a time-out ends had the usual length.
    cuts = ends[(lengths > limit) & timeouts[ends - 1]] - limit - 1
    dynamics = _dynamics_at(evidence, ends[number] - lengths[number], is_last)
    split = is_last.copy()
    split[cuts] = True
    rows = _limit_rows(split, limit)
    if dynamics.judge(np.r_[cuts, rows]) == "reset":
        split[rows] = True
        return split
    inner = np.arange(ends[number] - lengths[number], ends[number] - 1)
    if dynamics.reset_share(inner) == 0 and dynamics.reset_share(ends - 1) >= 0.5:
        return is_last
    raise ValueError(
        f"episode {number} has {lengths[number]:,} steps, but others time out after {limit:,}, so "
        "it could be several. If files were joined, flag the first one's last row. Otherwise pass "
        f"max_episode_steps={lengths.max()}"
    )


def _exceeded_limit(is_last: Array, timeouts: Array) -> int | None:
    """The length at which most time-outs come, if some episode is longer."""
    lengths = _lengths(is_last)
    timed_out = lengths[timeouts[ends_of(is_last) - 1]]
    limit, count = _mode(timed_out)
    is_limit = limit >= _LONG_EPISODE and count >= max(3, 0.75 * len(timed_out))
    return limit if is_limit and lengths.max() > limit else None


def _unmarked_limit(evidence: Evidence, is_last: Array) -> int | None:
    """The time limit of a table that may have left its time-outs unmarked."""
    ends, lengths = ends_of(is_last), _lengths(is_last)
    number, longest, limit = lengths.argmax(), lengths.max(), evidence.env_time_limit
    dynamics = _dynamics_at(evidence, ends[number] - longest, is_last)
    advice = f"as max_episode_steps, or max_episode_steps={longest} if there is none"
    cause = f"episode {number} has {longest:,} steps and no timeouts are marked"
    if found := dynamics.find_time_limit(ends):
        if found[1] or found[0] == limit:
            return found[0]
        raise ValueError(
            f"{cause}, but the observations seem to be reset after {found[0]:,} steps. Pass the "
            f"environment's time limit {advice}"
        )
    # `terminals` alone leaves out time-outs, which `dones` usually includes.
    flags, is_flagged = evidence.flags, any(flag.any() for flag in evidence.flags.values())
    is_complete = flags.keys() != {"terminals"} if is_flagged else evidence.jumps is not None
    if limit and longest > limit:
        verdict = dynamics.judge(_limit_rows(is_last, limit), ends - 1)
        if verdict == "reset" or (verdict == "unknown" and not is_complete):
            return limit
        if verdict == "unknown":
            raise ValueError(
                f"{cause}, but the environment's time limit is {limit:,}. Pass the limit that "
                f"the data had {advice}"
            )
    if not is_complete and longest > evidence.usual_limit:
        raise ValueError(
            f"{cause}, so it could be several. Pass the environment's time limit {advice}"
        )
    return None


def _dynamics_at(evidence: Evidence, row: int | np.integer, may_end: Array) -> Dynamics:
    return evidence.dynamics(max(0, int(row) - 4096), may_end)


def _limit_rows(is_last: Array, limit: int) -> Array:
    """The rows inside episodes that come a multiple of `limit` steps after their start."""
    ends, lengths = ends_of(is_last), _lengths(is_last)
    long = zip(ends[lengths > limit], lengths[lengths > limit], strict=True)
    rows = (np.arange(end - length + limit - 1, end - 1, limit) for end, length in long)
    return np.concatenate([np.zeros(0, int), *rows])


def _are_evenly_spaced(is_last: Array) -> bool:
    lengths = _lengths(is_last)
    length, count = _mode(lengths)
    return bool(count >= max(2, 0.9 * (len(lengths) - 1)) and lengths[-1] <= length)


def _mode(values: Array) -> tuple[int, int]:
    """The commonest value, and how often it comes."""
    distinct, counts = np.unique(values, return_counts=True)
    return (int(distinct[counts.argmax()]), int(counts.max())) if len(values) else (0, 0)


def ends_of(is_last: Array) -> Array:
    """One past each episode's last row. The table's last row always ends one."""
    return np.append(np.flatnonzero(is_last[:-1]) + 1, len(is_last))


def _lengths(is_last: Array) -> Array:
    return np.diff(ends_of(is_last), prepend=0)


def _next(mask: Array) -> Array:
    return np.append(mask[1:], False)
