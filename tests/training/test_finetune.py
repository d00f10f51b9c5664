"""Online Decision Transformer."""

import json
import signal
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import distributions

from fastdt import Policy, finetune, train
from fastdt.envs import Evaluation, make_envs
from fastdt.interop import load_checkpoint
from fastdt.models.choices import Choices
from fastdt.training.methods.online_dt import with_distribution
from fastdt.training.parts.config import RunConfig
from fastdt.training.parts.losses import entropy
from tests.episodes import SMALL, VARIANTS, assert_close, play, random_checkpoint, random_episode
from tests.training.online import assert_resumes_exactly, buffer_in
from tests.training.runs import logged, random_data

SPEC = replace(SMALL, state_shape=(3,), n_actions=1, n_layers=1)
PENDULUM = {"env": "Pendulum-v1", "env_options": {"max_episode_steps": 5}}
BRIEF = {"steps": 4, "eval_every": 4, "eval_episodes": 1, "batch_size": 8, "log_every": 1}

pytestmark = pytest.mark.usefixtures("no_curves")


def pendulum_policy(spec=SPEC, **acting):
    return random_checkpoint(spec, action_scale=2, **acting)


@pytest.mark.parametrize("keep", ["newest", "best"])
def test_resuming_restores_the_buffer_and_the_temperature(tmp_path, monkeypatch, keep):
    def start(out, **settings):
        limits = {"buffer_episodes": 7, "keep": keep}
        finetune(pendulum_policy(), random_data(), out, **PENDULUM, **limits, **settings)

    assert_resumes_exactly(start, tmp_path, monkeypatch)


@pytest.mark.parametrize("keep", ["newest", "best"])
def test_the_buffer_begins_with_the_best_episodes(tmp_path, keep):
    data, limits = random_data(), {"buffer_episodes": 3, "episodes_per_round": 2, "keep": keep}
    finetune(pendulum_policy(), data, tmp_path, **PENDULUM, **BRIEF, **limits)
    kept, offline = buffer_in(tmp_path).episodes.returns, np.sort(data.episodes.returns)
    assert data.n_episodes == 5
    if keep == "best":  # the pendulum only ever costs
        assert list(kept) == list(offline[-3:])
    else:  # with the rewards that were earned, not those asked for
        assert kept[0] == offline[-1]
        assert kept[1:].mean() == pytest.approx(logged(tmp_path, "explored_return")[4])
        assert logged(tmp_path, "env_steps") == {0: 0, 1: 10, 2: 10, 3: 10, 4: 10}


def test_exploration_samples_at_a_raised_target(tmp_path, monkeypatch):
    asked, reset, data = [], Policy.reset, random_data()

    def spy(policy, target=None, **options):
        asked.append((policy.checkpoint.acting.sample, target))
        reset(policy, target, **options)

    monkeypatch.setattr(Policy, "reset", spy)
    finetune(pendulum_policy(target_return=1), data, tmp_path, **PENDULUM, **BRIEF)
    returns = data.episodes.returns
    assert [target for sample, target in asked if sample] == [returns.max() + returns.std()]
    acting = load_checkpoint(tmp_path / "latest.safetensors").acting
    assert (acting.sample, acting.target_return) == (False, returns.max())


def test_a_start_that_is_never_beaten_is_kept(tmp_path, monkeypatch):
    results = (Evaluation(None, [value], [1]) for value in (5, 1))
    monkeypatch.setattr("fastdt.envs.evaluate", lambda *_, **__: next(results))
    start = random_checkpoint(replace(SPEC, head="linear"))
    result = finetune(start, random_data(), tmp_path, **PENDULUM, **BRIEF)
    best = load_checkpoint(tmp_path)
    assert load_checkpoint(result.best_checkpoint).model == start.model
    assert load_checkpoint(result.checkpoint).model.reward_head
    assert (result.best_return, result.mean_return, best.model) == (5, 1, start.model)
    assert all(np.array_equal(best.weights[name], x) for name, x in start.weights.items())


def test_the_folder_loads_the_best_policy_so_far_also_after_resuming(tmp_path, monkeypatch):
    scores, evaluated = iter([1, 7, 3, 2, 7]), []

    def evaluate(policy, *_, **__):
        evaluated.append(policy.checkpoint.weights)
        return Evaluation(None, [next(scores)], [1])

    monkeypatch.setattr("fastdt.envs.evaluate", evaluate)
    for steps, best in [(2, 1), (3, 1), (4, 4)]:
        settings = PENDULUM | BRIEF | {"steps": steps, "eval_every": 1}
        result = finetune(pendulum_policy(), random_data(), tmp_path, resume=True, **settings)
        np.testing.assert_equal(load_checkpoint(tmp_path).weights, evaluated[best])
        np.testing.assert_equal(load_checkpoint(result.checkpoint).weights, evaluated[-1])


def test_a_stop_during_the_first_evaluation_does_not_lose_the_start(tmp_path, monkeypatch):
    def stopped(*_, progress, **__):
        signal.raise_signal(signal.SIGTERM)
        progress(0, 0)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fastdt.envs.evaluate", stopped)
        finetune(pendulum_policy(), random_data(), tmp_path, **PENDULUM, **BRIEF)
    result = finetune(pendulum_policy(), random_data(), tmp_path, resume=True)
    assert list(logged(tmp_path, "mean_return")) == [0, 4]
    assert load_checkpoint(result.checkpoint).model.reward_head


@pytest.mark.parametrize(("least", "direction"), [(0.69, 1), (-50, -1)])
def test_the_temperature_grows_only_while_the_entropy_is_too_low(tmp_path, least, direction):
    start = pendulum_policy()
    finetune(start, random_data(), tmp_path, target_entropy=least, **PENDULUM, **BRIEF)
    loss, neg_log_probs, entropies, temperature = (
        np.array(list(logged(tmp_path, name).values()))
        for name in ("loss", "negative_log_likelihood", "entropy", "temperature")
    )
    assert (np.sign(np.diff(temperature)) == direction).all()
    np.testing.assert_allclose(loss, neg_log_probs - temperature * entropies, rtol=1e-4)


def test_entropies_are_pytorchs():
    outputs = torch.tensor([0.3, -0.5, 0.2, 0.0])
    choice = distributions.Categorical(logits=outputs)
    found = entropy("categorical", outputs, Choices([4], [0]), 0)
    assert found.item() == pytest.approx(choice.entropy().item())
    normal = distributions.Normal(outputs[:2], (-5 + 3.5 * (outputs[2:].tanh() + 1)).exp())
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    torch.manual_seed(0)
    expected = -squashed.log_prob(squashed.sample((50_000,))).sum(-1).mean().item()
    found = entropy("gaussian", outputs.expand(50_000, 4), Choices((), ()), 0)
    assert found.mean().item() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("head", ["tanh", "linear"])
def test_a_deterministic_head_keeps_its_actions(head):
    spec = replace(SPEC, head=head)
    start, episode = random_checkpoint(spec, action_offset=0.3), random_episode(spec)
    before = play(Policy(start), episode)
    with closing(make_envs("Pendulum-v1", 1, 0)) as envs:
        policy = Policy(with_distribution(start, random_data(), envs, RunConfig()))
    assert policy.checkpoint.model.head == "gaussian"
    steps = zip(episode.observations, np.roll(episode.rewards, 1), np.roll(before, 1), strict=True)
    after = [policy.act(obs, reward, executed=last) for obs, reward, last in steps]
    assert_close(after, before if head == "tanh" else 2 * np.tanh(before / 2))


def test_a_linear_head_keeps_its_predicted_rewards():
    spec = replace(SPEC, head="linear", reward_head=True)
    start = random_checkpoint(spec, action_offset=0.3, reward_scale=9)
    with closing(make_envs("Pendulum-v1", 1, 0)) as envs:
        policies = Policy(start), Policy(with_distribution(start, random_data(), envs, RunConfig()))
    for obs in random_episode(spec).observations:
        before, after = (policy.act(obs, executed=obs[:1]) for policy in policies)
        assert_close(after, 2 * np.tanh(before / 2))


def test_a_refreshed_policy_acts_as_a_new_one():
    old, new = (random_checkpoint(VARIANTS["online_dt"], seed, sample=True) for seed in (0, 1))
    policy, episode = Policy(old), random_episode()
    play(policy, episode)
    policy.refresh(new, seed=3)
    np.testing.assert_array_equal(play(policy, episode), play(Policy(new, seed=3), episode))


def test_the_command_takes_discrete_actions(fastdt, tmp_path):
    start = random_checkpoint(replace(SPEC, state_shape=(4,), n_actions=2, head="categorical"))
    random_data((4,), choices=2).save(data := tmp_path / "data")
    flags = "--env=CartPole-v1", "--steps=2", "--eval-episodes=1", "--out", tmp_path / "run"
    report = json.loads(fastdt("finetune", start.save(tmp_path), "--data", data, *flags, "--json"))
    assert Policy.load(report["checkpoint"]).act(np.zeros(4)) in (0, 1)
    assert report["best_return"] >= logged(tmp_path / "run", "mean_return")[0]


def test_another_codebases_checkpoint_is_fine_tuned(test_data, tmp_path):
    facts = {"n_heads": 1, "context": 2, "activation": "relu", "return_scale": 1000}
    start = load_checkpoint(test_data / "dt/humanoid_kzl.ckpt", state_mean=0, state_std=1, **facts)
    data = [
        {
            "observations": np.zeros((3, 376)),
            "actions": np.full((3, 17), 0.1),
            "rewards": np.ones(3),
        }
    ]
    finetune(start, data, tmp_path, env="Humanoid-v4", episodes_per_round=1, **BRIEF)
    assert Policy.load(tmp_path, sample=True).act(np.zeros(376)).shape == (17,)


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        (SMALL, {}, "checkpoint does not fit Pendulum-v1"),
        (replace(SPEC, return_token=False), {}, "no return token"),
        (SPEC, {"env": None, "env_options": {}}, "needs an environment"),
        (SPEC, {"eval_episodes": 0}, "eval_episodes must be positive"),
        (SPEC, {"target_entropy": 1}, "below that of uniform actions, 0.693"),
        (SPEC, {"width": 8}, "no setting 'width'"),
        (SPEC, {"updates_per_round": 0}, "updates_per_round must be between"),
    ],
)
def test_a_refusal_replaces_nothing(tmp_path, spec, settings, message):
    before = random_checkpoint().save(tmp_path).read_bytes()
    with pytest.raises(ValueError, match=message):
        finetune(
            pendulum_policy(spec), random_data(), tmp_path, overwrite=True, **PENDULUM | settings
        )
    assert (tmp_path / "policy.safetensors").read_bytes() == before


def test_another_methods_run_is_not_resumed(tmp_path):
    finetune(pendulum_policy(), random_data(), tmp_path, **PENDULUM, **BRIEF)
    with pytest.raises(ValueError, match="another method's"):
        train(random_data(), tmp_path, resume=True)


def test_the_checkpoints_own_task_and_higher_target_stay(tmp_path):
    start = pendulum_policy(
        env_id="Pendulum-v1", env_options={"max_episode_steps": 2}, target_return=99
    )
    finetune(start, random_data(), tmp_path, env="Pendulum-v1", episodes_per_round=1, **BRIEF)
    assert (logged(tmp_path, "env_steps")[4], load_checkpoint(tmp_path).acting.target_return) == (
        2,
        99,
    )
