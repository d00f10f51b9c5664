"""Constant channels and outliers in the data."""

import warnings

import gymnasium
import numpy as np
import pytest

import fastdt
from fastdt import Policy, TrajectoryBuffer
from fastdt.interop import load_checkpoint
from fastdt.training.parts.channels import is_outlier

pytestmark = pytest.mark.usefixtures("no_curves")

BRIEF = {"steps": 3, "width": 16, "n_layers": 1, "context": 2, "batch_size": 32, "dropout": 0}
LEARNS = BRIEF | {"steps": 150, "learning_rate": 1e-2}


def steps(seed=0):
    """[episodes, steps, size]. The action follows the first channel."""
    observations = np.random.default_rng(seed).uniform(-1, 1, (30, 40, 3)).astype(np.float32)
    return observations, observations[..., :1] / 2


def trained(observations, actions, out, **settings):
    data = TrajectoryBuffer(10_000)
    for index, episode in enumerate(zip(observations, actions, strict=True)):
        data.add_episode(*episode, np.full(len(episode[1]), index / 100))
    return Policy.load(fastdt.train(data, out, **BRIEF | settings).checkpoint, seed=0)


def first_actions(policy, observations):
    return np.array([policy.act(row, first=True) for row in observations])


@pytest.mark.parametrize("settings", [{}, {"model": "trajectory", "bins": 8}])
@pytest.mark.parametrize(("value", "jitter"), [(0, 0), (24_100, 0), (-3e5, 0.04), (0, 1e-16)])
def test_a_constant_channel_has_no_influence_and_is_named(tmp_path, value, jitter, settings):
    observations, actions = steps()
    observations[..., 1] = value + jitter * observations[..., 1]
    with pytest.warns(UserWarning, match=r"constant in the data: obs\[1\]$"):
        trained(observations, actions, tmp_path, **settings)
    played = [
        first_actions(Policy.load(tmp_path, seed=0), [[x, other, 0] for x in (-0.5, 0, 0.5)])
        for other in (value, value * 1.001 + 1, -1e9)
    ]
    np.testing.assert_array_equal(played[1:], [played[0]] * 2)


def test_a_channel_that_is_constant_in_the_best_episodes_has_no_influence(tmp_path):
    observations, actions = steps()
    observations[15:, :, 2] = 4
    with pytest.warns(UserWarning, match=r"obs\[2\]"):
        policy = trained(observations, actions, tmp_path, best_fraction=0.3)
    np.testing.assert_array_equal(*first_actions(policy, [[0.3, 0, 4], [0.3, 0, 0]]))


def test_the_keys_of_a_dict_are_named(tmp_path):
    observations, actions = steps()
    parts = [{"arm": x * [0, 0, 1], "volts": 0 * x[:, 0] + 24} for x in observations]
    with pytest.warns(UserWarning, match=r": obs\['arm'\]\[0:2\], obs\['volts'\]\[0\]$"):
        trained(parts, actions, tmp_path)


def test_a_signal_in_small_units_is_learned(tmp_path):
    observations, actions = steps()
    policy = trained(observations * 1e-9, actions, tmp_path, **LEARNS)
    assert abs(first_actions(policy, observations[0] * 1e-9) - actions[0]).mean() < 0.05


def test_a_flag_that_is_set_once_is_neither_constant_nor_an_outlier(tmp_path):
    observations, actions = steps()
    observations[..., 1] = 0
    observations[7, 7, 1] = 255
    with warnings.catch_warnings(action="error", category=UserWarning):
        policy = trained(observations, actions, tmp_path)
    assert np.ptp(first_actions(policy, [[0, 0, 0], [0, 255, 0]])) > 0


@pytest.mark.parametrize(("value", "every"), [(9999, 1200), (-1e30, 1200), (-9999, 7)])
def test_a_sentinel_among_the_observations_sets_no_scale(tmp_path, value, every):
    observations, actions = steps()
    observations.reshape(-1, 3)[3::every, 0] = observations.reshape(-1, 3)[5::every, 2] = value
    with pytest.warns(UserWarning, match=r"outliers .* obs\[0\], obs\[2\]"):
        policy = trained(observations, actions, tmp_path, **LEARNS)
    np.testing.assert_allclose(policy.checkpoint.acting.state_std, 3**-0.5, rtol=0.1)
    unseen, expected = (x[0] for x in steps(seed=1))
    assert abs(first_actions(policy, unseen) - expected).mean() < 0.05
    if every < 100:  # it has also learned to act while the other channel is missing
        unseen[:, 2] = value
        assert abs(first_actions(policy, unseen) - expected).mean() < 0.1


def test_a_sentinel_among_the_actions_sets_no_scale(tmp_path):
    observations, actions = steps()
    actions[3, 3] = 9999
    with pytest.warns(UserWarning, match=r"action\[0\] .* 1 of 1,200 steps, .* 9999"):
        policy = trained(observations, actions, tmp_path, **LEARNS)
    assert abs(first_actions(policy, observations[0]) - actions[0]).mean() < 0.05


@pytest.mark.parametrize("discrete", [False, True])
def test_actions_that_may_be_sentinels_are_refused(tmp_path, discrete):
    observations, actions = steps()
    if discrete:
        actions = (actions[..., 0] > 0).astype(int)
    actions[: 1 if discrete else 30, 3] = 9999
    with pytest.raises(ValueError, match=r"like 9999\. If those mark missing values"):
        trained(observations, actions, tmp_path)


def test_ordinary_distributions_have_no_outliers():
    rng, n = np.random.default_rng(0), 20_000
    switch = (rng.random(n) < 0.01) + rng.normal(0, 1e-3, n)
    sparse = (rng.random(n) < 0.002) * rng.uniform(0, 500, n)
    usual = rng.normal(1000, 300, n), rng.exponential(100, n), rng.integers(2, size=n) * 255
    for column in (switch, sparse, *usual):
        assert not is_outlier(column).any()


def test_a_constant_action_that_is_executed_otherwise_has_no_influence(tmp_path):
    observations, actions = steps()
    policy = trained(observations, np.concatenate([actions, 0 * actions + 2], -1), tmp_path)
    following = []
    for executed in ([0.1, 2], [0.1, 2.5]):
        policy.act(np.zeros(3), first=True)
        following.append(policy.act(np.zeros(3), 0, executed=executed))
    np.testing.assert_array_equal(*following)


@pytest.mark.parametrize("varies", [False, True])
def test_further_training_learns_a_channel_that_has_begun_to_vary(tmp_path, varies):
    observations, actions = steps()
    still = observations * [0, 1, 1] + [500, 0, 0]
    with pytest.warns(UserWarning, match="constant"):
        start = trained(still, actions, tmp_path / "start")
    later = observations if varies else still + np.array([1, 0, 0])
    policy = trained(later, actions, tmp_path, init=start, **LEARNS)
    low, high = first_actions(policy, [[-0.8, 0, 0], [0.8, 0, 0]])[:, 0]
    assert high - low == (pytest.approx(0.8, abs=0.1) if varies else 0)


@pytest.mark.parametrize("method", ["ppo", "upside-down"])
def test_learning_online_ignores_a_constant_channel(tmp_path, method):

    def make():
        space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
        env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
        return gymnasium.wrappers.TransformObservation(env, lambda x: np.float32([*x, 24.1]), space)

    if "Battery-v0" not in gymnasium.registry:
        gymnasium.register("Battery-v0", make)
    with pytest.warns(UserWarning, match=r"until that changes: obs\[3\]"):
        fastdt.learn(method, tmp_path, env="Battery-v0", steps=3, eval_episodes=0)
    policy = Policy(load_checkpoint(tmp_path))
    np.testing.assert_array_equal(*first_actions(policy, [[1, 0, 0, 24.1], [1, 0, 0, 12]]))
