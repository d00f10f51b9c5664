"""Training a Trajectory Transformer, and the commands on its checkpoints."""

import os
import signal

import numpy as np
import pytest
import torch

import fastdt
from fastdt import Policy, TrajectoryBuffer
from fastdt.bins import Bins
from fastdt.models.trajectory_transformer import TrajectoryTransformer
from tests.planning.models import tiny
from tests.training.runs import TINY, interrupt_at, logged, random_data, same_weights, weights_in

SETTINGS = TINY | {"model": "trajectory", "bins": 8, "context": 3, "beam_width": 4, "horizon": 3}


@pytest.mark.parametrize("attention", ["window", "sliding"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, attention):
    fastdt.train(random_data(), tmp_path / "whole", attention=attention, **SETTINGS)
    interrupt_at(monkeypatch, 5, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fastdt.train(random_data(), tmp_path / "broken", attention=attention, **SETTINGS)
    assert not same_weights(tmp_path / "whole", tmp_path / "broken")
    fastdt.train(random_data(), tmp_path / "broken", resume=True)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_the_loss_weighs_actions_and_values_exclude_their_own_reward(tmp_path):
    data, start = TrajectoryBuffer(9), tiny(discount=0.5)
    state, action = np.array([[0.3, -1]]), np.array([[0.5, -0.5]])
    data.add_episode(state, action, [1.0], terminated=True)
    # Windows start at this step, or at one of the two still ones that follow its termination.
    steps = np.array([[*state[0], *action[0], reward, 0] for reward in (-2, 0, 0)])
    tokens = torch.from_numpy(Bins.of(start.weights).encode(steps, slice(None)))
    model, sums = TrajectoryTransformer.from_checkpoint(start), 0
    for window in (tokens, tokens[1:], tokens[2:]):
        log_p = model(window[None]).flatten(0, 2)[:-1].log_softmax(-1).detach()
        weights = torch.tensor([1.0, 1, 7, 7, 1, 1] * len(window))[1:]
        losses = -log_p.gather(1, window.flatten()[1:, None])[:, 0]
        sums += np.array([losses @ weights, weights.sum()])
    settings = {"batch_size": 3000, "steps": 1, "dropout": 0, "action_weight": 7}
    fastdt.train(data, tmp_path, init=start, termination_reward=-2, **settings)
    assert logged(tmp_path, "loss")[1] == pytest.approx(sums[0] / sums[1], rel=0.005)


def test_every_position_of_the_window_is_trained(tmp_path):
    start = tiny(state_shape=(3,), n_actions=1)
    fastdt.train(random_data(), tmp_path, init=start, steps=2, weight_decay=0)
    assert (weights_in(tmp_path)["positions"] != start.weights["positions"]).any(1).all()


def test_it_plans_around_a_termination_for_a_later_reward(tmp_path):
    """Choice 0 pays 1 and ends the episode. Choice 1 pays 8, but only the third time."""
    data = TrajectoryBuffer(99)
    for actions, last in ([0], 1), ([1, 0], 1), ([1, 1, 0], 1), ([1, 1, 1], 8):
        states = np.append(np.arange(len(actions)), -1.0)[:, None]
        data.add_episode(states, actions, [0] * (len(actions) - 1) + [last], terminated=True)
    settings = {"steps": 150, "batch_size": 32, "learning_rate": 0.02, "dropout": 0}
    fastdt.train(data, tmp_path, discount=0.5, **SETTINGS | settings)
    policy = Policy.load(tmp_path, horizon=4)
    assert policy.act([0]) == 1
    plan = policy.plan()
    assert plan.actions[:3].tolist() == [1, 1, 1]
    assert plan.observations[:, 0].tolist() == [0, 1, 2, -1]
    assert plan.rewards == pytest.approx([0, 0, 8, 0], abs=0.2)
    assert plan.values[1:] == pytest.approx([(1 + 8) / 2, 0, 0], abs=0.7)  # as the data went on
    assert data.discount == 1 and data.n_steps == 9  # the caller's buffer is as it was


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({}, {"model": None}, "Trajectory Transformer's setting"),
        ({}, {"model": "tree"}, "model must be one of"),
        ({}, {"target_return": 3}, "no setting 'target_return'"),
        ({}, {"discount": 0}, "discount must be"),
        ({}, {"bins": 1}, "bins must be between 2"),
        ({}, {"context": 1}, "context must be between 2"),
        ({"choices": 9}, {}, "bins must be between 9"),
        ({"obs_shape": (1, 8, 8)}, {}, "not images"),
        ({}, {"init": tiny(), "model": "decision"}, "has model='trajectory'"),
        ({}, {"init": tiny(width=16, n_heads=2)}, "bins is 7 in the starting checkpoint"),
    ],
)
def test_bad_settings_are_refused(tmp_path, data, settings, message):
    with pytest.raises(ValueError, match=message):
        fastdt.train(random_data(**data), tmp_path, **SETTINGS | settings)
    assert not (tmp_path / "policy.safetensors").exists()
