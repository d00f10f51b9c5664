"""The model that loads is the one that was trained, or the error asks for what is unknown."""

import argparse
import json
from dataclasses import replace

import httpx2
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import DecisionTransformerModel

from fastdt import Policy
from fastdt.interop import load_checkpoint
from fastdt.interop.foreign import import_state_dict
from fastdt.interop.reading import read_file
from tests.episodes import Episode, assert_close, play, random_checkpoint, random_episode
from tests.interop.recorded import Case
from tests.test_interop import (
    FACTS,
    KZL_FACTS,
    assert_acts_like,
    kzl_state_dict,
    transformers_model,
)

BOUNDS = {"action_low": -1, "action_high": 1}


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if name not in without}
    (folder / "config.json").write_text(json.dumps(kept))


def test_an_unrelated_config_supplies_nothing(tmp_path):
    model = transformers_model(n_head=4, activation_function="gelu")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    (tmp_path / "config.json").write_text('{"seed": 3, "hidden_size": 256}')
    with pytest.raises(ValueError, match=r"pass them: n_heads .*; activation"):
        Policy.load(tmp_path, **FACTS)
    assert_acts_like(model, Policy.load(tmp_path, n_heads=4, activation="gelu", **FACTS))


def test_a_config_that_may_be_another_models_must_be_chosen_or_ignored(tmp_path):
    model = transformers_model(n_head=4)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    (file := tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_head": 4}')
    with pytest.raises(ValueError, match=r"sets n_head, but may be another.*config=\{\}"):
        Policy.load(tmp_path, **FACTS)
    with pytest.raises(ValueError, match="pass them: activation"):
        Policy.load(tmp_path, config=file, **FACTS)
    assert_acts_like(model, Policy.load(tmp_path, config=file, activation="relu", **FACTS))
    file.write_text('{"model_type": "gpt2", "n_head": 8}')
    assert_acts_like(model, Policy.load(tmp_path, config={}, **KZL_FACTS | {"n_heads": 4}))


def test_another_algorithms_yaml_is_not_corls(test_data, tmp_path):
    case = Case(test_data / "formats" / "corl")
    (tmp_path / case.file.name).write_bytes(case.file.read_bytes())
    (tmp_path / "config.yaml").write_text("reward_scale: 10\ntau: 0.005\n")
    with pytest.raises(ValueError, match="sets reward_scale, but may be another"):
        load_checkpoint(tmp_path, n_heads=4, max_action=2)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_attention_heads": 4, "num_hidden_layers": 3, "without": ["n_head", "n_layer"]},
        {"num_attention_heads": 8},
        {"without": ["n_head", "activation_function", "action_tanh"]},
        {"activation_function": "gelu_python_tanh"},
        {"activation_function": "gelu_accurate"},
        {"activation_function": "linear"},
    ],
    ids=str,
)
def test_a_config_means_what_it_means_to_transformers(tmp_path, changes):
    transformers_model().save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    model = DecisionTransformerModel.from_pretrained(tmp_path)
    assert_acts_like(model, Policy.load(tmp_path, **FACTS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_length": 20, "num_beams": 1}, "pass them: context"),
        ({"max_length": 4, "is_causal": False}, "is_causal"),
        ({"max_length": 4, "num_hidden_layers": 2}, "n_layer=2, but the weights have 3"),
    ],
)
def test_settings_that_do_not_describe_the_model(tmp_path, changes, message):
    transformers_model().save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path, **FACTS | {"context": None})


@pytest.fixture
def deterministic_online_dt(test_data):
    content = read_file(test_data / "formats" / "online_dt" / "model.pt")
    weights = content["model_state_dict"].items()
    bare = {name.replace(".mu.", ".0."): x for name, x in weights if "log_std" not in name}
    return bare, content["args"]


def test_a_bare_online_dt_state_dict_is_not_taken_for_kzls(deterministic_online_dt):
    weights, args = deterministic_online_dt
    with pytest.raises(ValueError, match="codebase='kzl_gym' or codebase='online_dt'"):
        import_state_dict(weights, **KZL_FACTS)
    named = import_state_dict(weights, codebase="online_dt", **KZL_FACTS, **BOUNDS)
    content = {"model": weights, "args": argparse.Namespace(**args)}
    told = import_state_dict(content, **FACTS, **BOUNDS)
    assert named.model.n_timesteps == told.model.n_timesteps == 0


def test_kzls_weights_are_ambiguous_once_their_names_are_sorted(tmp_path):
    model = transformers_model()
    safetensors.torch.save_file(kzl_state_dict(model), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="fit several codebases"):
        Policy.load(tmp_path, **KZL_FACTS)
    assert_acts_like(model, Policy.load(tmp_path, codebase="kzl_gym", **KZL_FACTS))


@torch.inference_mode()
def actions_without(dropped, model, episode):
    """What a fork does that stacks only two of a step's tokens."""
    states = torch.tensor((episode.observations - FACTS["state_mean"]) / FACTS["state_std"]).float()
    returns = FACTS["target_return"] - np.cumsum([0, *episode.rewards[:-1]])
    returns = torch.tensor(returns[:, None] / FACTS["return_scale"]).float()
    actions = torch.zeros(len(states), 3)
    for t in range(len(states)):
        steps = torch.arange(max(0, t + 1 - FACTS["context"]), t + 1)
        tokens = {
            "return": model.embed_return(returns[steps]),
            "state": model.embed_state(states[steps]),
            "action": model.embed_action(actions[steps]),
        }
        del tokens[dropped]
        stacked = torch.stack([*tokens.values()], 1) + model.embed_timestep(steps)[:, None]
        inputs = model.embed_ln(stacked).flatten(0, 1)[None]
        positions = torch.zeros(inputs.shape[:2], dtype=torch.long)
        mask = torch.ones_like(positions)
        hidden = model.encoder(inputs_embeds=inputs, position_ids=positions, attention_mask=mask)
        actions[t] = model.predict_action(hidden[0][0, [*tokens].index("state") - 2])
    return actions.numpy()


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("dropped", ["return", "action"])
@pytest.mark.parametrize("codebase", ["kzl_gym", "transformers"])
def test_a_fact_describes_a_fork_that_drops_a_token(tmp_path, codebase, dropped, stored):
    model, rng = transformers_model(), np.random.default_rng(0)
    weights = kzl_state_dict(model) if codebase == "kzl_gym" else model.state_dict()
    kept = {name: x for name, x in weights.items() if stored or f"embed_{dropped}" not in name}
    torch.save(kept, tmp_path / "model.pt")
    policy = Policy.load(tmp_path, **KZL_FACTS, **{f"{dropped}_token": False})
    episode = Episode(rng.normal(size=(12, 5)), rng.normal(1, 2, 12))
    assert_close(play(policy, episode), actions_without(dropped, model, episode))


@pytest.mark.parametrize("token", ["return_token", "action_token"])
@pytest.mark.parametrize("name", ["kzl_atari", "online_dt", "min_dt", "corl"])
def test_other_codebases_can_drop_a_token(test_data, name, token):
    checkpoint = Case(test_data / "formats" / name).load(context=3, **{token: False})
    assert checkpoint.model.tokens_per_step == 2 and not getattr(checkpoint.model, token)
    episode = random_episode(checkpoint.model)
    expected = play(Policy(checkpoint, device="reference"), episode)
    assert_close(play(Policy(checkpoint), episode), expected)


def test_a_token_that_training_never_reached_is_asked_about(tmp_path):
    model = transformers_model()
    model.embed_return.bias.data.zero_()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"not its return embedding.*return_token=False"):
        Policy.load(tmp_path, **FACTS)
    assert_acts_like(model, Policy.load(tmp_path, return_token=True, **FACTS))


@pytest.mark.parametrize(
    "name", ["transformer.wpe.weight", "predict_rtg2.weight", "predict_action.log_std"]
)
def test_rename_does_not_hide_the_sign_of_other_arithmetic(name):
    weights = kzl_state_dict(transformers_model()) | {name: torch.ones(3)}
    with pytest.raises(ValueError, match=f"rename cannot leave out {name}"):
        import_state_dict(weights, rename={name: None}, **KZL_FACTS)


def test_a_folder_with_two_models_is_refused(tmp_path):
    (model := transformers_model()).save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_acts_like(model, Policy.load(tmp_path, **FACTS))
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"model\.safetensors and model\.pt, so give the path"):
        Policy.load(tmp_path, **FACTS)


def test_an_environments_options_do_not_pass_to_another(tmp_path):
    checkpoint = random_checkpoint()
    acting = replace(checkpoint.acting, env_id="A-v0", env_options={"frame_skip": 2})
    replace(checkpoint, acting=acting).save(tmp_path)
    assert load_checkpoint(tmp_path, env_id="A-v0").acting.env_options == {"frame_skip": 2}
    assert load_checkpoint(tmp_path, env_id="B-v0").acting.env_options == {}


@pytest.mark.parametrize(
    "error",
    [
        httpx2.ProxyError("403 Forbidden"),
        huggingface_hub.errors.XetDownloadError("no route"),
        TimeoutError(),
    ],
    ids=repr,
)
def test_a_failure_to_reach_the_hub_is_one_line(fastdt, tmp_path, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    monkeypatch.chdir(tmp_path)
    message = fastdt("convert", "someone/dt-hopper", "new/folder")
    assert message.startswith("error: someone/dt-hopper is not a local path")
    assert type(error).__name__ in message and str(error) in message
    assert not any(tmp_path.iterdir())
