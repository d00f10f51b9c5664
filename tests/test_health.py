"""What a running policy tells about its loop, and the step for a dropped frame."""

import time
import warnings
from dataclasses import replace

import numpy as np
import pytest

from fastdt import Policy
from fastdt._engine import Actor
from fastdt.compiler.binary import encode
from fastdt.compiler.rules import EpisodeRules
from fastdt.health import OutOfRangeWarning
from fastdt.spec import ActingSpec, ModelSpec
from tests.episodes import SMALL, VARIANTS, assert_close, play, random_checkpoint, random_episode
from tests.planning.models import tiny as tiny_planner

OBS = np.linspace(-1, 1, 5)
NAMES = ["hip", "knee", "ankle", "größe", "tilt"]
KEYS = [{"name": "goal", "shape": []}, {"name": "joints", "shape": [2, 2]}]


def test_the_timestep_and_return_to_go_can_be_read():
    policy = Policy(random_checkpoint())
    seen = [(policy.timestep, policy.return_to_go)]
    for reward in (99, 1, 2.5):
        policy.act(OBS, reward)
        seen.append((policy.timestep, policy.return_to_go))
    policy.reset(7)
    assert seen == [(0, 30), (1, 30), (2, 29), (3, 26.5)]
    assert (policy.timestep, policy.return_to_go) == (0, 7)

    many = Policy(random_checkpoint(delayed_rewards=True), num_envs=3)
    many.reset([1, 2, 3])
    for _ in range(2):
        many.act([OBS], 1, env_ids=[1])
    assert many.timestep.tolist() == [0, 2, 0] and many.return_to_go.tolist() == [1, 2, 3]


def test_latencies_and_misses_are_those_of_the_calls():
    class Engine:
        def step(self, *_):
            time.sleep(self.seconds)
            return [[0.0]]

    rules = EpisodeRules.of(ModelSpec((1,), 1), ActingSpec(target_return=0))
    actor, outside = Actor.create(encode(rules), None, engine := Engine(), 0.004), []
    least = [0.0002] * 110 + [0.005, 0.02]
    for engine.seconds in least:
        start = time.perf_counter()
        actor.act([0], 0.0, None, None, None)
        outside.append(time.perf_counter() - start)
    health = actor.health()
    assert health["steps"] == 112
    assert 2 <= health["deadline_misses"] <= sum(x > 0.004 for x in outside)
    for name, rank in {"p50": 55, "p99": 110, "p999": 111, "max": 111}.items():
        assert least[rank] <= health[f"latency_{name}"] <= 1.032 * sorted(outside)[rank]


def test_counts_begin_at_zero_and_leave_out_refused_calls():
    policy = Policy(random_checkpoint(), deadline=1e-9)
    assert not any(vars(policy.health()).values())
    with pytest.raises(ValueError, match="NaN"):
        policy.act(OBS * np.nan)
    play(policy, random_episode(length=3))
    assert policy.health().steps == policy.health().deadline_misses == 3
    policy.clear_health()
    assert not any(vars(policy.health()).values())


@pytest.mark.parametrize("deadline", [0, -1, np.nan, "1ms"])
def test_a_deadline_is_a_positive_time(deadline):
    with pytest.raises(ValueError, match="deadline must be"):
        Policy(random_checkpoint(), deadline=deadline)


@pytest.mark.parametrize(
    ("variant", "prepares", "n_late"),
    [("small", True, 0), ("small", False, 6), ("sliding", False, 0), ("torchrl", False, 9)],
)
def test_a_prefill_that_was_not_done_is_counted(variant, prepares, n_late):
    policy = Policy(random_checkpoint(VARIANTS[variant]), background=False)
    play(policy, random_episode(length=10), lambda: prepares and policy.prepare())
    assert policy.health().late_prefills == n_late


def test_a_channel_far_outside_the_data_is_named_once_and_counted():
    ranges = {"data_low": [-1, -1, 12, -1, -1], "data_high": [1, 1, 12, 1, 1]}
    policy = Policy(random_checkpoint(observation_names=NAMES, **ranges))
    with warnings.catch_warnings(action="error"):
        policy.act([3, -3, 13, 0, 0], 0)  # outside, but by no more than the range's width
    with pytest.warns(OutOfRangeWarning, match="training data: knee, größe. ") as caught:
        policy.act([0, 1e6, 12, -3.1, 0], 0)
        policy.act([0, 1e6, -1, 0, 0], 0)
    assert [warning.filename for warning in caught] == [__file__]
    assert policy.health().out_of_range == {"knee": 2, "ankle": 1, "größe": 1}
    policy.clear_health()
    with pytest.warns(OutOfRangeWarning, match="training data: tilt. "):
        policy.act([0, 0, 12, 0, 4], 0)


def test_without_a_stored_range_the_normalisation_decides():
    units = {"state_mean": [0, 0, 50, 0, 0], "state_std": [1, 1, 1, 0.01, 1e-6]}
    policy = Policy(random_checkpoint(observation_keys=KEYS, **units))
    with pytest.warns(OutOfRangeWarning):
        policy.act({"goal": 101, "joints": [[99, 149], [1.1, 0.5]]}, 0)
    assert policy.health().out_of_range == {"obs['goal']": 1, "obs['joints'][1, 0]": 1}


def test_a_single_channel_is_checked_too():
    with pytest.warns(OutOfRangeWarning):
        Policy(random_checkpoint(replace(SMALL, state_shape=(1,)))).act([1e6])


def test_errors_name_the_channel():
    named = Policy(random_checkpoint(observation_names=NAMES, action_names=["a", "grip", "c"]))
    with pytest.raises(ValueError, match=r"value 1 \(knee\) is NaN"):
        named.act([0, np.nan, 0, 0, 0])
    with pytest.raises(ValueError, match=r"executed\[1\] \(grip\) is infinite"):
        named.act(OBS, executed=[0, np.inf, 0])
    with pytest.raises(ValueError, match=r"\(obs\['joints'\]\[0, 1\]\) is infinite"):
        keyed = Policy(random_checkpoint(observation_keys=KEYS))
        keyed.act({"goal": 0, "joints": [[0, np.inf], [0, 0]]})


@pytest.mark.parametrize(
    ("acting", "message"),
    [
        ({"observation_names": ["hip"]}, "has 1 names, but the model needs 5"),
        ({"action_names": "abc"}, "has 1 names"),
        ({"action_names": ["a", "a", "b"]}, "distinct"),
        ({"action_names": ["a", "", "b\0"]}, "printable"),
        ({"data_low": 0}, "together"),
        ({"data_low": 1, "data_high": 0}, "must not exceed"),
        ({"data_low": [0, 0], "data_high": 1}, "has 2 values"),
    ],
)
def test_bad_names_and_ranges_are_refused(acting, message):
    with pytest.raises(ValueError, match=message):
        random_checkpoint(**acting)


@pytest.mark.parametrize("variant", ["small", "one_step", "sliding", "small_image", "planner"])
def test_a_dropped_frame_repeats_the_last_observation(variant):
    checkpoint = tiny_planner() if variant == "planner" else random_checkpoint(VARIANTS[variant])
    policy, twin = Policy(checkpoint, seed=0), Policy(checkpoint, seed=0)
    spec = replace(
        SMALL,
        state_shape=checkpoint.model.state_shape,
        convs=getattr(checkpoint.model, "convs", ()),
    )
    with pytest.raises(ValueError, match="first step needs an observation"):
        policy.act_without_obs(0)
    for obs, reward in zip(*random_episode(spec, 4), strict=True):
        assert_close(policy.act(obs, reward), twin.act(obs, reward), 0)
        for _ in range(3):
            assert_close(policy.act_without_obs(reward), twin.act(obs, reward), 1e-6)
    assert (policy.health().steps, policy.health().dropped_frames) == (16, 12)


def test_some_environments_can_drop_a_frame():
    policy, twin = (Policy(random_checkpoint(), num_envs=3) for _ in range(2))
    obs, given = np.outer([1, 2, 3], OBS), {"executed": np.eye(3)[:2], "env_ids": [2, 0]}
    assert_close(policy.act(obs, 0), twin.act(obs, 0))
    assert_close(policy.act_without_obs([1, 2], **given), twin.act(obs[[2, 0]], [1, 2], **given))
