"""The last step's distribution, and attention maps."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions

from fastdt import Policy, trace
from fastdt.models.layers import Block, masked_attention
from tests.episodes import (
    MEMORY_VARIANTS,
    SMALL,
    VARIANTS,
    assert_close,
    model_outputs,
    play,
    random_checkpoint,
    random_episode,
)
from tests.spaces import ACTIONS, OBSERVATIONS, checkpoint_for

GAUSSIAN, CATEGORICAL = (replace(SMALL, head=head) for head in ("gaussian", "categorical"))


def played(policy, episode):
    seen = []
    return play(policy, episode, lambda: seen.append(policy.distribution())), seen


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_gaussian_is_the_models_and_its_density_is_in_raw_units(device, sample):
    checkpoint = random_checkpoint(GAUSSIAN, sample=sample, action_offset=1, action_scale=[1, 2, 4])
    episode = random_episode()
    actions, seen = played(Policy(checkpoint, device=device, seed=0), episode)
    unit = (actions - 1) / np.array([1, 2, 4])
    mean, raw = torch.tensor(model_outputs(checkpoint, episode, unit)).double().chunk(2, -1)
    std = (-5 + 3.5 * (raw.tanh() + 1)).exp()
    assert_close([x.mean for x in seen], mean)
    np.testing.assert_allclose([x.std for x in seen], std, rtol=1e-3)
    squash = (
        distributions.TanhTransform(),
        distributions.AffineTransform(1, torch.tensor([1, 2, 4])),
    )
    expected = distributions.TransformedDistribution(distributions.Normal(mean, std), list(squash))
    inside = np.abs(unit).max(1) < 0.999  # Beyond that, a rounded action hides what was drawn.
    densities = np.array([x.log_prob for x in seen])
    assert inside.sum() > 3 and np.isfinite(densities).all()
    clipped = torch.tensor(1 + unit.clip(-0.9999, 0.9999) * [1, 2, 4])
    assert_close(densities[inside], expected.log_prob(clipped).sum(1)[inside], 0.01)


def test_logits_are_the_models():
    checkpoint, episode = random_checkpoint(CATEGORICAL, sample=True), random_episode()
    actions, seen = played(Policy(checkpoint, seed=0), episode)
    logits = torch.tensor(model_outputs(checkpoint, episode, actions))
    assert_close([x.logits for x in seen], logits)
    expected = distributions.Categorical(logits=logits).log_prob(torch.tensor(actions))
    assert_close([x.log_prob for x in seen], expected)


def test_masks_several_values_and_environments():
    checkpoint = checkpoint_for(OBSERVATIONS["matrix"], ACTIONS["multi_discrete"], sample=True)
    policy, mask = Policy(checkpoint, num_envs=3, seed=0), np.arange(12) % 2 == 0
    actions = policy.act(np.ones((2, 5, 4)), env_ids=[2, 0], action_mask=[mask, mask])
    log_prob, logits, *_ = copy.deepcopy(policy).distribution()
    assert np.isnan(log_prob[1]) and (np.isfinite(logits[[0, 2]]) == mask).all()
    for env, action in zip([2, 0], actions - [0, -2, 7], strict=True):
        parts = torch.tensor(logits[env]).split([3, 4, 5])
        assert_close(
            log_prob[env], sum(x.log_softmax(0)[i] for x, i in zip(parts, action, strict=True))
        )
    policy.reset(env_ids=[0])
    assert np.isnan(policy.distribution().log_prob).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "name", ["small", "min_dt", "no_return", "torchrl", "kzl_atari", "sliding", "spans", "gtrxl_dt"]
)
def test_attention_maps_are_those_behind_the_last_action(name, monkeypatch):
    spec = (VARIANTS | MEMORY_VARIANTS)[name]
    checkpoint, episode, used = random_checkpoint(spec), random_episode(spec), []
    policy = Policy(checkpoint)
    actions = play(policy, episode)
    maps = policy.attention_maps()

    def spy(queries, keys, values, visible, dropout, bias):
        scores = torch.einsum("bqhd,bkhd->bhqk", queries, keys) / keys.shape[-1] ** 0.5
        used.append((scores + (0 if bias is None else bias)).where(visible, -torch.inf).softmax(-1))
        return masked_attention(queries, keys, values, visible, dropout, bias)

    monkeypatch.setattr(Block, "attention", staticmethod(spy))
    model_outputs(checkpoint, episode, actions)
    last_layer = used[-1][0, :, -1]  # Its queries are the states.
    last_layer = last_layer[:, : last_layer.shape[1] - spec.action_token][:, -len(maps.tokens) :]
    assert_close(maps.weights[-1, :, -1], last_layer)
    assert maps.weights.shape == (spec.n_layers, spec.n_heads, *[len(maps.tokens)] * 2)
    assert maps.tokens[-1] == f"state {len(actions) - 1}"
    assert_close(maps.weights.sum(-1), 1)
    assert not np.triu(maps.weights, 1).any()


def test_a_short_window_of_one_environment_and_its_plot():
    policy = Policy(random_checkpoint(), num_envs=2)
    for _ in range(2):
        policy.act(np.ones((1, 5)), 0, env_ids=[1])
    maps = policy.attention_maps(1)
    assert maps.tokens == ("return 0", "state 0", "action 0", "return 1", "state 1")
    maps.plot("maps.svg")
    assert "<svg" in Path("maps.svg").read_text()
    with pytest.raises(ValueError, match="no step yet"):
        policy.attention_maps(0)


def test_what_a_policy_lacks_is_named():
    with pytest.raises(ValueError, match="no distribution"):
        Policy(random_checkpoint()).distribution()
    sizes = {"observation_shape": (2,), "n_actions": 2, "context": 2, "target_return": 1}
    traced = trace(lambda returns, states, *_: states @ (2 * torch.eye(2)), discrete=True, **sizes)
    traced.act([1, 3])
    assert traced.distribution().logits.tolist() == [2, 6]
    with pytest.raises(ValueError, match="which a compiled policy lacks"):
        traced.attention_maps()
