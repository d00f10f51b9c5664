"""Imported checkpoints against the code that wrote them."""

import os
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from transformers import DecisionTransformerConfig, DecisionTransformerModel

from fastdt import Policy
from fastdt.envs import evaluate, make_envs, rollout
from support.models import HUMANOID_FACTS
from tests.episodes import Episode, assert_close, play

FACTS = {"context": 4, "state_mean": 0.5, "state_std": 2, "return_scale": 10, "target_return": 30}
KZL_FACTS = FACTS | {"n_heads": 2, "activation": "relu"}


def transformers_model(**options):
    sizes = {"state_dim": 5, "act_dim": 3, "hidden_size": 32, "n_head": 2, "max_ep_len": 100}
    torch.manual_seed(0)
    model = DecisionTransformerModel(DecisionTransformerConfig(**sizes | options)).eval()
    for parameter in model.parameters():  # the initial weights are too small to show a slip
        noise = torch.randn(parameter.shape)
        parameter.data += noise * (max(parameter.shape) ** -0.5 if parameter.ndim > 1 else 0.1)
    return model


@torch.inference_mode()
def transformers_actions(model, episode, actions, facts):
    """Recomputes each step's window, left-padded and masked as in transformers' example."""
    context, length = facts["context"], len(actions)
    returns = facts["target_return"] - np.cumsum([0, *episode.rewards[:-1]])
    steps = np.arange(length)[:, None] + np.arange(1 - context, 1)  # [length, context]

    def windows(values):
        return torch.tensor(values[steps.clip(0)] * (steps >= 0)[..., None], dtype=torch.float32)

    past_actions = windows(actions)
    past_actions[:, -1] = 0
    outputs = model(
        states=windows((episode.observations - facts["state_mean"]) / facts["state_std"]),
        actions=past_actions,
        returns_to_go=windows(returns[:, None] / facts["return_scale"]),
        timesteps=torch.tensor(steps.clip(0)),
        attention_mask=torch.tensor(steps >= 0).long(),
    )
    return outputs.action_preds[:, -1].numpy()


def assert_acts_like(model, policy, facts=FACTS):
    rng = np.random.default_rng(0)
    episode = Episode(rng.normal(size=(40, 5)), rng.normal(1, 2, 40))
    actions = play(policy, episode)
    assert_close(actions, transformers_actions(model, episode, actions, facts))


def kzl_state_dict(model):
    weights = {k.replace("encoder.", "transformer."): v for k, v in model.state_dict().items()}
    weights.pop("transformer.wpe.weight").zero_()  # also in the model: kzl's has no such table
    return weights


@pytest.fixture
def folder(tmp_path):
    transformers_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({}, 4),
        ({"hidden_size": 128, "n_head": 1}, 10),
        ({"hidden_size": 45, "n_head": 5, "n_inner": 77, "activation_function": "gelu_new"}, 3),
        ({"n_layer": 1, "activation_function": "gelu"}, 6),
        ({"action_tanh": False, "layer_norm_epsilon": 0.1}, 1),
        ({"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}, 4),
    ],
)
def test_transformers_model(tmp_path, options, context, instruction_set):
    model, facts = transformers_model(**options), FACTS | {"context": context}
    model.save_pretrained(tmp_path)
    assert_acts_like(model, Policy.load(tmp_path, **facts), facts)


def test_transformers_bin_file_with_and_without_its_config(folder, tmp_path):
    model = transformers_model()
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_acts_like(model, Policy.load(folder, **FACTS))
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match=r"n_heads.*activation"):
        Policy.load(folder, **FACTS)
    assert_acts_like(model, Policy.load(folder, **KZL_FACTS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights(tmp_path, dtype):
    model = transformers_model().to(dtype)
    model.save_pretrained(tmp_path)
    assert_acts_like(model.float(), Policy.load(tmp_path, **FACTS))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_kzl_state_dict(tmp_path, prefix):
    model = transformers_model(activation_function="gelu_new", action_tanh=False)
    torch.save({prefix + k: v for k, v in kzl_state_dict(model).items()}, tmp_path / "model.pt")
    facts = KZL_FACTS | {"activation": "gelu_tanh", "action_tanh": False}
    assert_acts_like(model, Policy.load(tmp_path / "model.pt", **facts))


def test_one_error_lists_every_missing_fact(tmp_path):
    torch.save(kzl_state_dict(transformers_model()), tmp_path / "model.pt")
    expected = r"n_heads \(usually 1\); activation.*; state_mean.*; state_std.*; return_scale"
    with pytest.raises(ValueError, match=expected) as raised:
        Policy.load(tmp_path / "model.pt", context=20)
    assert "context" not in str(raised.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.update({"embed_goal.weight": torch.ones(2)}), "embed_goal.weight.*trace"),
        (lambda w: w.update({"transformer.wpe.weight": torch.ones(2)}), "unknown: transformer.wpe"),
        (lambda w: w.pop("transformer.h.1.attn.c_attn.bias"), "h.1.attn.c_attn.bias is missing"),
        (lambda w: w.pop("transformer.h.1.ln_1.weight"), "transformer.h.1"),
        (lambda w: w.update({"embed_action.weight": torch.ones(32, 4)}), "embed_action.weight is"),
        (
            lambda w: w.update({"embed_ln.bias": torch.ones(32).long()}),
            "embed_ln.bias is torch.int64",
        ),
        (lambda w: w.pop("transformer.ln_f.weight"), "not those of a Decision Transformer"),
        (lambda w: w.clear(), "does not hold a state dict"),
    ],
)
def test_unexplained_weights_are_refused(tmp_path, edit, message):
    weights = kzl_state_dict(transformers_model())
    edit(weights)
    torch.save(weights, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        Policy.load(tmp_path / "model.pt", **KZL_FACTS)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"n_head": 2, "n_layer": 2}', "n_layer=2, but the weights have 3"),
        ('{"n_head": 5}', "must divide the width"),
        ('{"n_head": 2, "activation_function": "mish"}', "activation 'mish'"),
        ('{"n_head": 2, "action_tanh": "false"}', "action_tanh must be true or false"),
        ('{"n_head": 2', "config.json is not a JSON object"),
    ],
)
def test_a_mismatched_config_is_refused(folder, config, message):
    own = config.replace("{", '{"model_type": "decision_transformer", ')
    (folder / "config.json").write_text(own)
    with pytest.raises(ValueError, match=message):
        Policy.load(folder, **FACTS)


def test_a_truncated_torch_file_is_refused(tmp_path):
    file = tmp_path / "model.pt"
    torch.save(kzl_state_dict(transformers_model()), file)
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(ValueError, match="truncated"):
        Policy.load(file, **KZL_FACTS)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_files_code_never_runs(tmp_path, monkeypatch, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"weight": Trap()}, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=r"would run \w+\.mkdir.*state_dict"):
        Policy.load(tmp_path / "model.pt", **KZL_FACTS)
    assert not (tmp_path / "ran").exists()


def test_a_hub_id_fetches_only_weights_and_config(folder, tmp_path, monkeypatch):
    (folder / "modeling.py").touch()
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def snapshot_download(repository, allow_patterns):
        assert repository == "someone/dt-hopper"
        for name in set(allow_patterns) & {file.name for file in folder.iterdir()}:
            shutil.copy(folder / name, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    assert_acts_like(transformers_model(), Policy.load("someone/dt-hopper", **FACTS))
    assert sorted(file.name for file in snapshot.iterdir()) == ["config.json", "model.safetensors"]
    for local in ("model/typo", "absent/model.pt", "runs/hopper"):
        with pytest.raises(FileNotFoundError, match="no checkpoint at"):
            Policy.load(local)


def test_humanoid_takes_transformers_actions(test_data, instruction_set):
    file = test_data / "dt" / "humanoid_kzl.ckpt"
    policy = Policy.load(file, num_envs=1, **HUMANOID_FACTS)
    steps = list(rollout(policy, make_envs("Humanoid-v4", 1, 0, post_constraint=True), episodes=1))
    observations, actions, rewards = (
        np.concatenate([getattr(step, name) for step in steps])
        for name in ("observations", "actions", "rewards")
    )
    assert len(actions) > 60

    model = DecisionTransformerModel(
        DecisionTransformerConfig(state_dim=376, act_dim=17, max_ep_len=1000)
    ).eval()
    weights = torch.load(file, weights_only=True, map_location="cpu")
    weights = {name.replace("transformer.", "encoder."): value for name, value in weights.items()}
    assert model.load_state_dict(weights, strict=False).missing_keys == ["encoder.wpe.weight"]
    model.encoder.wpe.weight.data.zero_()
    episode = Episode(observations, rewards.astype(float))
    assert_close(actions, transformers_actions(model, episode, actions, HUMANOID_FACTS))


def test_humanoid_walks(test_data):
    policy = Policy.load(test_data / "dt" / "humanoid_kzl.ckpt", num_envs=20, **HUMANOID_FACTS)
    result = evaluate(policy, "Humanoid-v4", 20, env_options={"post_constraint": True})
    assert result.mean_return > 2500
