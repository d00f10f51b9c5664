"""Turns messages that arrive at their own times into steps at a fixed rate.

Step k lasts from tick k to tick k + 1. docs/logs.md states the rules, with an example.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array
from fastdt.data.readers.boundaries import rows_at_limit

_STEADY_MESSAGES = 10  # A topic with fewer, such as a goal, holds until its next message.
_GAP_INTERVALS, _GAP_STEPS = 5, 3  # a silence is a gap if it outlasts both


class Series(NamedTuple):
    """Channels that are received together."""

    topic: str
    names: Sequence[str]  # [channels], or none for an image
    times: Array  # [messages]: nanoseconds, in order
    values: Array  # [messages, channels], or [messages] of images


class Ticks(NamedTuple):
    first: int  # nanoseconds
    period: int

    @classmethod
    def after(cls, start: int, period: int) -> Self:
        """Half a period late, so that jitter in a topic of this rate skips and repeats nothing."""
        return cls(start + period // 2, period)

    def next_index(self, time: int) -> int:
        """The index of the first tick that can see a message of this time."""
        return max(0, -((self.first - time) // self.period))


class Steps(NamedTuple):
    times: Array  # [steps]: each one's tick
    lengths: Array  # [episodes]
    observed: list[Array]  # for each series: [steps], the index of a message
    finals: list[Array]  # for each series: [episodes]
    commanded: list[Array]  # for each series of actions: [steps]
    gap: str  # what the first gap was, if steps were left out for one

    def totals(self, series: Series) -> Array:
        """[steps]: the sum of what came after each tick, up to the next step's or for ever."""
        steps = self.times.searchsorted(series.times, side="left")  # 0: before the first
        return np.bincount(steps, series.values[:, 0], len(self.times) + 1)[1:]


def resample(
    observations: Sequence[Series], actions: Sequence[Series], clock: Ticks, time_limit: int | None
) -> Steps:
    end = max(int(series.times[-1]) for series in observations)
    count = clock.next_index(end) + 1
    check_fits_in_memory(
        f"its {(end - clock.first) / 1e9:,.0f} seconds",
        8 * count * (8 + 2 * len(observations) + 2 * len(actions)),
        ". Its clock may have jumped",
    )
    ticks = clock.first + clock.period * np.arange(count)
    seen = [series.times.searchsorted(ticks, side="right") - 1 for series in observations]

    is_known, newest, gap = np.ones(count, bool), np.zeros(count, np.int64), ""
    for series, latest in zip(observations, seen, strict=True):
        received = series.times[latest]
        is_stale = ticks - received > _longest_hold(series.times, clock.period)
        if is_stale.any() and not gap:
            since = (received[is_stale.argmax()] - clock.first + clock.period // 2) / 1e9
            gap = f"{series.topic} has no messages for a while from {since:.2f} s"
        is_known &= (latest >= 0) & ~is_stale
        newest = np.maximum(newest, received)

    # A command that follows the next step's observation answers that one, whenever the tick comes.
    deadlines = np.where(newest[1:] > ticks[:-1], newest[1:], ticks[1:])
    topics = {series.topic for series in observations}
    commanded = [
        series.times.searchsorted(ticks[1:], side="right") - 1  # the state that the step reached
        if series.topic in topics
        else series.times.searchsorted(deadlines, side="left") - 1
        for series in actions
    ]
    is_step = is_known[:-1] & is_known[1:]
    for latest in commanded:
        is_step &= latest >= 0
    if not len(steps := np.flatnonzero(is_step)):
        raise ValueError(
            "it has no step in which every chosen topic has had a message"
            + (f": {gap}" if gap else ", and that is followed by another observation")
        )
    is_last = np.append(np.diff(steps) > 1, True)
    if time_limit:
        is_last[rows_at_limit(is_last, time_limit)] = True
    lasts = np.flatnonzero(is_last)
    return Steps(
        ticks[steps],
        np.diff(lasts, prepend=-1),
        [latest[steps] for latest in seen],
        [latest[steps[lasts] + 1] for latest in seen],
        [latest[steps] for latest in commanded],
        gap,
    )


def _longest_hold(times: Array, period: int) -> float:
    if len(times) < _STEADY_MESSAGES:
        return np.inf
    usual = np.quantile(np.diff(times), 0.9, method="lower")  # not the median, for bursts
    return max(_GAP_INTERVALS * float(usual), _GAP_STEPS * period)
