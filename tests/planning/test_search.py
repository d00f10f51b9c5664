"""The search against exhaustive ones, and the policy that uses it."""

import itertools
import time
from dataclasses import replace

import numpy as np
import pytest

from fastdt import Policy
from fastdt.bins import Bins
from fastdt.planning.search import BeamSearch
from tests.episodes import random_checkpoint
from tests.planning.models import GOAL_KEYS, Uncached, log_softmax, softmax, tiny

SMALLEST = {"state_shape": (1,), "n_actions": 1, "bins": 3}


def play(policy, n_steps=9, seed=0, rewards=True):
    """Every step's plan."""
    rng, plans = np.random.default_rng(seed), []
    for obs in rng.normal(size=(n_steps, policy.checkpoint.model.state_size)):
        action = policy.act(obs, rng.normal() if rewards else None)
        plans.append(plan := policy.plan())
        assert np.array_equal(action, plan.actions[len(plans) - 1 - plan.timestep])
    return plans


def assert_same(plans, others):
    for one, other in zip(plans, others, strict=True):
        for name, value in vars(one).items():
            np.testing.assert_allclose(value, getattr(other, name), atol=1e-4, err_msg=name)


def after_two_steps(checkpoint):
    """A policy's plan, and the tokens that it was made from."""
    bins, policy = Bins.of(checkpoint.weights), Policy(checkpoint, seed=0)
    state, action = np.full(1, 0.3), np.full(checkpoint.model.n_actions, -0.9)
    policy.act(state)
    policy.act(-state, 1.2, executed=action)
    step = bins.encode(np.concatenate([state, action, [1.2, 0]]), slice(None))
    return policy.plan(), [*step, *bins.encode(-state, slice(1))]


@pytest.mark.parametrize("changes", [{}, {"context": 2}, {"context": 2, "attention": "sliding"}])
def test_a_wide_beam_finds_the_best_rewards(changes):
    """With a context of 2, the window is cropped within the prefix and then past it."""
    search = {"beam_width": 9**2, "samples": 10**2, "discard": 0, "discount": 0.9}
    checkpoint = tiny(**SMALLEST | {"n_actions": 2}, **search, **changes)
    plan, prefix = after_two_steps(checkpoint)
    uncached, values = Uncached(checkpoint), checkpoint.weights["bin_values"]
    actions = np.array(list(itertools.product(range(3), repeat=6))).reshape(-1, 3, 2)
    sequences, scores = np.tile(prefix, (len(actions), 1)), 0
    for step in range(3):
        sequences = np.column_stack([sequences, actions[:, step]])
        for dimension, weight in (3, 0.9**step), (4, 0.9**3 * (step == 2)), (0, 0):
            logits = uncached(sequences)
            scores += weight * softmax(logits) @ values[dimension]
            sequences = np.column_stack([sequences, logits.argmax(1)])
    assert np.array_equal(plan.actions, values[[1, 2], actions[scores.argmax()]])
    assert plan.score == pytest.approx(scores.max(), abs=1e-4)
    assert plan.score == pytest.approx(plan.rewards @ [1, 0.9, 0.81] + 0.9**3 * plan.values[-1])


@pytest.mark.parametrize("changes", [{}, {"context": 2}])
def test_a_wide_beam_finds_the_likeliest_trajectory(changes):
    checkpoint = tiny(**SMALLEST, objective="likelihood", beam_width=3**5, horizon=2, **changes)
    plan, prefix = after_two_steps(checkpoint)
    uncached, values = Uncached(checkpoint), checkpoint.weights["bin_values"]
    choices = np.array(list(itertools.product(range(3), repeat=5)))
    sequences, scores = np.tile(prefix, (len(choices), 1)), 0
    for index, tokens in enumerate(choices.T):  # action, reward, state, action, reward
        scores += log_softmax(uncached(sequences))[np.arange(len(tokens)), tokens]
        sequences = np.column_stack([sequences, tokens])
        if index == 1:
            sequences = np.column_stack([sequences, uncached(sequences).argmax(1)])
    best = choices[scores.argmax()]
    assert np.array_equal(plan.actions[:, 0], values[1, best[[0, 3]]])
    assert plan.observations[1, 0] == values[0, best[2]]
    assert plan.score == pytest.approx(scores.max(), abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"horizon": 5, "replan_every": 4, "state_shape": (4,)},
        {"attention": "sliding", "replan_every": 3},
        {"attention": "sliding", "objective": "likelihood", "horizon": 2},
        {"head": "categorical", "n_actions": 3, "history": 0, "discard": 0.1, "horizon": 2},
    ],
)
def test_whole_episodes_are_planned_as_by_pytorch(changes):
    ours, plain = (Policy(tiny(**changes), device=name, seed=1) for name in ("cpu", "reference"))
    for rewards in (True, False):
        assert_same(play(ours, rewards=rewards), play(plain, rewards=rewards))
        ours.reset()
        plain.reset()


@pytest.mark.parametrize("changes", [{"horizon": 4}, {"attention": "sliding", "replan_every": 2}])
def test_an_environment_plans_in_a_batch_as_it_would_alone(changes):
    together, alone = (Policy(tiny(**changes), num_envs=3, seed=0, threads=n) for n in (2, 1))
    rng = np.random.default_rng(0)
    for _ in range(8):
        obs, rewards, first = rng.normal(size=(3, 2)), rng.normal(size=3), rng.random(3) < 0.2
        together.act(obs, rewards, first=first)
        for env in range(3):
            alone.act(obs[[env]], rewards[[env]], first=first[[env]], env_ids=[env])
        assert_same(*([policy.plan(env) for env in range(3)] for policy in (together, alone)))


def test_the_seed_decides_the_draws():
    def actions(seed):
        return np.array([plan.actions for plan in play(Policy(tiny(beam_width=1), seed=seed))])

    assert np.array_equal(actions(1), actions(1)) and not np.array_equal(actions(1), actions(2))


@pytest.mark.parametrize("discard", [0, 0.6])
def test_one_unranked_sample_follows_the_likeliest_bins(discard):
    checkpoint = tiny(**SMALLEST | {"bins": 6}, beam_width=1, samples=1, horizon=1, discard=discard)
    bins, n_envs = Bins.of(checkpoint.weights), 2000
    drawn = Policy(checkpoint, num_envs=n_envs, seed=0).act(np.zeros((n_envs, 1)))
    expected = softmax(Uncached(checkpoint)([bins.encode(np.zeros(1), slice(1))])[0])
    order = expected.argsort()
    expected[order[expected[order].cumsum() <= discard]] = 0
    shares = (drawn == bins.values[1]).mean(0)
    assert np.array_equal(shares > 0, expected > 0) and (expected == 0).any() == bool(discard)
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.04)


def test_the_engine_decodes_states_as_the_search_would():
    """With a time budget the search picks every token itself."""
    keys = [replace(key, shape=(3,)) for key in (*GOAL_KEYS, replace(GOAL_KEYS[0], name="rest"))]
    changes = {"state_shape": (9,), "beam_width": 80, "horizon": 5, "attention": "sliding"}
    policies = [Policy(tiny(keys, time_budget=x, **changes), seed=0, threads=2) for x in (None, 99)]
    for policy in policies:
        policy.act({key.name: [1, 0, -1] for key in keys})
    assert_same(*([policy.plan()] for policy in policies))


@pytest.mark.parametrize("objective", ["reward", "likelihood"])
def test_a_goal_holds_throughout_the_plan(objective):
    policy = Policy(tiny(GOAL_KEYS, objective=objective, horizon=5))
    for goal in (-1, 0, 1):
        policy.act({"achieved_goal": [0], "desired_goal": [goal]})
        assert policy.plan().observations[:, 1] == pytest.approx([goal] * 5, abs=0.4)
        assert np.ptp(policy.plan().observations[:, 1]) == 0


@pytest.mark.parametrize("objective", ["reward", "likelihood"])
def test_empty_bins_are_never_planned(objective):
    checkpoint = tiny(objective=objective, beam_width=50, discard=0)
    two_values = Bins.fit(np.array([[1] * 6, [2] * 6], np.float32), 7)
    checkpoint = replace(checkpoint, weights=checkpoint.weights | two_values.weights())
    for plan in play(Policy(checkpoint), 3):
        assert set(np.append(plan.observations, plan.actions)) <= {1, 2}
        assert min(*plan.rewards, *plan.values) >= 1 and max(*plan.rewards, *plan.values) <= 2


@pytest.mark.parametrize(("ticks", "depth"), [(0.5, 1), (12.5, 2), (1000, 6)])
def test_a_time_budget_gives_the_last_depth_finished(monkeypatch, ticks, depth):
    unhurried = Policy(tiny(horizon=depth, attention="sliding"), seed=0)
    hurried = Policy(
        tiny(horizon=6, attention="sliding", time_budget=ticks, replan_every=6), seed=0
    )
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)  # a tick for each token
    plans = play(hurried, depth + 1)
    assert_same(plans[:1], play(unhurried, 1))
    assert [plan.timestep for plan in plans] == [0] * depth + [depth]


@pytest.mark.parametrize("attention", ["window", "sliding"])
def test_a_refused_or_interrupted_step_leaves_no_trace(monkeypatch, attention):
    checkpoint = tiny(attention=attention, objective="likelihood")
    policy, untroubled = Policy(checkpoint), Policy(checkpoint)
    assert_same(play(policy, 5), play(untroubled, 5))
    for obs, reward, message in (
        ([0, np.nan], 0, "NaN"),
        ([0, 0], np.nan, "reward"),
        ([0], 0, "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            policy.act(obs, reward)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BeamSearch, "_paths", interrupt)
        policy.act([9, 9], 9)
    for each in (policy, untroubled):
        each.act([0, 1], -1)
    assert_same([policy.plan()], [untroubled.plan()])


def test_an_observation_outside_the_data_falls_in_the_edge_bin():
    checkpoint = tiny()
    policy, values = Policy(checkpoint), checkpoint.weights["bin_values"]
    policy.act([-1e9, 1e9])
    assert policy.plan().observations[0].tolist() == [values[0, 0], values[1, -1]]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_beam_too_large_for_memory_is_refused(device):
    with pytest.raises(ValueError, match=r"the beams would take .* lower beam_width"):
        Policy(tiny(beam_width=2**24, samples=2**24), device=device)


def test_options_replace_the_stored_search_and_are_saved(tmp_path):
    tiny().save(tmp_path / "a")
    Policy.load(tmp_path / "a", horizon=2, beam_width=3, time_budget=9.0).save(tmp_path / "b")
    policy = Policy.load(tmp_path / "b", time_budget=None)
    assert policy.checkpoint.acting.search == tiny(horizon=2, beam_width=3).acting.search
    assert play(policy, 1)[0].actions.shape == (2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_width": 0}, "beam_width must be between"),
        ({"replan_every": 4}, "replan_every must be between 1 and 3"),
        ({"discard": 1}, "discard must be"),
        ({"time_budget": 0}, "time_budget must be positive"),
        ({"objective": "best"}, "objective must be one of"),
        ({"attention": "sliding"}, "trained with window attention"),
        ({"target_return": 3}, "target_return has no meaning"),
        ({"state_mean": 3}, "state_mean has no meaning"),
        ({"spec": {"gated": True}}, "no field gated"),
        ({"precision": "float16"}, "needs device='cuda'"),
        ({"precision": "bfloat16", "device": "reference"}, "float32 only"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        Policy.load(tiny().save(tmp_path), **options)


def test_each_kind_of_policy_refuses_the_others_calls(tmp_path):
    file = random_checkpoint().save(tmp_path)
    for call, message in (
        (lambda: Policy.load(file, beam_width=2), "option of a Trajectory Transformer"),
        (Policy.load(file).plan, "only a Trajectory Transformer"),
        (Policy(tiny()).plan, "no plan yet"),
        (lambda: Policy(tiny()).plan(1), "env_id must be between"),
        (lambda: Policy(tiny()).reset(5), "no meaning"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(("env_ids", "kept"), [(None, []), ([2, 0], [1])])
def test_a_plan_ends_with_its_episode(env_ids, kept):
    policy = Policy(tiny(), num_envs=3)
    policy.act(np.zeros((3, 2)))
    policy.act(np.zeros((3, 2)))
    policy.reset(env_ids=env_ids)
    for env in {0, 1, 2} - {*kept}:
        with pytest.raises(ValueError, match="no plan yet"):
            policy.plan(env)
    policy.act(np.zeros((3, 2)))
    assert [env for env in range(3) if policy.plan(env).timestep == 2] == kept
