"""Decides where a flat table's episodes end, or refuses a table that is ambiguous.

`find_ends` works in three stages:

1. Some ends are certain: episode markers, time-outs, changes of id, and jumps. A jump is a row
   whose `next_observations` is not the next row's observation.
2. The other end flags count too, unless they are sticky (see sticky_flags.py).
3. Many datasets do not mark time-outs. Those come from the time limit, which is either given or
   found in the observations (see dynamics.py).
"""

from collections.abc import Mapping

import numpy as np

from fastdt.data.arrays import Array
from fastdt.data.readers.evidence import (
    LONG_EPISODE,
    Evidence,
    are_evenly_spaced,
    episode_ends,
    episode_lengths,
    mode,
)
from fastdt.data.readers.flags import has_terminals, of_next_row
from fastdt.data.readers.names import END_FLAGS, MARKERS
from fastdt.data.readers.sticky_flags import ends_at_flags

_NO_ROWS = np.zeros(0, int)


def flags_suffice(flags: Mapping[str, Array], flagged: Array) -> bool:
    """Whether the flags leave no doubt, so that `find_ends` could add only jumps to `flagged`."""
    if "timeouts" not in flags or not has_terminals(flags) or flags.keys() & MARKERS:
        return False
    rows, timeouts = np.flatnonzero(flagged), flags["timeouts"]
    if not timeouts[rows].any() or (np.diff(rows) == 1).any():
        return False
    may_be_sticky = not timeouts[rows].all() and are_evenly_spaced(timeouts)
    return not may_be_sticky and _exceeded_limit(flagged, timeouts) is None


def find_ends(evidence: Evidence) -> tuple[Array, int | None]:
    """Returns the index after each episode's last row, and the time limit if it is known."""
    flags, jumps, limit = evidence.flags, evidence.jumps, evidence.options.max_episode_steps
    if not (flags or evidence.has_episode_ids or limit) and jumps is None:
        raise ValueError(
            "nothing marks where its episodes end: it has no terminals, timeouts, dones or "
            "next_observations. Add one, or pass max_episode_steps"
        )
    timeouts = evidence.flagged("timeouts")
    is_last = evidence.id_changes | evidence.flagged(*MARKERS) | (timeouts & ~of_next_row(timeouts))
    if jumps is not None:
        is_last |= jumps
    is_last[-1] = True

    # Markers overrule flags: d3rlpy's CartPole file sets `terminals` on an episode's last two
    # steps. But a marker column of zeros is often only a placeholder.
    has_markers = any(flags[role].any() for role in flags.keys() & MARKERS)
    if not has_markers:
        is_last = ends_at_flags(evidence, is_last)

    if limit:
        is_last[rows_at_limit(is_last, limit)] = True
    elif not has_markers and jumps is not None and jumps.any():
        is_last[_timeouts_without_jump(evidence, is_last)] = True
    elif not has_markers and not evidence.has_episode_ids:
        if timeouts.any():
            is_last[_ends_of_joined_files(evidence, is_last, timeouts)] = True
        elif limit := _infer_time_limit(evidence, is_last):
            is_last[rows_at_limit(is_last, limit)] = True
        if not (timeouts.any() and has_terminals(flags)):
            _check_no_end_is_missing(evidence, is_last, timeouts)
    return episode_ends(is_last), limit or evidence.options.env_time_limit


def rows_at_limit(is_last: Array, limit: int) -> Array:
    """The rows at which this time limit would cut the episodes that are longer."""
    ends, lengths = episode_ends(is_last), episode_lengths(is_last)
    long = zip(ends[lengths > limit], lengths[lengths > limit], strict=True)
    rows = (np.arange(end - length + limit - 1, end - 1, limit) for end, length in long)
    return np.concatenate([_NO_ROWS, *rows])


def _timeouts_without_jump(evidence: Evidence, is_last: Array) -> Array:
    """In a grid world, an episode can time out where the next one starts, which leaves no jump."""
    reaches_start = evidence.reaches_start
    if reaches_start is None or not reaches_start.any():
        return _NO_ROWS
    if not has_terminals(evidence.flags):
        raise ValueError(
            "it has no terminals, and episodes pass through observations at which others begin, "
            "so next_observations does not show every end. Add terminals or, if no episode "
            "terminates, pass the time limit as max_episode_steps"
        )
    # The episodes that end without a flag timed out, so the shortest of them gives the limit.
    has_flag = evidence.flagged(*END_FLAGS)[episode_ends(is_last)[:-1] - 1]
    timed_out = episode_lengths(is_last)[:-1][~has_flag]
    if not len(timed_out) or evidence.flagged("timeouts").any():
        return _NO_ROWS
    rows = rows_at_limit(is_last, timed_out.min())
    return rows if reaches_start[rows].all() else _NO_ROWS


def _ends_of_joined_files(evidence: Evidence, is_last: Array, timeouts: Array) -> Array:
    """The rows at which to split episodes that are longer than those that time out.

    Such an episode arises when one file's unflagged tail is joined to another file's first episode.
    """
    if (limit := _exceeded_limit(is_last, timeouts)) is None:
        return _NO_ROWS
    ends, lengths = episode_ends(is_last), episode_lengths(is_last)
    number = int((lengths > limit).argmax())
    start = ends[number] - lengths[number]
    detector = evidence.detector_near(start, is_last)

    # If a time-out ends such an episode, the join lies `limit` steps before that.
    joins = ends[(lengths > limit) & timeouts[ends - 1]] - limit - 1
    with_joins = is_last.copy()
    with_joins[joins] = True
    rows = np.r_[joins, rows_at_limit(with_joins, limit)]
    if detector.judge(rows) == "reset":
        return rows
    has_no_reset = detector.reset_share(np.arange(start, ends[number] - 1)) == 0
    if has_no_reset and detector.reset_share(ends - 1) >= 0.5:
        return _NO_ROWS
    raise ValueError(
        f"episode {number} has {lengths[number]:,} steps, but others time out after {limit:,}, so "
        "it could be several. If files were joined, flag the first one's last row. Otherwise pass "
        f"max_episode_steps={lengths.max()}"
    )


def _exceeded_limit(is_last: Array, timeouts: Array) -> int | None:
    """The length at which most episodes time out, but only if some episode is longer."""
    lengths = episode_lengths(is_last)
    timed_out = lengths[timeouts[episode_ends(is_last) - 1]]
    limit, count = mode(timed_out)
    is_limit = limit >= LONG_EPISODE and count >= max(3, 0.75 * len(timed_out))
    return limit if is_limit and lengths.max() > limit else None


def _infer_time_limit(evidence: Evidence, is_last: Array) -> int | None:
    """The time limit of a table that marks no time-outs, or None if it seems to have none."""
    ends, lengths = episode_ends(is_last), episode_lengths(is_last)
    number, longest, env_limit = lengths.argmax(), lengths.max(), evidence.options.env_time_limit
    detector = evidence.detector_near(ends[number] - longest, is_last)
    advice = f"as max_episode_steps, or max_episode_steps={longest} if there is none"
    cause = f"episode {number} has {longest:,} steps and no timeouts are marked"
    if found := detector.find_time_limit(ends):
        limit, is_reliable = found
        if is_reliable or limit == env_limit:
            return limit
        raise ValueError(
            f"{cause}, but the observations seem to be reset after {limit:,} steps. Pass the "
            f"environment's time limit {advice}"
        )
    # `dones` and `next_observations` usually show time-outs too, but `terminals` does not.
    if evidence.has_set_flag:
        would_show_timeouts = evidence.flags.keys() != {"terminals"}
    else:
        would_show_timeouts = evidence.jumps is not None
    if env_limit and longest > env_limit:
        verdict = detector.judge(rows_at_limit(is_last, env_limit), ends - 1)
        if verdict == "reset" or (verdict == "unknown" and not would_show_timeouts):
            return env_limit
        if verdict == "unknown":
            raise ValueError(
                f"{cause}, but the environment's time limit is {env_limit:,}. Pass the limit that "
                f"the data had {advice}"
            )
    if not would_show_timeouts and longest > evidence.usual_limit:
        raise ValueError(
            f"{cause}, so it could be several. Pass the environment's time limit {advice}"
        )
    return None


def _check_no_end_is_missing(evidence: Evidence, is_last: Array, timeouts: Array) -> None:
    """For a table that may mark only terminations, or only time-outs."""
    ends, lengths = episode_ends(is_last), episode_lengths(is_last)
    detector = evidence.detector_near((ends - lengths)[lengths.argmax()], is_last)
    advice = (
        "Add the missing terminals or timeouts or, if none is missing, "
        f"pass max_episode_steps={lengths.max()}"
    )
    if (row := detector.find_reset(ends)) is not None:
        raise ValueError(
            f"the observations seem to be reset after row {row}, where no flag is set. {advice}"
        )
    # An unmarked termination restarts the clock, which delays the next time-out.
    is_regular = are_evenly_spaced(is_last) and not np.ptp(lengths[:-1])
    if timeouts.any() and not is_regular:
        raise ValueError(
            "it has no terminals, and its timeouts do not come at regular intervals, so other "
            f"episodes could end between them. {advice}"
        )
    has_one_kind = evidence.jumps is None and evidence.flags.keys() in ({"terminals"}, {"timeouts"})
    if has_one_kind and len(ends) == 1 and not evidence.has_set_flag:
        raise ValueError(f"no flag is set, so it could be one episode or several. {advice}")
