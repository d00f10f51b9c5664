"""Turns each dimension of a step into one of a few tokens, and back."""

from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastdt.checkpoint import Weights
from fastdt.spec import UNBOUNDED

Spacing = Literal["mixed", "quantile", "uniform"]
Floats = NDArray[np.float32]
Tokens = NDArray[np.int64]

EMPTY_LOGIT = -1e9  # an empty bin's: its probability is exactly zero


class Bins(NamedTuple):
    """Both are [dimensions, bins]. A dimension that needs fewer bins leaves the last ones empty."""

    starts: Floats  # the least value of each; -UNBOUNDED for the first, and UNBOUNDED if empty
    values: Floats  # the mean of the data in each

    @classmethod
    def of(cls, weights: Weights) -> Self:
        return cls(weights["bin_starts"], weights["bin_values"])

    @classmethod
    def fit(cls, data: Floats, n_bins: int, spacing: Spacing = "quantile") -> Self:
        """data: [steps, dimensions]. Equal values share a bin, and every bin in use has data."""
        starts = np.full((data.shape[1], n_bins), UNBOUNDED, np.float32)
        values = np.zeros_like(starts)
        for dimension, column in enumerate(data.T):
            distinct, counts = np.unique(column, return_counts=True)
            wide = distinct.astype(float)
            labels = _labels(wide, counts, n_bins, spacing)
            firsts = np.flatnonzero(np.diff(labels, prepend=-1))
            below, above = distinct[firsts[1:] - 1], distinct[firsts[1:]]
            halfway = below / 2 + above / 2  # of neighbouring floats, this may round down
            starts[dimension, : len(firsts)] = (
                -UNBOUNDED,
                *np.where(halfway > below, halfway, above),
            )
            sums, sizes = np.add.reduceat(wide * counts, firsts), np.add.reduceat(counts, firsts)
            values[dimension, : len(firsts)] = sums / sizes
        return cls(starts, values)

    @property
    def empty(self) -> NDArray[np.bool_]:
        return self.starts >= np.float32(UNBOUNDED)

    def weights(self) -> Weights:
        return {"bin_starts": self.starts, "bin_values": self.values}

    def encode(self, values: Floats, dimensions: slice) -> Tokens:
        """[..., dimensions] -> the same. A value outside the data's range falls in the edge bin."""
        return (values[..., None] >= self.starts[dimensions, 1:]).sum(-1)

    def decode(self, tokens: Tokens, dimensions: slice) -> Floats:
        values = self.values[dimensions]
        return values[np.arange(len(values)), tokens]


def _labels(
    distinct: NDArray[np.float64], counts: NDArray[np.int64], n_bins: int, spacing: Spacing
) -> Tokens:
    """The bin of each distinct value, in rising order. Some bins may get none.

    Equal counts alone blur whatever is rare, such as a pendulum's swing in data that is mostly
    upright, until a bin is wider than any action's effect. Equal widths alone blur what is usual.
    """
    if len(distinct) <= n_bins or n_bins == 1:
        return np.arange(len(distinct)) % n_bins
    gaps = np.diff(distinct, prepend=distinct[0])
    # A gap of over half the range always ends a bin, and its width gets no bins. Otherwise a rare
    # penalty would be averaged with the usual rewards.
    wide_gaps = (gaps > gaps.sum() / 2) & (spacing != "uniform")
    by_width = np.where(wide_gaps, 0, gaps).cumsum()
    by_width /= by_width[-1]
    by_count = (counts.cumsum() - counts / 2) / counts.sum()  # so a frequent value stands alone
    places = {"mixed": (by_count + by_width) / 2, "quantile": by_count, "uniform": by_width}
    n_even = n_bins - wide_gaps.sum()
    return np.minimum((places[spacing] * n_even).astype(int), n_even - 1) + wide_gaps.cumsum()
