"""Episode bookkeeping and input checks, which every engine shares."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdt import Policy
from fastdt._engine import Actor
from fastdt.checkpoint import Checkpoint
from fastdt.compiler.binary import encode
from fastdt.compiler.rules import EpisodeRules
from fastdt.spec import ActingSpec, ModelSpec
from tests.episodes import (
    SMALL,
    VARIANTS,
    assert_close,
    model_actions,
    model_outputs,
    play,
    random_checkpoint,
    random_episode,
)

OBS = np.linspace(-1, 1, 5)
KEYS = [{"name": "goal", "shape": []}, {"name": "joints", "shape": [2, 2]}]


class Recorder:
    """An engine that shows what the bookkeeping feeds a model with one action."""

    def __init__(self, head="linear", **acting):
        self.seen = []
        rules = EpisodeRules.of(ModelSpec((1,), 1, head=head), ActingSpec(**acting))
        self.actor = Actor.create(encode(rules), None, self)

    def step(self, env_ids, timesteps, inputs):
        self.seen.append(inputs[0])
        return [[3.0]]

    def returns(self, target, rewards):
        self.actor.reset(target, None)
        for reward in rewards:
            self.actor.act([0], reward, None, None, None)
        return [inputs[1] for inputs in self.seen]


@pytest.mark.parametrize(
    ("acting", "target", "rewards", "expected"),
    [
        ({}, 15, [None, 1, 2, 3, 4], [15, 14, 12, 9, 5]),
        ({"return_scale": 1000}, 3600, [None, 2], [3.6, 3.598]),
        ({}, 10, [99, 1], [10, 9]),  # a first step's reward belongs to another episode
        ({}, 10, [None, 1, None, 1], [10, 9, 9, 8]),
        ({"delayed_rewards": True}, 10, [None, 1, 2], [10, 10, 10]),
        ({"return_low": 0, "return_high": 8}, 10, [None, 3, 9, -4], [8, 7, 0, 2]),
        ({"whole_returns": True}, 1, [None, 0.4, 0.9, 0.9], [1, 0, 0, -1]),
    ],
)
def test_return_to_go(acting, target, rewards, expected):
    assert Recorder(**acting).returns(target, rewards) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("acting", "executed", "action", "fed_back"),
    [
        ({"action_high": 1}, None, 1, 3),
        ({"action_high": 1, "feed_back_clipped": True}, None, 1, 1),
        ({"action_scale": 2, "action_offset": 1}, None, 7, 3),
        ({"action_scale": 2, "action_offset": 1}, [5], 7, 2),
    ],
)
def test_action_units(acting, executed, action, fed_back):
    recorder = Recorder(**acting)
    recorder.actor.reset(0, None)
    assert recorder.actor.act([0], None, None, None, None) == action
    recorder.actor.act([0], None, executed, None, None)
    assert recorder.seen[1][0] == fed_back


@pytest.mark.parametrize("variant", ["small", "sliding", "d3rlpy_discrete"])
def test_executed_replaces_the_last_action(variant):
    spec, rng = VARIANTS[variant], np.random.default_rng(0)
    checkpoint, episode = random_checkpoint(spec), random_episode(spec)
    length = len(episode.rewards)
    applied = (
        rng.integers(0, 3, length) if spec.head == "categorical" else rng.normal(size=(length, 3))
    )
    policy, actions = Policy(checkpoint), []
    for t, obs in enumerate(episode.observations):
        actions.append(policy.act(obs, episode.rewards[t - 1], executed=applied[t - 1]))
        policy.prepare()
    assert_close(actions, model_actions(checkpoint, episode, applied))


def test_results_are_fresh_arrays_or_ints():
    policy = Policy(random_checkpoint())
    first = policy.act(OBS)
    kept = first.copy()
    assert not np.shares_memory(first, policy.act(OBS))
    assert first.dtype == np.float32
    assert (first == kept).all()
    discrete = random_checkpoint(replace(SMALL, head="categorical"))
    assert type(Policy(discrete).act(OBS)) is int
    assert Policy(discrete, num_envs=1).act([OBS]).shape == (1,)


def test_an_episode_may_outlast_the_timestep_table():
    checkpoint = random_checkpoint(replace(SMALL, n_timesteps=3))
    table = checkpoint.weights["timesteps"][np.minimum(np.arange(50), 2)]
    longer = Checkpoint(SMALL, checkpoint.acting, checkpoint.weights | {"timesteps": table})
    assert_close(play(Policy(checkpoint), random_episode()), play(Policy(longer), random_episode()))


def unaligned(values):
    return np.frombuffer(b"\0" + np.asarray(values, float).tobytes(), float, offset=1)


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize(
    "form",
    [
        lambda x: np.asarray(x).tolist(),
        lambda x: np.asarray(x, np.float16),
        lambda x: np.asarray(x, np.int16),
        lambda x: np.asarray(x, ">f4"),
        lambda x: np.stack([x, x], -1).astype(np.float32)[..., 0],
        lambda x: unaligned(x).reshape(np.shape(x)),
        torch.tensor,
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
    ],
)
def test_usual_input_forms_give_the_same_action(form):
    obs, checkpoint = np.arange(5.0), random_checkpoint()
    plain, other = Policy(checkpoint), Policy(checkpoint)
    other.reset(form(30.0))
    for _ in range(2):
        expected = plain.act(obs, 2.0, executed=obs[:3])
        assert_close(other.act(form(obs), form(2.0), executed=form(obs[:3])), expected, 1e-6)


def test_images_may_be_any_numeric_type():
    spec = VARIANTS["small_image"]
    checkpoint, image = random_checkpoint(spec), random_episode(spec).observations[0]
    assert_close(Policy(checkpoint).act(image.astype(float)), Policy(checkpoint).act(image), 1e-6)


def test_dicts_are_flattened_in_the_stored_order():
    flat, keyed = random_checkpoint(), random_checkpoint(observation_keys=KEYS)
    obs = {"unused": "text", "joints": torch.tensor(OBS[1:].reshape(2, 2)), "goal": OBS[0]}
    assert_close(Policy(keyed).act(obs), Policy(flat).act(OBS), 1e-6)
    batch = {"joints": [OBS[1:].reshape(2, 2)], "goal": OBS[:1]}
    assert_close(Policy(keyed, num_envs=3).act(batch, env_ids=[2])[0], Policy(flat).act(OBS), 1e-6)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (OBS, "must be a dict with the keys goal, joints"),
        ({"goal": 0}, "no key 'joints'"),
        (
            {"goal": 0, "joints": np.zeros(4)},
            r"obs\['joints'\] has shape \(4,\), expected \(2, 2\)",
        ),
        ({"goal": "far", "joints": np.zeros((2, 2))}, r"obs\['goal'\] must hold real numbers"),
        ({"goal": 0, "joints": [[1, 2], [3]]}, r"obs\['joints'\] is not a rectangular"),
    ],
)
def test_a_wrong_dict_is_refused(obs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Policy(random_checkpoint(observation_keys=KEYS)).act(obs)


def with_last(value, shape):
    array = np.zeros(shape)
    array.flat[-1] = value
    return array


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"obs": np.zeros((3, 4))}, r"obs has shape \(3, 4\), expected \(3, 5\)"),
        ({"obs": np.zeros(5)}, r"obs has shape \(5,\)"),
        ({"obs": [[0] * 5, [0] * 5, [0]]}, "obs is not a rectangular array"),
        ({"obs": None}, "obs must hold real numbers"),
        ({"obs": np.zeros((3, 5), complex)}, "obs must hold real numbers"),
        ({"obs": with_last(np.nan, (3, 5))}, "environment 2: observation value 4 is NaN"),
        ({"obs": with_last(-np.inf, (3, 5)), "first": True}, "observation value 4 is infinite"),
        ({"obs": with_last(1e30, (3, 5))}, "too large"),
        ({"reward": with_last(np.nan, 3)}, "reward is NaN"),
        ({"reward": with_last(1e300, 3)}, "reward is 1e.300, which is too large"),
        ({"reward": np.zeros((3, 1))}, r"reward has shape \(3, 1\)"),
        ({"reward": "1"}, "reward must hold real numbers"),
        ({"executed": with_last(np.inf, (3, 3))}, r"executed\[2\] is infinite"),
        ({"executed": np.zeros(3)}, "executed has shape"),
        ({"first": [0, 1, 2]}, "first must be a mask"),
        ({"first": [True]}, "first has shape"),
        ({"env_ids": [0, 1, 3]}, "env_ids holds 3, but num_envs is 3"),
        ({"env_ids": [0, 1, -1]}, "env_ids holds -1"),
        ({"env_ids": [0, 1, 1]}, "env_ids holds 1 twice"),
        ({"env_ids": [0, 1, 2, 0]}, "env_ids has 4 entries"),
        ({"env_ids": [True, False, True]}, "env_ids must be a list of integers"),
    ],
)
def test_a_refused_call_changes_nothing(device, bad, message):
    checkpoint = random_checkpoint(replace(SMALL, head="gaussian"), sample=True)
    clean, troubled = (Policy(checkpoint, num_envs=3, seed=1, device=device) for _ in range(2))
    for step in range(SMALL.context + 2):
        obs, reward = random_episode(length=3, seed=step)
        with pytest.raises((TypeError, ValueError), match=message):
            troubled.act(**{"obs": obs + 1, "reward": reward + 1} | bad)
        with pytest.raises(ValueError, match="target_return is NaN"):
            troubled.reset([1, 2, np.nan])
        assert_close(troubled.act(obs, reward), clean.act(obs, reward), 1e-5)


@pytest.mark.parametrize("variant", ["small", "sliding"])
def test_an_overflow_inside_the_model_is_refused_and_changes_nothing(variant):
    checkpoint = random_checkpoint(VARIANTS[variant], state_mean=0, state_std=1)
    checkpoint.weights["embed_state.project.weight"][:, 0] *= 1e30
    clean, troubled = Policy(checkpoint), Policy(checkpoint)
    for obs in random_episode().observations * [0, 1, 1, 1, 1]:
        with pytest.raises(ValueError, match="overflowed"):
            troubled.act(np.full(5, 1e11))
        troubled.prepare()
        assert_close(troubled.act(obs), clean.act(obs), 1e-5)


@pytest.mark.parametrize("executed", [3, -1, 0.5, np.nan])
def test_a_discrete_action_must_exist(executed):
    with pytest.raises(ValueError, match="whole numbers from 0 to 2"):
        Policy(random_checkpoint(replace(SMALL, head="categorical"))).act(OBS, executed=executed)


def test_a_batch_needs_num_envs():
    policy = Policy(random_checkpoint())
    with pytest.raises(ValueError, match="load the policy with num_envs"):
        policy.act([OBS])
    with pytest.raises(ValueError, match="loaded with num_envs"):
        policy.act(OBS, env_ids=[0])


def test_a_target_is_needed_and_then_holds():
    checkpoint, episode = random_checkpoint(target_return=None), random_episode()
    policy = Policy(checkpoint)
    with pytest.raises(ValueError, match="no target return"):
        policy.act(OBS)
    policy.reset(target_return=-12)
    actions = play(policy, episode)
    assert_close(actions, model_actions(checkpoint, episode, actions, target=-12))
    policy.reset()
    assert_close(play(policy, episode), actions, 1e-5)
    assert Policy(random_checkpoint(VARIANTS["no_return"], target_return=None)).act(OBS).shape == (
        3,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_envs": 0}, "num_envs must be between"),
        ({"num_envs": 2.5}, "num_envs must be an integer"),
        ({"threads": 0}, "threads must be between"),
        ({"precision": "int4"}, "precision must be one of"),
        ({"device": "tpu"}, "device must be"),
        ({"seed": -1}, "seed must be between"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Policy(random_checkpoint(), **options)


def test_more_memory_than_exists_is_refused_before_allocating():
    with pytest.raises(ValueError, match="lower num_envs or the context"):
        Policy(random_checkpoint(replace(SMALL, context=60_000)), num_envs=1_000_000)


def test_a_path_is_sent_to_load():
    with pytest.raises(TypeError, match=r"not str; Policy\.load opens files"):
        Policy("runs/hopper")


@pytest.mark.parametrize("make", [Policy, Policy.load])
def test_a_module_is_sent_to_trace(make):
    with pytest.raises(TypeError, match=r"not Linear.*fastdt\.trace"):
        make(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("head", ["gaussian", "categorical"])
def test_samples_follow_the_head(head):
    checkpoint, episode = (
        random_checkpoint(replace(SMALL, head=head), sample=True),
        random_episode(length=1),
    )
    checkpoint.weights["head.weight"] *= 0.3  # keeps tanh from saturating
    n = 4000

    def draw(seed):
        return Policy(checkpoint, num_envs=n, seed=seed).act(episode.observations.repeat(n, 0))

    draws = draw(0)
    (outputs,) = model_outputs(checkpoint, episode, draws[:1])
    bound = 5 / np.sqrt(n)  # five standard errors
    if head == "categorical":
        assert_close(np.bincount(draws) / n, np.exp(outputs) / np.exp(outputs).sum(), bound / 2)
    else:
        noise = (np.arctanh(draws) - outputs[:3]) / np.exp(-5 + 3.5 * (np.tanh(outputs[3:]) + 1))
        assert_close(noise.mean(0), 0, bound)
        assert_close(noise.std(0), 1, bound)
    assert (draw(0) == draws).all()
    assert (draw(1) != draws).any()
    assert (draw(None) != draw(None)).any()
