"""A policy that fastdt trains follows its target without rewards."""

import numpy as np
import pytest

import fastdt
from fastdt import Policy
from fastdt.interop import load_checkpoint
from tests.training.runs import TINY, logged, random_data

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.mark.parametrize("discrete", [False, True])
def test_the_target_is_met_without_rewards(tmp_path, discrete):
    """Working pays the price on show. Each episode works at first, and then rests."""
    rng, data = np.random.default_rng(0), fastdt.TrajectoryBuffer(10_000)
    for _ in range(400):
        prices, works = rng.uniform(50, 150, 10), np.arange(10) < rng.integers(10)
        actions = works.astype(int) if discrete else works[:, None].astype(float)
        data.add_episode(prices[:, None], actions, prices * works)
    sizes = {"width": 32, "n_layers": 1, "context": 1, "dropout": 0}
    fastdt.train(data, tmp_path, steps=400, learning_rate=1e-2, **sizes)
    assert logged(tmp_path, "reward_loss")[400] < 0.02

    policy = Policy.load(tmp_path, num_envs=50)
    for target in (200, 500):
        policy.reset(target)
        prices = rng.uniform(50, 150, (10, 50))
        earned = sum(row * policy.act(row[:, None]).ravel() for row in prices)
        assert abs(earned - target).mean() < 80  # less than one step's pay


@pytest.mark.parametrize(
    "settings", [{"delayed_rewards": True}, {"behavior_cloning": True}, {"reward_weight": 0}]
)
def test_a_policy_gets_no_head_that_it_would_not_use(tmp_path, settings):
    fastdt.train(random_data(), tmp_path, **TINY | settings)
    assert not load_checkpoint(tmp_path).model.reward_head


def test_a_starting_checkpoint_gains_or_loses_the_head(tmp_path):
    start = fastdt.train(random_data(), tmp_path / "0", reward_weight=0, **TINY).checkpoint
    for weight in (None, 0):
        out = tmp_path / f"after {weight}"
        start = fastdt.train(
            random_data(), out, init=start, steps=1, reward_weight=weight
        ).checkpoint
        assert load_checkpoint(start).model.reward_head == (weight is None)
