"""The goal-conditioned Decision Transformer, and hindsight experience replay."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdt import Policy, TrajectoryBuffer, finetune, learn, train
from fastdt.envs import evaluate
from fastdt.interop import load_checkpoint
from fastdt.models import DecisionTransformer
from fastdt.spec import Space
from fastdt.training.methods.her import HERConfig, bellman_target
from fastdt.training.parts.off_policy import TransitionBatch, feedforward
from tests import episodes
from tests.episodes import assert_close
from tests.training.online import assert_resumes_exactly
from tests.training.runs import random_data

BITS = {"env": "fastdt/BitFlip-v0", "goal_tolerance": 0, "goal_ends_episode": True}
POINT = {"env": "fastdt/PointMass-v0", "env_options": {"max_steps": 4}, "goal_tolerance": 0.05}
SMALL = {"width": 16, "n_layers": 1, "random_episodes": 8}

pytestmark = pytest.mark.usefixtures("no_curves")


def walks():
    """Random steps on a line, with a goal that is always the same and never reached."""
    rng, data = np.random.default_rng(0), TrajectoryBuffer(1000)
    for moves in rng.choice([-1.0, 1.0], (200, 2, 1)):
        path = np.cumsum([[0], *moves], 0)
        observations = {"achieved_goal": path, "desired_goal": np.full_like(path, 3)}
        data.add_episode(observations, moves, np.full(2, -1))
    return data


def test_a_transformer_learns_goals_that_the_data_never_pursued(tmp_path):
    model = {"width": 16, "n_layers": 1, "context": 1, "n_timesteps": 0, "dropout": 0}
    goals = {"hindsight": "final", "hindsight_share": 1, "goal_tolerance": 0.1}
    train(walks(), tmp_path, steps=60, learning_rate=1e-2, **model, **goals)
    train(walks(), tmp_path, steps=61, resume=True)
    policy = Policy.load(tmp_path, num_envs=2)
    assert policy.checkpoint.acting.target_return == 0  # the stored returns are all -2
    policy.reset(-1)
    actions = policy.act({"achieved_goal": [[0], [0]], "desired_goal": [[-2], [2]]})
    np.testing.assert_allclose(actions, [[-1], [1]], atol=0.3)


def test_goals_that_never_move_or_only_jitter_keep_their_proportions(tmp_path):
    rng, data = np.random.default_rng(0), TrajectoryBuffer(1000)
    path = rng.normal(0, [0.01, 1e-5], (1001, 2))
    data.add_episode({"achieved_goal": path, "desired_goal": 0 * path}, path[1:], np.zeros(1000))
    train(data, tmp_path, hindsight="future", goal_tolerance=1, goal_ends_episode=False, steps=1)
    std = Policy.load(tmp_path).checkpoint.acting.state_std
    np.testing.assert_allclose(std, np.array([0.01, 0.001] * 2) / np.sqrt(2), rtol=0.1)


def tune_on_goals(out, **acting):
    """From one episode that stays at its goal, and many that drift away from theirs."""
    data, path = TrajectoryBuffer(1000), np.arange(5)[:, None] * [0.1, 0]
    for speed in [0] + [1] * 50:
        observations = {"achieved_goal": speed * path, "desired_goal": 0 * path}
        data.add_episode(observations, np.tile([speed, 0.0], (4, 1)), np.full(4, -speed))
    keys = tuple(Space(key, (2,)) for key in observations)
    spec = replace(episodes.SMALL, state_shape=(4,), n_actions=2, n_layers=1)
    start = episodes.random_checkpoint(spec, observation_keys=keys, target_return=-9, **acting)
    brief = {"steps": 1, "eval_episodes": 1, "batch_size": 8, "episodes_per_round": 1}
    finetune(start, data, out, hindsight="future", **POINT, **brief)


def test_one_near_goal_does_not_raise_the_fine_tuned_target(tmp_path):
    tune_on_goals(tmp_path)
    assert load_checkpoint(tmp_path).acting.target_return == -9


def test_fine_tuning_refuses_to_relabel_delayed_rewards_before_it_writes(tmp_path):
    with pytest.raises(ValueError, match="delayed_rewards"):
        tune_on_goals(tmp_path, delayed_rewards=True)
    assert list(tmp_path.glob("[!.]*")) == []


def test_dqn_learns_to_flip_bits(tmp_path):
    settings = BITS | {"env_options": {"n_bits": 4}, "n_layers": 1, "batch_size": 64}
    learn("her", tmp_path, steps=200, eval_episodes=0, learning_rate=1e-2, **settings)
    played = evaluate(Policy.load(tmp_path, num_envs=20), episodes=100, env_options={"n_bits": 4})
    assert np.mean(np.add(played.returns, played.lengths)) > 0.9  # a success saves one step's cost


@pytest.mark.parametrize("task", [BITS, POINT], ids=["dqn", "ddpg"])
def test_resuming_restores_every_network(tmp_path, monkeypatch, task):
    def start(out, **settings):
        learn("her", out, **task, **SMALL, **settings)

    assert_resumes_exactly(start, tmp_path, monkeypatch)


def test_the_engine_runs_the_network_that_was_trained(fastdt, tmp_path):
    flags = "--env=FetchReach-v4", "--goal-tolerance=0.05", "--steps=5", "--eval-episodes=0"
    flags += "--random-episodes=1", "--episodes-per-round=1", "--learning-rate=0.03"
    report = json.loads(fastdt("learn", "her", "--out", tmp_path, *flags, "--json"))
    checkpoint = load_checkpoint(report["checkpoint"])
    acting, policy = checkpoint.acting, Policy(checkpoint)
    states = torch.from_numpy(np.random.default_rng(0).standard_normal((3, 16), np.float32))
    expected = feedforward(DecisionTransformer.from_checkpoint(checkpoint), states).tanh().detach()
    for state, action in zip(states.numpy(), expected, strict=True):
        parts = np.split(state * acting.state_std + acting.state_mean, [3, 6])
        obs = dict(zip(("achieved_goal", "desired_goal", "observation"), parts, strict=True))
        assert_close(policy.act(obs), action.numpy())


def test_values_stop_at_the_goal_and_stay_possible():
    config = HERConfig(discount=0.5, **POINT)
    rewards, terminated = torch.tensor([-1.0, 0, -1, 0]), torch.tensor([False, True, False, False])
    steps, following = (
        TransitionBatch(None, None, rewards, None, terminated, None),
        torch.tensor([-1.0, -1, -9, 9]),
    )
    assert bellman_target(steps, following, config).tolist() == [-1.5, 0, -2, 0]
    dense = replace(config, goal_reward="dense")
    assert bellman_target(steps, following, dense).tolist() == [-1.5, 0, -5.5, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (POINT | {"env": "Pendulum-v1", "env_options": {}}, "Pendulum-v1 has no goals"),
        (POINT | {"goal_tolerance": None}, "needs goal_tolerance"),
        (POINT | {"goal_tolerance": 1}, "earned -1, but goal_reward='sparse'"),
        (POINT | {"goal_reward": "success"}, "earned -1, but goal_reward='success'"),
        (BITS | {"env_options": {"n_bits": 2}, "goal_ends_episode": False}, "episodes end at"),
        (POINT | {"context": 4}, "no setting 'context'"),
        (POINT | {"discount": 1}, "discount must be"),
    ],
)
def test_hindsight_replay_refuses_before_any_update(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        learn("her", tmp_path, **SMALL | settings)
    assert [file.name for file in tmp_path.glob("[!.]*")] == []


def test_a_dataset_without_goals_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the dataset has no goals"):
        train(random_data(), tmp_path, hindsight="future", goal_tolerance=1)
