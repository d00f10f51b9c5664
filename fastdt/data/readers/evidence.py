"""What a flat table reveals about where its episodes end, and helpers for masks of its rows.

A mask has one bool for each row. In the mask `is_last`, true marks an episode's last row.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fastdt.data.arrays import Array, Parts
from fastdt.data.readers.dynamics import ResetDetector
from fastdt.data.readers.flags import flagged_rows
from fastdt.data.readers.tables import ReadOptions

LONG_EPISODE = 8  # steps. Patterns among shorter episodes often arise by chance.
_ROWS_BEFORE = 4096  # how far before a row in doubt the reset detector starts to fit


@dataclass(frozen=True)
class Evidence:
    """Every array is in the order of time, with each environment's rows together."""

    observations: Parts
    actions: Array
    flags: Mapping[str, Array]  # a mask for each role, such as "terminals"
    id_changes: Array  # where the next row has another episode id or environment id
    has_episode_ids: bool
    jumps: Array | None  # where `next_observations`, if given, is not the next row's observation
    reaches_start: Array | None  # see `RowOrder`
    options: ReadOptions
    usual_limit: int  # an episode that is longer than this could be several

    @property
    def has_set_flag(self) -> bool:
        return any(flag.any() for flag in self.flags.values())

    def flagged(self, *roles: str) -> Array:
        return flagged_rows(self.flags, roles, len(self.id_changes))

    def detector_near(self, row: int | np.integer, may_end: Array) -> ResetDetector:
        start = max(0, int(row) - _ROWS_BEFORE)
        return ResetDetector(self.observations, self.actions, start, may_end)


def episode_ends(is_last: Array) -> Array:
    """The index after each episode's last row. The table's last row always ends an episode."""
    return np.append(np.flatnonzero(is_last[:-1]) + 1, len(is_last))


def episode_lengths(is_last: Array) -> Array:
    return np.diff(episode_ends(is_last), prepend=0)


def are_evenly_spaced(is_last: Array) -> bool:
    """Whether nine in ten episodes have one length. The last episode may be cut short."""
    lengths = episode_lengths(is_last)
    length, count = mode(lengths)
    return bool(count >= max(2, 0.9 * (len(lengths) - 1)) and lengths[-1] <= length)


def mode(values: Array) -> tuple[int, int]:
    """The most common value, and its count."""
    distinct, counts = np.unique(values, return_counts=True)
    return (int(distinct[counts.argmax()]), int(counts.max())) if len(values) else (0, 0)
