"""Tests that test_loops.py runs in d3rlpy's own environment."""

import copy

import numpy as np
import pytest
from d3rlpy import PositionEncodingType, algos, dataset, models
from d3rlpy import preprocessing as scalers

from fastdt import accelerate
from fastdt.interop.accelerate.imported import SETTLING_CALLS
from support import loops, packages
from support.loops import Sizes
from support.twins import Twins
from tests.accelerate.examples import assert_same_action_before_and_after

SIZES = Sizes()
IMAGE = (2, 20, 20)
LOW, HIGH = np.array([-1.0, 0.0, -3.0]), np.array([2.0, 1.0, 3.0])
OPTIONS = {
    "script": {},
    "short_table": {"max_timestep": 9, "observation_scaler": None},
    "scalers": {
        "encoder_factory": models.VectorEncoderFactory([20, 32], use_batch_norm=True),
        "observation_scaler": scalers.MinMaxObservationScaler(np.full(5, -3.0), np.arange(1.0, 6)),
        "action_scaler": scalers.MinMaxActionScaler(LOW, HIGH),
        "reward_scaler": scalers.StandardRewardScaler(mean=3590, std=5),
    },
    "global": {
        "position_encoding_type": PositionEncodingType.GLOBAL,
        "reward_scaler": scalers.ClipRewardScaler(high=3599, multiplier=0.001),
        "max_timestep": 14,
    },
    "discrete": {"discrete": True},
    "pixels": {
        "discrete": True,
        "state_shape": IMAGE,
        "encoder_factory": models.PixelEncoderFactory([[4, 4, 2], [6, 3, 1]], feature_size=32),
        "observation_scaler": scalers.PixelObservationScaler(),
    },
}


def window(n_steps, rng):
    actions, returns = rng.normal(size=(n_steps, SIZES.actions)), rng.normal(size=(n_steps, 1))
    states = rng.normal(size=(n_steps, SIZES.state))
    return algos.TransformerInput(states, actions, returns, 1000 * returns, np.arange(n_steps))


@pytest.mark.parametrize("name", OPTIONS)
def test_whole_episodes(name):
    twins = Twins(packages.d3rlpy, SIZES, **OPTIONS[name])
    for n_steps in (20, 3):
        loops.d3rlpy(twins, SIZES, n_steps, OPTIONS[name].get("state_shape"))
    assert twins.n_declined == 0


def test_predict_on_any_window():
    twins, rng = Twins(packages.d3rlpy, SIZES), np.random.default_rng(0)
    for n_steps in (1, 4, 11):
        inpt = window(n_steps, rng)
        np.testing.assert_allclose(*(model.algo.predict(inpt) for model in twins), atol=1e-5)
    assert twins.n_declined == 0


def test_a_changed_scaler_is_picked_up():
    twins = Twins(packages.d3rlpy, SIZES)
    loops.d3rlpy(twins, SIZES, 3)
    for wrapper in twins:
        wrapper.algo.config.reward_scaler.multiplier = 0.002
    loops.d3rlpy(twins, SIZES, SETTLING_CALLS + 5)
    assert twins.n_declined == SETTLING_CALLS


def test_training_and_saving_go_on(tmp_path):
    wrapper, rng = packages.d3rlpy(SIZES), np.random.default_rng(0)
    algo, inpt = accelerate(wrapper.algo), window(6, rng)
    before, steps = algo.predict(inpt), window(30, rng)
    data = dataset.MDPDataset(steps.observations, steps.actions, steps.rewards, np.arange(30) == 29)
    for _ in range(3):
        algo.update(data.sample_trajectory_batch(4, SIZES.context))
    algo.save(str(tmp_path / "model.d3"))
    plain = copy.deepcopy(algo)
    assert not np.array_equal(plain.predict(inpt), before)
    for _ in range(SETTLING_CALLS + 3):
        np.testing.assert_allclose(algo.predict(inpt), plain.predict(inpt), atol=1e-5)
    assert algo.predict.patch.imported.adapter is not None


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    packages.d3rlpy(SIZES).algo.save("model.d3")
    assert_same_action_before_and_after("d3rlpy", observation=np.ones(SIZES.state))


def test_refusals():
    with pytest.raises(ValueError, match="no weights yet"):
        accelerate(algos.DecisionTransformerConfig().create(device="cpu:0"))
    with pytest.raises(ValueError, match="encoder 'simba'"):
        accelerate(packages.d3rlpy(SIZES, encoder_factory=models.SimBaEncoderFactory(32, 32)))
