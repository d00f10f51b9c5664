"""Upside-down RL, and policies that count down to a horizon."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdt import Policy, learn
from fastdt.interop import load_checkpoint
from fastdt.latency import synthetic_inputs
from fastdt.training.parts.batches import ToModelUnits
from tests.episodes import SMALL, assert_close, play, random_checkpoint, random_episode
from tests.training.online import assert_resumes_exactly, buffer_in
from tests.training.runs import random_data

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.mark.parametrize(
    ("restarts", "counted"), [(False, [3, 2, 1, 1, 1]), (True, [3, 2, 1, 3, 2])]
)
def test_the_steps_left_follow_the_observation(tmp_path, restarts, counted):
    episode = random_episode(length=5)
    episode.observations[:, -1] = counted
    expected = play(Policy(random_checkpoint()), episode)
    shorter = episode._replace(observations=episode.observations[:, :-1])
    policy = Policy(random_checkpoint(horizon=9, horizon_restarts=restarts))
    policy.act(*next(synthetic_inputs(policy.checkpoint)))
    policy.reset(horizon=3)
    assert_close(play(policy, shorter), expected)
    assert_close(play(Policy.load(policy.save(tmp_path)), shorter), expected)


def test_each_environment_counts_for_itself_and_a_refused_call_does_not_count():
    spec, obs = replace(SMALL, context=1, n_timesteps=0), np.ones((2, 4))
    policy, plain = (
        Policy(random_checkpoint(spec, horizon=9), num_envs=3),
        Policy(random_checkpoint(spec)),
    )
    policy.reset(horizon=[4, 5, 6])
    policy.act(obs, env_ids=[2, 0])
    for refused, message in [
        (lambda: policy.act(obs * np.nan, env_ids=[2, 0]), "NaN"),
        (lambda: policy.act(obs, env_ids=[2, 3]), "env_ids"),
        (lambda: policy.act(obs), r"expected \(3, 4\)"),
        (lambda: policy.reset(np.nan, horizon=2), "NaN"),
        (lambda: policy.reset(horizon=0), "whole number"),
        (lambda: policy.reset(horizon=[1, 2]), "shape"),
        (lambda: plain.reset(horizon=2), "not trained to read a horizon"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused()
    actions = policy.act(np.ones((3, 4)), first=[True, False, False])
    assert_close(actions, [plain.act([1, 1, 1, 1, left]) for left in (4, 5, 5)])


def test_training_reads_the_steps_left_as_acting_does():
    start = random_checkpoint(horizon=9, state_mean=0, state_std=2)
    windows = random_data((4,), 3).sample(50, 4, normalize=False, seed=0)
    batch = ToModelUnits(start.model, start.acting, torch.device("cpu"))(windows)
    assert_close(2 * batch.states, np.dstack([windows.observations, windows.horizons]))


def test_resuming_with_continuous_actions(tmp_path, monkeypatch):
    def start(out, **settings):
        pendulum = {"env": "Pendulum-v1", "env_options": {"max_episode_steps": 5}}
        learn("upside-down", out, random_episodes=4, buffer_episodes=6, **pendulum, **settings)

    assert_resumes_exactly(start, tmp_path, monkeypatch)


def test_the_default_command_is_what_the_best_episodes_did(fastdt, tmp_path):
    flags = "--env=CartPole-v0", "--steps=2", "--command-episodes=3", "--buffer-episodes=70"
    report = json.loads(fastdt("learn", "upside-down", "--out", tmp_path, *flags, "--json"))
    returns, acting = buffer_in(tmp_path).episodes.returns, load_checkpoint(tmp_path).acting
    assert len(returns) == 70
    assert acting.target_return == np.sort(returns)[-3:].mean()
    assert acting.horizon == round(acting.target_return)  # a step pays 1
    evaluated = json.loads(fastdt("eval", tmp_path, "--episodes=10", "--json"))
    assert evaluated["mean_return"] == report["mean_return"]
