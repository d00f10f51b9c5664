"""After a swap, the actions are those of the new model given the same history."""

import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from fastdt import Policy
from fastdt.engines.create import create_engine
from tests.episodes import (
    MEMORY_VARIANTS,
    SMALL,
    VARIANTS,
    assert_close,
    model_actions,
    play,
    random_checkpoint,
    random_episode,
)
from tests.planning.models import tiny as tiny_planner

ALL = VARIANTS | MEMORY_VARIANTS
OBS = np.linspace(-1, 1, 5)


def play_with_swap(policy, episode, step, source):
    steps = iter(range(1, len(episode.rewards) + 1))
    return play(policy, episode, lambda: next(steps) == step and policy.swap(source))


def following(checkpoint, episode, actions):
    """What that policy does at each step, when told that `actions` were executed."""
    policy, rewards = Policy(checkpoint), [0, *episode.rewards]
    steps = enumerate(episode.observations)
    return np.array([policy.act(x, rewards[t], executed=actions[t - 1]) for t, x in steps])


@pytest.mark.parametrize("variant", [name for name, spec in ALL.items() if not spec.lstm])
@pytest.mark.parametrize("window_is_full", [False, True])
def test_the_new_model_goes_on_with_the_episode(variant, window_is_full):
    spec = ALL[variant]
    old, new = (random_checkpoint(spec, seed) for seed in (0, 1))  # other units too
    step = spec.history_steps + 3 if window_is_full else 2
    episode = random_episode(spec, step + spec.context + 2)
    actions = play_with_swap(Policy(old), episode, step, new)
    assert_close(actions[:step], model_actions(old, episode, actions)[:step])
    assert_close(actions[step:], model_actions(new, episode, actions)[step:])


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"action_scale": 2, "action_offset": 1}, {"action_scale": 5, "return_scale": 7}),
        ({"state_low": -0.1, "state_high": 0.1}, {}),  # the history holds what was clipped away
        ({"delayed_rewards": True}, {}),
        ({}, {"delayed_rewards": True}),
        ({"horizon": 9}, {"horizon": 9, "horizon_restarts": True}),
    ],
)
def test_the_history_is_in_raw_units(old, new, device):
    old = random_checkpoint(replace(SMALL, attention="sliding"), **old)
    new = random_checkpoint(VARIANTS["one_head"], 1, **new)
    episode = random_episode(length=20)
    episode = episode._replace(observations=episode.observations[:, bool(old.acting.horizon) :])
    actions = play_with_swap(Policy(old, device=device), episode, 13, new)
    assert_close(actions[13:], following(new, episode, actions)[13:])


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("variant", ["small", "sliding", "torchrl"])
def test_program_files_swap_in_and_out(tmp_path, variant, device):
    old, new = (random_checkpoint(VARIANTS[variant], seed) for seed in (0, 1))
    files = [Policy(x).save(tmp_path / f"{i}.fastdt") for i, x in enumerate([old, new])]
    episode = random_episode(length=20)
    actions = play_with_swap(Policy.load(files[0], device=device), episode, 14, files[1])
    assert_close(actions[14:], model_actions(new, episode, actions)[14:])


def test_each_environment_keeps_its_own_episode_and_target():
    old, new = random_checkpoint(), random_checkpoint(seed=1, target_return=-5)
    policy, twin = Policy(old, num_envs=11, threads=2), Policy(new, num_envs=11)
    for each in (policy, twin):
        each.reset(np.arange(11.0))
    rng, last = np.random.default_rng(0), np.zeros((11, 3))
    for step in range(40):
        if step == 20:
            policy.swap(new)
        ids = rng.permutation(11)[: rng.integers(1, 11)]
        obs, reward = rng.normal(size=(len(ids), 5)), rng.normal(size=len(ids))
        given = {"first": rng.random(len(ids)) < 0.1, "env_ids": ids}
        expected = twin.act(obs, reward, executed=last[ids], **given)
        last[ids] = policy.act(obs, reward, **given)
        if step >= 20:
            assert_close(last[ids], expected)
    assert policy.checkpoint.weights is new.weights
    assert policy.checkpoint.acting.target_return == old.acting.target_return


@pytest.mark.parametrize("variant", ["online_dt", "coberl"])
def test_a_swap_keeps_the_sampling_and_its_random_numbers(variant):
    spec = replace(ALL[variant], lstm=False, reward_head=True)
    checkpoint = random_checkpoint(spec, sample=True, action_low=-0.1, action_high=0.1)
    episode = random_episode(spec)._replace(rewards=[None] * 17)
    greedy = replace(checkpoint, acting=replace(checkpoint.acting, sample=False))
    actions = play_with_swap(Policy(checkpoint, seed=3), episode, 9, greedy)
    assert_close(actions, play(Policy(checkpoint, seed=3), episode))


@pytest.mark.parametrize("variant", ["small", "sliding", "kzl_atari"])
@pytest.mark.parametrize("pause", [0, 0.001])
def test_swaps_from_another_thread_take_over_between_two_calls(variant, pause):
    checkpoints = [random_checkpoint(ALL[variant], seed) for seed in (0, 1)]
    policy = Policy(checkpoints[0])
    swapper = threading.Thread(target=lambda: [policy.swap(x) for x in checkpoints * 3])
    episode, actions, reward = random_episode(ALL[variant], 50), [], None
    swapper.start()
    while (swapping := swapper.is_alive()) or len(actions) % 50:
        step = len(actions) % 50
        actions.append(policy.act(episode.observations[step], reward, first=step == 0))
        reward = episode.rewards[step]
        time.sleep(pause * swapping)
    policy.prepare()
    assert policy.health().swaps >= 2
    for played in np.reshape(actions, (-1, 50, *np.shape(actions)[1:])):
        errors = [abs(following(x, episode, played) - played).reshape(50, -1) for x in checkpoints]
        assert np.max(errors, 2).min(0).max() < 1e-4  # each action is one model's or the other's


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({}, {"spec": replace(SMALL, attention="sliding", lstm=True)}, "LSTM"),
        ({}, {"spec": replace(SMALL, context=5)}, "looks back 5 steps, and this policy keeps 4"),
        ({}, {"spec": VARIANTS["sliding"]}, "looks back 10 steps"),
        ({}, {"spec": replace(SMALL, state_shape=(6,))}, "another shape"),
        ({}, {"observation_keys": [{"name": "x", "shape": [5]}]}, "other keys"),
        ({}, {"spec": replace(SMALL, n_actions=4)}, "other actions"),
        ({}, {"spec": replace(SMALL, head="categorical")}, "other actions"),
        ({}, {"spec": replace(SMALL, state_shape=(6,)), "horizon": 5}, "horizon"),
        ({"observation_names": [*"abcde"]}, {"observation_names": [*"bacde"]}, "another order"),
        ({"spec": VARIANTS["no_return"]}, {}, "no target"),
        ({"spec": VARIANTS["online_dt"], "sample": True}, {}, "no distribution"),
    ],
)
def test_a_model_that_cannot_go_on_exactly_is_refused(old, new, message):
    policy, twin = (Policy(random_checkpoint(**old), seed=0) for _ in range(2))
    for step in range(8):
        if step == 6:
            with pytest.raises(ValueError, match=f"cannot swap: .*{message}"):
                policy.swap(random_checkpoint(seed=1, **new))
        assert_close(policy.act(OBS * step, 1), twin.act(OBS * step, 1), 0)


def test_a_planner_is_refused():
    planner = tiny_planner()
    with pytest.raises(ValueError, match="Trajectory Transformer"):
        Policy(planner).swap(planner)


def test_a_bad_file_changes_nothing(tmp_path):
    checkpoint, episode = random_checkpoint(), random_episode()
    policy, file = Policy(checkpoint), tmp_path / "new.fastdt"
    file.write_bytes(Policy(random_checkpoint(seed=1)).save(file).read_bytes()[:-40])

    def try_swaps():
        with pytest.raises(ValueError, match="truncated"):
            policy.swap(file)
        with pytest.raises(FileNotFoundError):
            policy.swap(tmp_path / "missing")
        with pytest.raises(TypeError, match="no target_return"):
            policy.swap(checkpoint, target_return=1)

    assert_close(play(policy, episode, try_swaps), play(Policy(checkpoint), episode), 1e-6)
    assert policy.checkpoint is checkpoint and policy.health().swaps == 0


def test_a_model_that_overflows_is_refused():
    new = random_checkpoint(VARIANTS["linear_head"])
    new.weights["head.bias"][:] = 1e30
    policy = Policy(random_checkpoint())
    with pytest.raises(ValueError, match=r"cannot swap: .*overflow"):
        policy.swap(new)
    assert abs(policy.act(OBS)).max() < 1


def test_steps_taken_during_a_swap_belong_to_the_history(monkeypatch):
    old, new, episode = random_checkpoint(), random_checkpoint(seed=1), random_episode(length=40)
    policy, steps = Policy(old, device="reference"), zip(*episode, strict=True)
    actions, rewards = [], [None]

    def act():
        obs, reward = next(steps)
        actions.append(policy.act(obs, rewards[-1]))
        rewards.append(reward)

    def create_engine_that_is_overtaken(*arguments):
        engine = create_engine(*arguments)
        engine.prepare = lambda: [act(), act()]
        return engine

    monkeypatch.setattr("fastdt.policy.create_engine", create_engine_that_is_overtaken)
    policy.swap(new)
    n_old = len(actions)
    while len(actions) < len(episode.rewards):
        act()
    assert 4 <= n_old < 34
    assert_close(actions[n_old:], model_actions(new, episode, np.array(actions))[n_old:])


def test_the_limits_and_ranges_given_to_load_outlast_a_swap(tmp_path):
    file = random_checkpoint().save(tmp_path)
    policy = Policy.load(file, action_low=-0.01, action_high=0.01, data_low=-1, data_high=1)
    policy.swap(file, action_low=0)
    with pytest.warns(RuntimeWarning, match="far outside"):
        actions = [policy.act(4 * OBS * sign, 0) for sign in (1, -1, 1)]
    assert (np.min(actions), np.max(actions)) == (0, np.float32(0.01))


def test_the_limits_given_to_load_outlast_a_refresh():
    policy = Policy.load(random_checkpoint(), action_low=-0.01, action_high=0.01)
    policy.refresh(random_checkpoint())
    assert np.abs(policy.act(OBS, 0)).max() == np.float32(0.01)


def test_names_are_compared_with_those_of_the_model_before():
    policy = Policy(random_checkpoint())
    policy.swap(random_checkpoint(observation_names=[*"abcde"]))
    with pytest.raises(ValueError, match="another order"):
        policy.swap(random_checkpoint(observation_names=[*"edcba"]))


def test_refresh_follows_a_swap():
    policy, episode = Policy(random_checkpoint()), random_episode()
    play_with_swap(policy, episode, 5, random_checkpoint(seed=1))
    policy.refresh(last := random_checkpoint(seed=2))
    assert_close(play(policy, episode), play(Policy(last), episode))
