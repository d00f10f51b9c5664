"""What one update computes, against transformers, torch.distributions and the acting engine."""

import numpy as np
import pytest
import torch
from torch import distributions
from torch.nn import functional

import fastdt
from fastdt import Policy
from fastdt.interop import load_checkpoint
from fastdt.models import DecisionTransformer
from fastdt.models.choices import Choices
from fastdt.models.untrained import untrained
from fastdt.training.methods.decision_transformer import Imitation, TrainConfig
from fastdt.training.parts import fused
from fastdt.training.parts.batches import ToModelUnits
from fastdt.training.parts.dropout import add_dropped, dropped, seed_dropout
from fastdt.training.parts.losses import action_loss
from fastdt.training.parts.muon import Muon
from fastdt.training.parts.optimizer import learning_rate
from fastdt.training.parts.specs import derive_specs
from fastdt.training.run.processes import Processes
from fastdt.training.run.settings import PRESETS
from tests.test_interop import FACTS, transformers_model
from tests.training.runs import TINY, logged, random_data, same_weights

CPU = torch.device("cpu")


@pytest.fixture
def batches(monkeypatch):
    """Every set of windows that is sampled for an update."""
    seen, convert = [], ToModelUnits.__call__
    monkeypatch.setattr(
        ToModelUnits, "__call__", lambda *both: seen.append(both[1]) or convert(*both)
    )
    return seen


@pytest.mark.parametrize("n_heads", [1, 2])
def test_the_loss_follows_transformers_for_200_updates(tmp_path, batches, n_heads, monkeypatch):
    monkeypatch.setattr(fused, "_FEWEST_ROWS", 1)  # the kernels that larger batches get
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    model = transformers_model(n_layer=2, n_head=n_heads, **no_dropout).train()
    model.encoder.wpe.weight.requires_grad_(False).zero_()  # the paper's model has no such table
    model.save_pretrained(tmp_path / "start")
    # The paper's rate. At 1e-3 rounding grows until transformers parts from its own float64 by 1%.
    settings = {"steps": 200, "batch_size": 6, "micro_batch": 4, "learning_rate": 1e-4}
    fastdt.train(
        random_data((5,), 3),
        tmp_path / "run",
        init=Policy.load(tmp_path / "start", **FACTS),
        preset="gym",
        return_scale=FACTS["return_scale"],
        dropout=0,
        reward_weight=0,
        log_every=1,
        **settings,
    )

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1))
    losses, norms = [], []
    for parts in zip(batches[0:400:2], batches[1:400:2], strict=True):
        states, actions, _, returns, timesteps, mask, _ = (
            torch.from_numpy(np.concatenate(field)) for field in zip(*parts, strict=True)
        )
        predicted = model(
            states=(states - FACTS["state_mean"]) / FACTS["state_std"],
            actions=actions,
            returns_to_go=returns[..., None] / FACTS["return_scale"],
            timesteps=timesteps,
            attention_mask=mask.long(),
        ).action_preds
        loss = functional.mse_loss(predicted[mask], actions[mask])
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25).item())
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    assert np.mean(losses[-20:]) < 0.7 * np.mean(losses[:20])
    np.testing.assert_allclose(list(logged(tmp_path / "run", "loss").values()), losses, rtol=1e-3)
    # Adam hides a gradient's size from the loss. Only the first are exact: later, rounding may
    # switch a ReLU.
    first_norms = list(logged(tmp_path / "run", "gradient_norm").values())[:3]
    np.testing.assert_allclose(first_norms, norms[:3], rtol=1e-5)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ({}, {}),
        ({"action_size": 2}, {"attention": "sliding"}),
        ({}, {"behavior_cloning": True, "head": "linear"}),
        ({"discount": 0.5}, {"delayed_rewards": True}),
        ({"obs_shape": (2, 8, 8), "choices": 3}, {"context": 30}),
    ],
)
def test_training_sees_what_acting_sees(tmp_path, data, settings, monkeypatch):
    """Replaying an episode through `act` gives the actions that the update's last labels got."""
    data, seen, forward = random_data(**data), [], DecisionTransformer.forward
    data = data.best(0.01)  # one episode
    before = data.discount, data.delayed_rewards
    settings = TINY | {"steps": 1, "dropout": 0, "anchor": "end", "batch_size": 64} | settings
    config = TrainConfig(**settings)
    start = untrained(*derive_specs(data, None, config))

    def spy(model, *batch, **options):
        seen.append((batch, forward(model, *batch).detach()))
        return forward(model, *batch, **options)

    monkeypatch.setattr(DecisionTransformer, "forward", spy)
    fastdt.train(data, tmp_path, init=start, **settings)
    assert (data.discount, data.delayed_rewards) == before

    policy, (observations, actions, rewards, _) = Policy(start), data.episode(0)
    acted = [policy.act(observations[0])]
    acted += [
        policy.act(observations[t], rewards[t - 1], executed=actions[t - 1])
        for t in range(1, len(rewards))
    ]
    (*_, timesteps, mask), outputs = seen[0]
    labelled = slice(-start.model.context if config.attention else -1, None)
    outputs, timesteps, mask = (x[:, labelled].numpy() for x in (outputs, timesteps, mask))
    if start.model.head == "categorical":
        expected = outputs.argmax(-1)
    else:
        acting = start.acting
        outputs = np.tanh(outputs) if start.model.head == "tanh" else outputs.clip(-1, 1)
        expected = acting.action_offset + acting.action_scale * outputs
    np.testing.assert_allclose(np.array(acted)[timesteps[mask]], expected[mask], atol=1e-4)


def test_threads_share_a_batch_without_changing_the_result(tmp_path):
    for threads in (1, 2):
        fastdt.train(random_data(), tmp_path / str(threads), threads=threads, micro_batch=2, **TINY)
    assert same_weights(tmp_path / "1", tmp_path / "2")


def test_padding_does_not_change_the_loss(monkeypatch):
    data, config = (
        random_data(),
        TrainConfig(**TINY | {"dropout": 0, "anchor": "start", "context": 20}),
    )
    learner = Imitation(
        untrained(*derive_specs(data, None, config)), data, config, CPU, Processes()
    )
    loss, convert = learner.probe(0), ToModelUnits.__call__

    def with_other_padding(self, windows):
        batch = convert(self, windows)
        assert not batch.mask.all()
        return batch._replace(actions=batch.actions.where(batch.mask[..., None], -10))

    monkeypatch.setattr(ToModelUnits, "__call__", with_other_padding)
    assert learner.probe(0) == pytest.approx(loss)


def test_losses_are_negative_log_likelihoods():
    torch.manual_seed(0)
    outputs, actions = torch.randn(50, 6).double(), torch.rand(50, 3).double() * 1.98 - 0.99
    none = Choices((), ())
    normal = distributions.Normal(outputs[:, :3], (3.5 * outputs[:, 3:].tanh() - 1.5).exp())
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    torch.testing.assert_close(
        action_loss("gaussian", outputs, actions, none), -squashed.log_prob(actions).sum(1)
    )
    assert action_loss("gaussian", outputs.float(), actions.sign().float(), none).isfinite().all()
    choices = torch.randint(6, (50,))
    torch.testing.assert_close(
        action_loss("categorical", outputs, functional.one_hot(choices, 6), Choices([6], [0])),
        functional.cross_entropy(outputs, choices, reduction="none"),
    )


def test_dropout_keeps_the_mean_and_follows_the_seed():
    ones = torch.ones(999, 101)
    seed_dropout(0, CPU)
    first, second = dropped(ones, 0.1), add_dropped(ones, ones, 0.1) - 1
    for result in (first, second):
        assert (result == 0).float().mean() == pytest.approx(0.1, abs=0.005)
        assert result.mean() == pytest.approx(1, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.002)
    seed_dropout(0, CPU)
    assert torch.equal(dropped(ones, 0.1), first)


def test_a_short_run_shortens_the_warm_up():
    paper = TrainConfig(**PRESETS["gym"])
    assert [learning_rate(paper, step) for step in (0, 9_999, 99_999)] == pytest.approx(
        [1e-8, 1e-4, 1e-4]
    )
    assert learning_rate(TrainConfig(**PRESETS["gym"] | {"steps": 500}), 49) == pytest.approx(1e-4)


@pytest.mark.parametrize("settings", [{}, {"precision": "bfloat16", "optimizer": "muon"}])
def test_the_target_return_selects_the_behavior(tmp_path, settings):
    """Each step pays its action, and each episode keeps to one of three actions."""
    rng, data = np.random.default_rng(0), fastdt.TrajectoryBuffer(1000)
    for action in [0, 1, 2] * 20:
        data.add_episode(rng.normal(size=(2, 2)), [action] * 2, [action] * 2)
    recipe = TINY | {"steps": 100, "learning_rate": 1e-2, "batch_size": 32, "dropout": 0}
    fastdt.train(data, tmp_path / "dt", **recipe | settings)
    for target, action in [(0, 0), (2, 1), (None, 2)]:
        assert Policy.load(tmp_path / "dt", target_return=target).act([0, 0]) == action


def test_percent_behavior_cloning_copies_the_best_episodes(tmp_path):
    data = fastdt.TrajectoryBuffer(1000)
    for action in [0, 0, 0, 1] * 5:
        data.add_episode(np.zeros((2, 2)), [action] * 2, [action] * 2)
    settings = TINY | {"steps": 30, "learning_rate": 2e-2, "behavior_cloning": True}
    for fraction, action in [(1, 0), (0.25, 1)]:
        result = fastdt.train(data, tmp_path / str(fraction), best_fraction=fraction, **settings)
        assert not load_checkpoint(result.checkpoint).model.return_token
        assert Policy.load(result.checkpoint).act([0, 0]) == action


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_muon_steps_as_pytorchs_does(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (start.clone().requires_grad_() for _ in range(2))
    muon = Muon([ours], weight_decay=0.1)
    muon.param_groups[0]["lr"] = 0.1
    reference = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(shape)
        muon.step()
        reference.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # PyTorch's rounds to bfloat16.
