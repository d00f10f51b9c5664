"""PPO, its segments and CoBERL's loss."""

import json
import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from typer.testing import CliRunner

import fastdt
from fastdt import Policy, TrajectoryBuffer
from fastdt.cli import app
from fastdt.envs import evaluate, make_envs
from fastdt.interop import load_checkpoint
from fastdt.models import DecisionTransformer
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, ModelSpec
from fastdt.training.methods.ppo import PPO, PPOConfig, gae
from fastdt.training.parts import contrastive
from fastdt.training.parts.batches import ToModelUnits
from fastdt.training.parts.segments import RolloutBatch
from tests.training.online import assert_resumes_exactly
from tests.training.runs import logged, random_data

pytestmark = pytest.mark.usefixtures("no_curves")

CPU, CORRIDOR = torch.device("cpu"), "fastdt/Corridor-v0"
SMALL = {"width": 16, "n_heads": 2, "context": 4, "random_episodes": 4, "eval_episodes": 0}
GTRXL = ModelSpec((3,), 4, width=16, n_layers=2, n_heads=2, context=5, return_token=False)
GTRXL = replace(GTRXL, attention="sliding", head="categorical")
GTRXL = replace(GTRXL, gated=True, relative_positions=True, action_token=False, n_timesteps=0)
AGENTS = {
    "gtrxl": GTRXL,
    "spans": replace(GTRXL, span_ramp=2, action_token=True),
    "coberl": replace(GTRXL, lstm=True),
    "lstm": replace(GTRXL, lstm=True, n_layers=0),
}


class Lamp(gymnasium.Env):
    """Pays 1 a step for 3 steps, whatever is done."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(1,), terminates=False):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self._terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self._left = 3
        return self.observation_space.sample(), {}

    def step(self, action):
        self._left -= 1
        over = self._left == 0
        return self.observation_space.sample(), 1.0, over and self._terminates, over, {}


gymnasium.register("tests/Lamp-v0", Lamp)


def model_of(spec):
    return DecisionTransformer.from_checkpoint(untrained(spec, ActingSpec()))


def rollouts_of(data, spec=GTRXL):
    return RolloutBatch(data, ToModelUnits(spec, ActingSpec(), CPU), CPU)


@pytest.mark.parametrize("spec", AGENTS.values(), ids=AGENTS)
@torch.no_grad()
def test_segments_give_each_episode_what_it_gets_alone(spec):
    data, model = random_data(choices=4), model_of(spec)
    rollouts = rollouts_of(data, spec)
    outputs = torch.full((len(rollouts.rewards), 4), math.nan)
    for segment in rollouts.segments(model, np.array([3, 0, 4, 1, 2]), 3):
        outputs[segment.indices[segment.has_observation]] = model.head(
            segment.features[segment.has_observation]
        )
    for index, start in enumerate(rollouts.starts):
        states, actions, *_ = data.episode(index)
        actions, steps = torch.eye(4)[[*actions, 0]], torch.arange(len(states))
        alone = model(steps[None] * 0.0, torch.tensor(states)[None], actions[None], steps[None])
        torch.testing.assert_close(outputs[start + steps], alone[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "agent", [{"span_ramp": 2, "action_token": True}, {"lstm": True}], ids=["spans", "coberl"]
)
def test_the_trainer_sees_what_the_engine_saw(agent, tmp_path, monkeypatch):
    """Environments play several episodes each, so a leak on either side would change actions."""
    choices, begin_round = [], PPO._begin_round

    def compared(self):
        begin_round(self)
        rollouts = self._rollouts
        for segment in rollouts.segments(self._model, np.arange(len(rollouts.lengths)), 3):
            outputs = self._model.head(segment.features[segment.has_action]).detach()
            chosen = outputs[segment.actions[segment.has_action].bool()]
            assert (outputs.amax(-1) - chosen).max() < 1e-4
            choices.extend(outputs.argmax(-1).tolist())

    def decided(data, envs, config, new_agent=fastdt.training.methods.ppo._new_agent):
        start = new_agent(data, envs, config)
        return untrained(start.model, start.acting)

    monkeypatch.setattr("fastdt.training.methods.ppo._new_agent", decided)
    monkeypatch.setattr(PPO, "_begin_round", compared)
    monkeypatch.setattr(PPO, "behavior", PPO.checkpoint)
    settings = SMALL | agent | {"steps": 1, "episodes_per_round": 150, "sample": False}
    fastdt.learn("ppo", tmp_path, env="fastdt/BitFlip-v0", **settings)
    assert len(choices) > 2000 and len(set(choices)) > 3


def test_only_a_time_out_is_bootstrapped():
    data = TrajectoryBuffer(10)
    for terminated in (True, False):
        data.add_episode(np.zeros((3, 3)), [0, 1], [1, 2], terminated)
    advantages = gae(rollouts_of(data), np.array([3.0, 4, 8, 3, 4, 8]), 0.5, 0.25)
    last = np.array([2 - 4, 2 + 0.5 * 8 - 4])
    first = 1 + 0.5 * 4 - 3 + 0.5 * 0.25 * last
    np.testing.assert_allclose(advantages, [first[0], last[0], 0, first[1], last[1], 0])


@pytest.mark.parametrize(("terminates", "worth"), [(True, 1.75), (False, 2)])
def test_values_reach_past_a_time_out(terminates, worth, tmp_path, monkeypatch):
    learners = []
    monkeypatch.setattr(PPO, "probe", lambda self, step: learners.append(self) or 0.0)
    settings = SMALL | {"n_layers": 0, "lstm": True, "discount": 0.5, "learning_rate": 0.02}
    settings |= {"steps": 60, "updates_per_round": 6, "minibatches": 1, "episodes_per_round": 8}
    options = {"terminates": terminates}
    fastdt.learn("ppo", tmp_path, env="tests/Lamp-v0", env_options=options, **settings)
    first_returns = learners[-1]._targets[2, learners[-1]._rollouts.starts]
    np.testing.assert_allclose(first_returns, worth, atol=0.05)


def test_it_learns_to_remember(tmp_path):
    settings = SMALL | {"n_layers": 1, "steps": 160, "learning_rate": 0.005, "segment": 2}
    fastdt.learn("ppo", tmp_path, env=CORRIDOR, env_options={"length": 3}, **settings)
    assert evaluate(Policy.load(tmp_path, num_envs=50, seed=0), episodes=200).mean_return > 0.9


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("Pendulum-v1", {"max_episode_steps": 9}),
        ("MiniGrid-MemoryS7-v0", {"max_episode_steps": 9}),
        ("tests/Lamp-v0", {"shape": [3, 6, 6]}),
    ],
    ids=["continuous", "dict", "image"],
)
def test_resuming_is_exact(env, options, tmp_path, monkeypatch):
    def start(out, batch_size=None, **settings):
        if "resume" not in settings:
            settings = SMALL | settings | {"env": env, "env_options": options, "minibatches": 2}
            settings |= {"n_layers": 1, "lstm": True, "span_ramp": 2, "contrastive_weight": 1}
            settings |= {"segment": 5, "action_token": True}
        fastdt.learn("ppo", out, **settings)

    assert_resumes_exactly(start, tmp_path, monkeypatch)
    divergences = logged(tmp_path / "whole", "approx_kl")
    assert max(divergences[1], divergences[5]) < 1e-7 < divergences[4]


def test_the_command(tmp_path):
    flags = f"--env {CORRIDOR} --env-option length=2 --steps 2 --width 8 --no-gated --json"
    result = CliRunner().invoke(app, ["learn", "ppo", "--out", str(tmp_path), *flags.split()])
    model = load_checkpoint(json.loads(result.stdout)["checkpoint"]).model
    assert (model.gated, model.relative_positions, model.tokens_per_step) == (False, True, 1)


@pytest.mark.parametrize(
    "bad",
    [
        {"minibatches": 9},
        {"segment": 0},
        {"clip": 0},
        {"episodes_per_round": 0},
        {"entropy_weight": -1},
        {"dropout": 0.1},
        {"n_layers": 0, "lstm": True, "contrastive_weight": 1},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PPOConfig.of({"env": CORRIDOR, **bad})


@torch.no_grad()
def test_the_masked_pass_sees_later_steps_but_no_padding_and_no_other_row():
    model, x = model_of(GTRXL), torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(0))
    real = torch.arange(4) < torch.tensor([[3], [4]])

    def first_output_follows(row, step):
        changed = x.clone()
        changed[row, step, 0] += 5
        one, other = (contrastive.bidirectional(model, each, real)[0, 0] for each in (x, changed))
        return not torch.equal(one, other)

    assert first_output_follows(0, 2)
    assert not first_output_follows(0, 3)
    assert not first_output_follows(1, 1)


def test_a_masked_step_is_hidden_from_its_own_prediction(monkeypatch):
    monkeypatch.setattr(contrastive, "contrastive_loss", lambda x, y, chosen: (x[chosen], chosen))
    x = torch.randn(1, 6, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    real, rng = torch.ones(1, 6, dtype=torch.bool), np.random.default_rng(0)
    predicted, chosen = contrastive.MaskedContrast(16)(model_of(GTRXL), x, real, rng)
    predicted.sum().backward()
    assert (x.grad[0] == 0).all(-1).nonzero().flatten().tolist() == chosen.tolist()


def test_the_contrastive_loss_equals_its_definition():
    drawn = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    x, y = torch.nn.functional.normalize(drawn, dim=-1)
    expected = 0
    for i in (3, 1):
        for own, other in ((x, y), (y, x)):
            total = (other @ own[i]).exp().sum() + (own @ own[i]).exp().sum() - math.e
            expected += total.log() - own[i] @ other[i]
        xx, xy, yx, yy = ((b @ a[i]).softmax(0) for a in (x, y) for b in (x, y))
        for p, q in ((xx, yy), (xy, yy), (yx, xx), (xy, yx)):
            expected += (p * (p / q).log()).sum() / 4
    chosen = torch.tensor([3, 1])
    torch.testing.assert_close(contrastive.contrastive_loss(x, y, chosen)[0], expected / 2)
    assert contrastive.contrastive_loss(x, x, chosen)[1] == 1


def test_only_the_corridors_first_step_shows_the_cue():
    ids, (one, other) = (
        np.arange(200),
        (make_envs(CORRIDOR, 200, 0, length=3, distractors=2) for _ in "ab"),
    )
    cues = (one.reset(ids)[:, 0] > 0).astype(int)
    other.reset(ids)
    assert 0.4 < cues.mean() < 0.6
    for step in range(4):
        right, wrong = one.step(cues, ids), other.step(1 - cues, ids)
        np.testing.assert_array_equal(right.observations, wrong.observations)
        assert (right.observations[:, :2] == [0, step == 2]).all()
        assert (right.terminated == (step == 3)).all()
        assert (right.rewards == (step == 3)).all() and not wrong.rewards.any()


def test_the_kl_stop_ends_a_rounds_updates_and_survives_resuming(tmp_path):
    settings = SMALL | {"env": CORRIDOR, "env_options": {"length": 2}, "steps": 16, "log_every": 1}
    settings |= {"learning_rate": 0.03, "target_kl": 1e-4}
    fastdt.learn("ppo", tmp_path / "whole", **settings)
    skipped, kl = (logged(tmp_path / "whole", name) for name in ("skipped", "approx_kl"))
    for steps in (range(1, 9), range(9, 17)):
        stop = next(step for step in steps if kl[step] > 1e-4)
        assert steps[0] < stop < steps[-1]
        assert [skipped[step] for step in steps] == [step >= stop for step in steps]

    def weights_after(step):
        result = fastdt.learn(
            "ppo",
            tmp_path / "parts",
            resume=True,
            callbacks=lambda x: x["step"] == step,
            **settings,
        )
        return load_checkpoint(result.checkpoint).weights["head.weight"]

    assert (weights_after(stop - 1) == weights_after(stop + 1)).all()
    assert (weights_after(16) == load_checkpoint(tmp_path / "whole").weights["head.weight"]).all()
