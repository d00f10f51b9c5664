"""Tells end flags that end an episode from sticky ones, which stay on while it continues.

D4RL's AntMaze sets `terminals` on every step at the goal, and resets only at the time limit:

    terminals  0 0 1 1 1 0 0 1 1 1
    timeouts   0 0 0 0 0 0 0 0 0 1

That is one episode, but the same `terminals` could describe six. Below, a streak is a series of
consecutive flagged rows.
"""

import numpy as np

from fastdt.data.arrays import Array
from fastdt.data.readers.evidence import LONG_EPISODE, Evidence, are_evenly_spaced, episode_lengths
from fastdt.data.readers.flags import of_next_row
from fastdt.data.readers.names import END_FLAGS


def ends_at_flags(evidence: Evidence, certain: Array) -> Array:
    """Returns `is_last`: the `certain` rows, and those flagged rows that really end an episode."""
    flagged = evidence.flagged(*END_FLAGS)
    doubtful = flagged & ~certain
    repeated = doubtful & of_next_row(flagged)
    # If flags caused resets, the time-outs after them would not keep to a fixed schedule.
    scheduled = _scheduled_ends(evidence, certain)
    keeps_schedule = doubtful.any() and are_evenly_spaced(scheduled)
    if not repeated.any() and not keeps_schedule:
        return certain | flagged

    # Check in the observations whether a reset follows the first flag of each streak.
    begins_streak = doubtful & ~np.roll(doubtful, 1)  # the last row is never doubtful
    ends_streak = doubtful & ~repeated
    firsts = np.flatnonzero(begins_streak & repeated if repeated.any() else begins_streak)
    lasts, scheduled_rows = np.flatnonzero(ends_streak), np.flatnonzero(scheduled)
    detector = evidence.detector_near(firsts[0], scheduled | flagged)
    verdict = detector.judge(firsts, scheduled_rows, lasts)
    if verdict != "reset" and _jumps_only_after_streaks(evidence, flagged, repeated):
        return certain

    # Check the counts too. Each repeated flag would make an episode of one step, and many of those
    # among long episodes are unlikely. The share leaves out flags that only mark a certain end.
    n_repeats, lengths = repeated.sum(), episode_lengths(certain | flagged)
    repeat_share = n_repeats / (doubtful.sum() + (certain & np.roll(repeated, 1)).sum())
    mostly_repeats = repeat_share > 0.5 and n_repeats >= 3
    are_long = lengths.max() > 1 and lengths[lengths > 1].mean() >= LONG_EPISODE
    looks_sticky = are_long and (mostly_repeats or (repeat_share >= 0.5 and n_repeats >= 8))
    is_sticky = verdict == "no reset" and (len(firsts) >= 3 or looks_sticky)

    are_few_streaks = begins_streak.sum() <= scheduled.sum()
    if keeps_schedule and (is_sticky or (mostly_repeats and (are_long or are_few_streaks))):
        return scheduled
    if is_sticky:  # the episode either goes on after a streak, or ends with it
        if not len(lasts) or detector.judge(lasts, scheduled_rows) == "no reset":
            return certain
        if detector.reset_share(lasts) >= 0.97:
            return certain | ends_streak
    if is_sticky or looks_sticky:
        raise ValueError(
            f"an end flag is set on consecutive rows, as from row {firsts[0]}, which could be "
            "episodes of one step or a run that continues. Add an array episode_ends that marks "
            "each episode's last row, or the true next_observations"
        )
    return certain | flagged


def _scheduled_ends(evidence: Evidence, certain: Array) -> Array:
    """The certain ends or, if there are none, multiples of a time limit that divides the table."""
    limit = evidence.options.time_limit
    if limit and len(certain) % limit == 0 and not certain[:-1].any():
        return np.arange(len(certain)) % limit == limit - 1
    return certain


def _jumps_only_after_streaks(evidence: Evidence, flagged: Array, repeated: Array) -> bool:
    """Whether `next_observations` mostly jumps at the end of a streak, and not inside it.

    Both are needed. If it never jumps, it may simply hold the reset's observation.
    """
    if evidence.jumps is None:
        return False
    terminals = evidence.flagged("terminals", "dones")
    jumps_after_streak = evidence.jumps[:-1][(terminals & ~of_next_row(terminals))[:-1]]
    n_repeats = repeated.sum()  # these rows have no jump, since a jump makes an end certain
    n_pairs = (flagged & of_next_row(flagged)).sum()
    return bool(
        n_repeats >= terminals.sum() / 4
        and n_repeats >= n_pairs / 2 > 0
        and jumps_after_streak.sum() >= max(len(jumps_after_streak), 1) / 2
    )
