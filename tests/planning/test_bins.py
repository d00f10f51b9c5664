"""Discretisation, on the columns that real datasets have."""

import numpy as np
import pytest

from fastdt.bins import Bins
from fastdt.training.methods.trajectory_transformer import TrajectoryConfig

RNG = np.random.default_rng(0)
COLUMNS = {
    "normal": RNG.normal(size=1000),
    "constant": np.full(1000, 3.0),
    "two_values": RNG.random(1000) < 0.01,
    "mostly_zero": RNG.normal(size=1000) * (RNG.random(1000) < 0.3),
    "clipped": RNG.normal(size=1000).clip(-0.5, 0.5),
    "outlier": np.append(RNG.random(999), 1e9),
    "neighbouring_floats": 1 + RNG.integers(4, size=1000) * 2.0**-23,
}
EVERY = slice(None)


def fitted(name, spacing="quantile"):
    column = COLUMNS[name].astype(np.float32)[:, None]
    bins = Bins.fit(column, 10, spacing)
    return column, bins, bins.encode(column, EVERY)


@pytest.mark.parametrize("spacing", ["mixed", "quantile", "uniform"])
@pytest.mark.parametrize("name", COLUMNS)
def test_each_bin_in_use_stands_for_the_mean_of_its_data(name, spacing):
    column, bins, tokens = fitted(name, spacing)
    used = np.flatnonzero(~bins.empty[0])
    assert np.array_equal(np.unique(tokens), used)
    means = [column[tokens == token].mean(dtype=float) for token in used]
    np.testing.assert_allclose(bins.values[0, used], means, 1e-6)
    assert np.array_equal(bins.encode(bins.decode(tokens, EVERY), EVERY), tokens)
    assert bins.encode(np.array([[-1e12], [1e12]]), EVERY).ravel().tolist() == [0, used[-1]]


def test_quantile_bins_hold_equal_counts_and_uniform_ones_equal_widths():
    assert np.bincount(fitted("normal")[2].ravel()).tolist() == [100] * 10
    column, bins, _ = fitted("clipped", "uniform")
    np.testing.assert_allclose(np.diff(bins.starts[0, 1:]), np.ptp(column) / 10, atol=0.01)


@pytest.mark.parametrize(
    ("name", "exact"),
    [("constant", [3]), ("two_values", [0, 1]), ("mostly_zero", [0]), ("clipped", [-0.5, 0.5])],
)
def test_tied_values_get_a_bin_of_their_own(name, exact):
    bins, exact = fitted(name)[1], np.array(exact)[:, None]
    assert np.array_equal(bins.decode(bins.encode(exact, EVERY), EVERY), exact)


@pytest.mark.parametrize("spacing", ["mixed", "quantile"])
def test_a_rare_penalty_is_not_averaged_with_usual_rewards(spacing):
    rewards = np.append(np.random.default_rng(0).normal(size=10_000), [-100] * 3)
    bins = Bins.fit(rewards.astype(np.float32)[:, None], 20, spacing)
    assert bins.values[0, 0] == -100
    assert -4 < bins.values[0, 1] < -1
    assert not bins.empty.any()


def test_the_default_bins_blur_neither_the_rare_nor_the_usual():
    rng = np.random.default_rng(0)
    upright, swinging = rng.normal(0, 0.1, 17_000), rng.uniform(-8, 8, 3000)
    speeds = np.append(upright, swinging).astype(np.float32)[:, None]
    bins = Bins.fit(speeds, 100, TrajectoryConfig.spacing)
    assert not bins.empty.any()
    # Twice what equal widths or equal counts would give, and a little for the gaps between values.
    assert np.diff(bins.starts[0, 1:]).max() < 2.1 * 16 / 100
    assert np.bincount(bins.encode(speeds, EVERY).ravel()).max() < 2.1 * 20_000 / 100
