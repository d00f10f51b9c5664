"""The interquartile mean of runs and its bootstrap interval, after Agarwal et al. (2021)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastdt.data.arrays import Array

_RESAMPLES = 10_000
_MOST_DRAWS = 2**22  # at once


class Estimate(NamedTuple):
    iqm: float
    low: float  # of the 95% interval
    high: float


def interquartile_mean(scores: Array) -> Array:
    """Along the last axis. A quarter of the scores, rounded down, is dropped at each end."""
    n_dropped, count = scores.shape[-1] // 4, scores.shape[-1]
    return np.sort(scores)[..., n_dropped : count - n_dropped].mean(-1)


def estimate(returns: ArrayLike) -> Estimate:
    """From [runs, episodes]. A run's score is its mean return.

    The bootstrap draws runs, and then episodes within each, so the interval covers both.
    """
    table, rng = np.asarray(returns, float), np.random.default_rng(0)
    n_runs, n_episodes = table.shape
    n_means = min(max(_MOST_DRAWS // n_episodes, 100), _RESAMPLES)
    means = np.array([rng.choice(run, (n_means, n_episodes)).mean(1) for run in table])
    shape = _RESAMPLES, n_runs
    resampled = means[rng.integers(n_runs, size=shape), rng.integers(n_means, size=shape)]
    low, high = np.quantile(interquartile_mean(resampled), [0.025, 0.975])
    return Estimate(float(interquartile_mean(table.mean(1))), float(low), float(high))
