"""Finds resets from the observations alone, for tables whose flags leave them in doubt.

A linear model predicts each observation from the previous one and the action. Its error is small
on an ordinary step and large across a reset. That reveals a reset even if the observation moves no
further than in a step, as in a balanced CartPole.
"""

import math
from typing import Any, Literal

import numpy as np

from fastdt.data.arrays import Array, Parts

Verdict = Literal["reset", "no reset", "unknown"]

_MAX_ROWS, _MAX_COLUMNS = 2**15, 32  # enough to judge by, in a few tens of milliseconds
_MAX_VALUES = 2**22  # read from the table
_MIN_ROWS = 8  # to fit a model to, and the shortest time limit
_MIN_STARTS = 4  # first observations, to know the range in which episodes start
_MAX_ENVS = 256
# Errors are scaled so that nine in ten ordinary steps stay under 1.
_LARGE_ERROR, _HUGE_ERROR = 2.5, 5


class ResetDetector:
    """Fits the model to up to `_MAX_ROWS` rows from `start` on, and judges only those.

    `may_end` masks the table's rows that could end an episode. They are left out of the fit.
    Arguments named `ends` hold the index after each known episode's last row.
    """

    def __init__(self, observations: Parts, actions: Any, start: int, may_end: Array) -> None:
        self.start = start
        stop = min(len(may_end), start + _MAX_ROWS)
        self.states = states = _read_vectors(observations, start, stop)
        self.errors = np.zeros(0)  # of the step from each row to the next; empty if unknown
        ordinary = ~may_end[start : start + len(states)][:-1]
        if ordinary.sum() < _MIN_ROWS or not states.size:
            return
        changes = np.diff(states, axis=0)
        inputs = [states[:-1], np.ones((len(changes), 1))]
        if len(taken := _read_vectors({"": actions}, start, start + len(changes))) == len(changes):
            inputs.append(taken)
        features = np.hstack(inputs)
        errors, fitted = _scaled_errors(changes, ordinary), ordinary
        if ordinary.sum() >= 6 * features.shape[1]:  # fewer rows would overfit
            for _ in range(2):  # the second fit leaves out the unmarked resets
                x, y = features[fitted], changes[fitted]
                weights = np.linalg.lstsq(x.T @ x, x.T @ y, rcond=1e-10)[0]
                errors = _scaled_errors(changes - features @ weights, ordinary)
                fitted = ordinary & (errors < _LARGE_ERROR)
        self.errors = errors

    def reset_share(self, rows: Array) -> float:
        """The share of these rows that a reset seems to follow, or NaN if none can be judged."""
        errors = self.errors[self._inside(rows)]
        return float((errors > _LARGE_ERROR).mean()) if len(errors) else math.nan

    def judge(self, rows: Array, *known_resets: Array) -> Verdict:
        """Whether resets follow these rows.

        In some data, such as noise, resets are invisible. So the verdict is "no reset" only if
        they are visible after the rows of one of the `known_resets`.
        """
        share = self.reset_share(rows)
        if share >= 0.8:
            return "reset"
        resets_show = any(self.reset_share(known) >= 0.5 for known in known_resets)
        return "no reset" if share <= 0.1 and resets_show else "unknown"

    def find_time_limit(self, ends: Array) -> tuple[int, bool] | None:
        """A number of steps after which a reset always comes, and whether that is reliable."""
        rows = self.start + np.arange(len(self.errors))
        episodes = ends.searchsorted(rows, side="right")
        counts = rows + 1 - np.r_[0, ends][episodes]  # steps since the episode began
        inner = rows + 1 != ends[episodes]
        if not inner.any():
            return None
        starts = self.states[:-1][counts == 1]
        is_reliable = len(starts) >= _MIN_STARTS
        # A reset shows as a large error, or as a return to where episodes start.
        signs = [self.errors > _LARGE_ERROR]
        if is_reliable:
            signs.append(_in_range_of(self.states[1:], starts))
        for is_reset in signs:
            if limit := _reset_period(counts[inner], is_reset[inner]):
                cuts = np.flatnonzero(inner & (counts % limit == 0))
                if _are_resets(self.states[cuts], self.states[cuts + 1], starts):
                    return limit, is_reliable
        return None

    def find_reset(self, ends: Array) -> int | None:
        """The first row inside an episode with a huge error and a start-like next observation."""
        known = self._inside(ends - 1)
        error_at_resets = np.median(self.errors[known]) if len(known) else 0
        is_huge = self.errors > max(_HUGE_ERROR, error_at_resets / 4)
        is_huge[known] = False
        starts = self.states[self._inside(np.r_[0, ends])]
        if not is_huge.any() or not len(starts):
            return None
        rows = np.flatnonzero(is_huge)
        before, after = self.states[rows], self.states[rows + 1]
        if len(starts) >= _MIN_STARTS:
            is_start = _in_range_of(after, starts)
        else:  # with few known starts, it must at least halve the distance to them
            distances = np.abs(np.stack([before, after]) - starts.mean(0)).sum(2)
            is_start = distances[1] < distances[0] / 2
        return self.start + int(rows[is_start.argmax()]) if is_start.any() else None

    def _inside(self, rows: Array) -> Array:
        """Those of the table's rows that were fitted, as indices of `errors`."""
        return rows[(rows >= self.start) & (rows < self.start + len(self.errors))] - self.start


def count_interleaved_envs(observations: Parts, flagged: Array) -> int | None:
    """N, if each observation is far from the next row's but close to the one N rows later."""
    steps, ends = len(flagged), np.flatnonzero(flagged)
    most = min(_MAX_ENVS, steps // 8, steps // max(len(ends), 1) // 2)
    states = _read_vectors(observations, 0, min(steps, 4 * _MAX_ENVS) if most > 1 else 0)
    if not states.size or (most := min(most, len(states) // 4)) < 2:
        return None
    # Measure the distance from some rows to those 1, 2, ..., `most` rows later.
    rows = np.random.default_rng(0).integers(len(states) - most, size=128)
    differences = states[rows[:, None] + np.arange(1, most + 1)] - states[rows, None]
    squares = np.sort(np.einsum("ijk,ijk->ij", differences, differences), axis=0)
    distances = np.sqrt(squares[9 * len(rows) // 10])  # [most]: the 90th percentile for each lag
    # A distance of zero means a periodic signal, since an environment's step would move.
    close = (distances < distances[0] / 3) & (squares[len(rows) // 4] > 1e-10)
    if not close.any():
        return None
    # One environment with a periodic input, such as the hour of the day, looks similar. But then
    # some other column drifts from row to row, and no two episodes end within one period.
    lag = int(close.argmax()) + 1
    to_next, to_lag = np.median(np.abs(differences[:, [0, lag - 1]]), axis=0)
    drifts = ((to_next > 0) & (to_next < 0.75 * to_lag)).any()
    return None if drifts and len(ends) > 1 and np.diff(ends).min() > lag else lag


def _read_vectors(parts: Parts, start: int, stop: int) -> Array:
    """[rows, columns]: some of the varying columns, standardised. Images are left out."""
    vectors = [
        part
        for part in parts.values()
        if math.prod(part.shape[1:]) == max(part.shape[1:], default=1)
    ]
    width = sum(math.prod(part.shape[1:]) for part in vectors)
    stop = min(stop, start + _MAX_VALUES // max(width, 1))
    blocks = [part[start:stop] for part in vectors] if stop > start else []
    blocks = [block.reshape(len(block), -1) for block in blocks if block.dtype.kind in "biuf"]
    if not blocks:
        return np.zeros((0, 0))
    values = np.hstack(blocks)
    varying = np.flatnonzero((values != values[0]).any(axis=0))
    values = values[:, varying[:: math.ceil(len(varying) / _MAX_COLUMNS) or 1]]
    with np.errstate(all="ignore"):  # a NaN or an infinity is reported when its row is stored
        values = values.astype(float)
        return np.nan_to_num((values - values.mean(0)) / values.std(0), posinf=0, neginf=0)


def _scaled_errors(residuals: Array, ordinary: Array) -> Array:
    """An error for each row. The median over columns ignores events that affect only a few."""
    sizes = np.abs(residuals)
    errors = np.median(sizes / (np.quantile(sizes[ordinary], 0.9, axis=0) + 1e-5), axis=1)
    return errors / max(np.quantile(errors[ordinary], 0.9), 0.3)


def _reset_period(counts: Array, is_reset: Array) -> int | None:
    """The smallest step count at whose multiples a reset nearly always shows."""
    totals, hits = np.bincount(counts), np.bincount(counts, is_reset)
    for limit in np.flatnonzero((hits > 0) & (hits >= 0.75 * totals)).tolist():
        n_rows, n_hits = totals[limit::limit].sum(), hits[limit::limit].sum()
        if limit < _MIN_ROWS or n_hits < max(3, 0.9 * n_rows):
            continue
        # Reject hits that chance explains at some count. The chance rate is that of all rows or,
        # in case a whole phase of each episode looks like a reset, that of the rows just before.
        rate = max(
            is_reset.mean(), hits[limit - 1 :: limit].sum() / totals[limit - 1 :: limit].sum()
        )
        if rate < 0.7 and len(totals) * rate ** (2 * n_hits - n_rows) < 0.01:
            return limit
    return None


def _in_range_of(states: Array, examples: Array) -> Array:
    """Whether states lie in the range of the examples, widened because those may be few."""
    margin = np.ptp(examples, axis=0) * (0.25 + 8 / len(examples)) + 1e-3
    return ((states >= examples.min(0) - margin) & (states <= examples.max(0) + margin)).all(-1)


def _are_resets(before: Array, after: Array, starts: Array) -> bool:
    """Whether `after` is like the known `starts` and, unlike a step, independent of `before`."""
    if len(starts) >= _MIN_STARTS and not _in_range_of(np.median(after, axis=0), starts):
        return False
    unrelated = np.roll(before, len(before) // 2, axis=0)
    carried_over = np.abs(after - before).mean(0) < 0.4 * np.abs(after - unrelated).mean(0)
    return bool(carried_over.mean() <= 0.25)
