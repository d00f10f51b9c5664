"""What the caller asked for holds: without rewards, after a refresh, and in a forked child."""

import multiprocessing
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdt import Policy
from fastdt.models import DecisionTransformer
from tests.episodes import (
    MEMORY_VARIANTS,
    SMALL,
    VARIANTS,
    assert_close,
    play,
    random_checkpoint,
    random_episode,
)
from tests.planning.models import tiny


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    "spec",
    [
        *(VARIANTS[name] for name in ("small", "online_dt", "d3rlpy_discrete", "min_dt")),
        replace(MEMORY_VARIANTS["coberl"], return_token=True),
    ],
)
def test_a_missing_reward_is_the_one_predicted_for_the_executed_action(spec, device):
    spec, n = replace(spec, reward_head=True), spec.context
    checkpoint = random_checkpoint(spec, state_mean=0, state_std=1, reward_scale=7)
    model = DecisionTransformer.from_checkpoint(checkpoint)
    bare, told = (Policy(checkpoint, device=device) for _ in range(2))
    observations, rng = random_episode(spec, n).observations, np.random.default_rng(0)
    discrete = spec.head == "categorical"
    executed = rng.integers(3, size=n) if discrete else rng.uniform(-1, 1, (n, 3))
    actions = np.eye(3)[executed] if discrete else executed
    returns, reward = [30.0], None
    for t in range(n):
        last = executed[t - 1]
        action = bare.act(observations[t], executed=last)
        assert_close(action, told.act(observations[t], reward, executed=last))
        floats = np.array(returns) / 20, observations[: t + 1], actions[: t + 1]
        inputs = [torch.tensor(x, dtype=torch.float32)[None] for x in floats]
        outputs = model(*inputs, torch.arange(t + 1)[None], all_heads=True)[0, -1].detach().numpy()
        reward = 7 * (outputs[-4:-1] @ actions[t] + outputs[-1])
        returns.append(returns[-1] - reward)


def test_each_environment_keeps_its_own_prediction():
    checkpoint = random_checkpoint(replace(SMALL, reward_head=True), reward_scale=7)
    many, alone = Policy(checkpoint, num_envs=3), [Policy(checkpoint) for _ in range(3)]
    for step, ids in enumerate([[0, 1, 2], [2, 0], [1], [2, 1, 0]]):
        obs = random_episode(SMALL, len(ids), step).observations
        expected = [alone[env].act(row) for env, row in zip(ids, obs, strict=True)]
        assert_close(many.act(obs, env_ids=ids), expected)


def test_without_a_reward_head_a_missing_reward_is_zero_and_is_named_once():
    checkpoint, obs = random_checkpoint(), np.ones(5)
    bare, told = Policy(checkpoint), Policy(checkpoint)
    with pytest.warns(UserWarning, match="no reward") as said:
        for _ in range(2):
            assert_close([bare.act(obs) for _ in range(3)], [told.act(obs, 0) for _ in range(3)])
            bare.refresh(checkpoint), told.reset()
    assert [each.filename for each in said] == [__file__]


@pytest.mark.parametrize(
    ("model", "acting", "first"),
    [
        ({}, {}, True),
        ({"reward_head": True}, {}, False),
        ({"return_token": False}, {}, False),
        ({}, {"delayed_rewards": True}, False),
    ],
)
def test_a_reward_that_is_not_needed_is_not_missed(model, acting, first):
    policy = Policy(random_checkpoint(replace(SMALL, **model), **acting))
    with warnings.catch_warnings(action="error"):
        actions = [policy.act(np.ones(5), first=first) for _ in range(3)]
    assert np.isfinite(actions).all()


def test_observations_are_clipped_but_must_be_finite():
    bounds = {"state_low": (-1, -1e38, 0, 0, 0), "state_high": (1, 1e38, 0, 0, 0)}
    clipping, plain = Policy(random_checkpoint(**bounds)), Policy(random_checkpoint())
    assert_close(clipping.act([1e30, 50, -3, 4, 0]), plain.act([1, 50, 0, 0, 0]))
    for value in (np.inf, np.nan):
        with pytest.raises(ValueError, match="observation value 2"):
            clipping.act([0, 0, value, 0, 0], 0)


def test_a_refresh_keeps_what_was_set_and_takes_the_rest(tmp_path):
    spec, episode = VARIANTS["online_dt"], random_episode()
    old = random_checkpoint(spec, sample=True).save(tmp_path)
    new = random_checkpoint(spec, seed=1, sample=True, target_return=-9)
    for options, target, expected in [({}, None, -9), ({}, 4, 4), ({"target_return": 6}, None, 6)]:
        policy = Policy.load(old, sample=False, attention="sliding", **options)
        policy.reset(target)
        policy.refresh(new)
        assert policy.checkpoint.acting.target_return == expected
        fresh = Policy.load(
            new.save(tmp_path / "new"), sample=False, attention="sliding", target_return=expected
        )
        assert_close(play(policy, episode), play(fresh, episode))
        assert_close(
            play(Policy(policy.checkpoint), episode)[0],
            fresh.act(*episode.observations[:1], first=True),
        )


def test_a_refresh_keeps_each_environments_target_and_horizon():
    old, new = (random_checkpoint(seed=i, horizon=5 + i, target_return=30 + i) for i in (0, 1))
    policy, fresh, obs = Policy(old, num_envs=3), Policy(new, num_envs=3), np.ones((3, 4))
    for each in (policy, fresh):
        each.reset(torch.tensor([3.0, -40.0]), env_ids=[2, 0])
        each.reset(horizon=2, env_ids=[0])
    policy.refresh(new)
    assert_close(policy.act(obs), fresh.act(obs))
    assert policy.checkpoint.acting == new.acting
    policy.reset(horizon=9)
    assert policy.checkpoint.acting.horizon == 9


def test_a_seeded_policy_stays_repeatable_after_a_refresh():
    checkpoint, episode = random_checkpoint(VARIANTS["online_dt"], sample=True), random_episode()
    one, other = (Policy(checkpoint, seed=3) for _ in range(2))
    before = play(one, episode)
    one.refresh(checkpoint), other.refresh(checkpoint)
    assert_close(after := play(one, episode), play(other, episode))
    assert not np.allclose(before, after)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("plans", [False, True])
@pytest.mark.parametrize(("seed", "n_distinct"), [(None, 3), (5, 1)])
def test_forked_children_draw_their_own_actions_unless_seeded(plans, seed, n_distinct):
    checkpoint = random_checkpoint(VARIANTS["online_dt"], sample=True)
    if plans:
        checkpoint = tiny(beam_width=1, samples=1, discard=0)
    policy = Policy(checkpoint, seed=seed, background=False)
    obs, fork = np.ones(checkpoint.model.state_size), multiprocessing.get_context("fork")
    policy.act(obs)
    results = fork.SimpleQueue()

    def go_on():
        results.put(np.array([policy.act(obs, 0) for _ in range(40)]).tobytes())

    for child in [fork.Process(target=go_on) for _ in range(2)]:
        child.start()
        child.join()
        assert child.exitcode == 0
    go_on()
    assert len({results.get() for _ in range(3)}) == n_distinct
