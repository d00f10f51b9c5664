"""The rounds that every online method plays."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Text

from fastdt import Policy, TrajectoryBuffer, finetune, learn
from fastdt.spec import Space
from fastdt.training.run.processes import use_threads
from fastdt.training.run.rounds import playing_policy
from tests.episodes import SMALL, VARIANTS, random_checkpoint, random_episode
from tests.training.online import buffer_in

pytestmark = pytest.mark.usefixtures("no_curves")

ENV, PAIR = "Chatty-v0", Box(-1, 1, (2,))
BRIEF = {"env": ENV, "steps": 1, "eval_episodes": 1, "batch_size": 8, "episodes_per_round": 2}
SPEC = replace(SMALL, state_shape=(2,), n_actions=2, n_layers=1)


class Chatty(gymnasium.Env):
    """Prints, and pays nothing for its three steps."""

    observation_space = action_space = PAIR

    def reset(self, *, seed=None, options=None):
        print("a new episode")
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        ENV, Chatty, max_episode_steps=3, disable_env_checker=True
    )
    monkeypatch.setitem(gymnasium.registry, ENV, spec)


def paying(*returns, observations=None, reach=1):
    data, rows = TrajectoryBuffer(100), np.linspace(-1, 1, 6).reshape(3, 2)
    for earned in returns:
        data.add_episode(observations or rows, reach * rows, [0, 0, earned])
    return data


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_threads_and_their_timing_change_no_bit(variant, precision):
    """Exact resuming rests on this."""
    spec, rng = VARIANTS[variant], np.random.default_rng(0)
    checkpoint, policies = random_checkpoint(spec, sample=spec.head == "gaussian"), []
    for threads in (1, 2):
        with use_threads(threads):
            policies.append(playing_policy(checkpoint, 5, precision, 0))
    for step in range(spec.context + 6):
        ids = rng.permutation(5)[: rng.integers(1, 6)] if step > spec.context else np.arange(5)
        seen = random_episode(spec, len(ids), seed=step)
        np.testing.assert_array_equal(*(policy.act(*seen, env_ids=ids) for policy in policies))
        if step % 2:  # as if the worker had had time
            policies[1].prepare()


def test_rounds_are_played_in_the_acting_precision(tmp_path):
    start, played = random_checkpoint(replace(SPEC, width=64)), []
    for name, settings in {"exact": {}, "rounded": {"acting_precision": "int8"}}.items():
        finetune(start, paying(1), tmp_path / name, **BRIEF, **settings)
        played.append(buffer_in(tmp_path / name).episode(-1).actions)
    assert 1e-4 < np.abs(played[0] - played[1]).max() < 5e-2


def test_a_buffer_that_is_full_of_steps_keeps_the_best(tmp_path):
    data = paying(1, 2, 3)
    finetune(random_checkpoint(SPEC), data, tmp_path, keep="best", buffer_steps=9, **BRIEF)
    kept = buffer_in(tmp_path)
    assert (list(kept.episodes.returns), kept.capacity) == ([1, 2, 3], 9)


def test_keys_that_the_policy_does_not_read_are_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(Chatty, "observation_space", Dict(read=PAIR, other=PAIR))
    start = random_checkpoint(SPEC, observation_keys=(Space("read", (2,)),))
    finetune(start, paying(1, observations={"read": np.ones((3, 2))}), tmp_path, **BRIEF)
    kept = buffer_in(tmp_path)
    assert (kept.n_episodes, list(kept.layout.columns)) == (3, ["read"])


@pytest.mark.parametrize("bound", [np.inf, 3e38])
def test_a_linear_head_without_bounds_takes_the_datas(tmp_path, monkeypatch, bound):
    monkeypatch.setattr(Chatty, "action_space", Box(-bound, bound, (2,)))
    finetune(random_checkpoint(replace(SPEC, head="linear")), paying(1, reach=5), tmp_path, **BRIEF)
    assert Policy.load(tmp_path).checkpoint.acting.action_scale == pytest.approx((4, 4))


def test_what_an_environment_prints_stays_out_of_the_json(fastdt, tmp_path):
    flags = "--steps=1", "--learning-rate=1e-4", "--eval-episodes=0", "--json"
    assert json.loads(fastdt("learn", "upside-down", "--env", ENV, "--out", tmp_path, *flags))


@pytest.mark.parametrize(
    ("name", "space", "message"),
    [
        ("observation_space", Dict(mission=Text(4)), "must hold numbers"),
        ("action_space", Box(-3e38, 3e38, (2,)), "must be bounded"),
        ("action_space", Dict(arm=PAIR), "must be one array"),
    ],
)
def test_an_unsuitable_space_is_refused_before_a_step(tmp_path, monkeypatch, name, space, message):
    monkeypatch.setattr(Chatty, name, space)
    monkeypatch.setattr(Chatty, "step", lambda *_: pytest.fail("it stepped"))
    with pytest.raises(ValueError, match=message):
        learn("upside-down", tmp_path, **BRIEF)
    assert list(tmp_path.glob("[!.]*")) == []
