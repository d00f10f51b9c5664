"""`fastdt convert` and `fastdt check`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fastdt import Policy
from fastdt.engines import cpu
from fastdt.interop import load_checkpoint
from tests.episodes import SMALL, VARIANTS, assert_close, play, random_checkpoint, random_episode
from tests.test_interop import FACTS, assert_acts_like, transformers_model

QUICK = ("--timed-steps", 3, "--episodes", 2)


@pytest.fixture
def hopper(tmp_path):
    return random_checkpoint(replace(SMALL, state_shape=(11,)), target_return=None).save(tmp_path)


def test_convert_takes_facts_from_flags_and_files(fastdt, tmp_path):
    model, source, out = transformers_model(), tmp_path / "source", tmp_path / "out"
    model.save_pretrained(source)
    assert "context (usually 20)" in fastdt("convert", source, out)
    assert not out.exists()

    np.save(source / "mean.npy", np.full(5, FACTS["state_mean"]))
    facts = {"state_mean": "mean.npy", "state_std": 2, "return_scale": 10, "context": 9}
    (source / "facts.json").write_text(json.dumps(facts))
    flags = "--facts", source / "facts.json", "--fact", "context=4", "--target", 30, "--env", "A-v0"
    unused = 'rename={"^predict_state": null}'
    report = json.loads(fastdt("convert", source, out, *flags, "--fact", unused, "--json"))
    assert_acts_like(model, Policy.load(report["checkpoint"]))
    assert load_checkpoint(out).acting.env_id == "A-v0"


def test_facts_as_people_type_them(fastdt, hopper, tmp_path):
    file = tmp_path / "facts.json"
    command = "convert", hopper, tmp_path / "out", "--facts", file
    file.write_text('{"context": 3, "context": 2}')
    assert "gives context two values" in fastdt(*command)
    file.write_text('{"context": 3,\r\n"activation": "ReLU "}', "utf-8-sig")
    assert "context 3" in fastdt(*command)


def test_convert_replaces_nothing_unasked(fastdt, hopper, tmp_path):
    before = hopper.read_bytes()
    assert "--overwrite" in fastdt("convert", hopper, tmp_path, "--target", 5)
    assert "cannot write a .safetensors" in fastdt("convert", hopper, hopper, "--to", "onnx")
    assert "context must be" in fastdt("convert", hopper, hopper, "--overwrite", "--fact=context=0")
    (tmp_path / "notes").touch()
    for name in ("notes", "model.pt"):
        assert "neither a folder" in fastdt("convert", hopper, tmp_path / name, "--overwrite")
    assert hopper.read_bytes() == before
    fastdt("convert", hopper, hopper, "--overwrite", "--target", 5)
    assert load_checkpoint(hopper).acting.target_return == 5


def onnx_actions(file, episode, n_envs):
    """The loop that docs/checkpoints.md describes."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(file)
    left = json.loads(session.get_modelmeta().custom_metadata_map["fastdt"])["target_return"]
    window = {
        each.name: np.zeros((n_envs, *each.shape[1:]), np.float32) for each in session.get_inputs()
    }
    window["timesteps"] = np.full_like(window["timesteps"], -1, np.int64)
    feedback = 0
    for t, (observation, reward) in enumerate(zip(*episode, strict=True)):
        for name, value in zip(window, (observation, left, feedback, t), strict=True):
            window[name] = np.roll(window[name], -1, axis=1)
            window[name][:, -1] = value
        action, feedback, _ = session.run(None, window)
        left -= reward
        yield action[-1]


@pytest.mark.parametrize(
    ("spec", "acting"),
    [
        (
            replace(VARIANTS["torchrl"], head="gaussian", n_layers=1, reward_head=True),
            {"action_offset": [0, 1, 2], "action_scale": 2, "action_high": 1.5, "return_high": 25}
            | {"state_low": -0.5, "state_high": 0.5},
        ),
        (
            replace(VARIANTS["small_image"], head="categorical", n_layers=1, n_timesteps=9),
            {"whole_returns": True, "return_scale": 3},
        ),
    ],
)
def test_onnx_graph_takes_the_policys_actions(fastdt, tmp_path, spec, acting):
    checkpoint, episode = random_checkpoint(spec, **acting), random_episode(spec)
    assert "policy.onnx" in fastdt("convert", checkpoint.save(tmp_path), tmp_path, "--to", "onnx")
    expected = play(Policy(checkpoint), episode)
    for n_envs in (1, 3):
        assert_close(list(onnx_actions(tmp_path / "policy.onnx", episode, n_envs)), expected, 2e-5)
    assert b"decision_transformer.py" not in (tmp_path / "policy.onnx").read_bytes()


def test_check_measures_the_exact_engine_and_each_option(fastdt, hopper):
    assert "--target" in fastdt("check", hopper, "--env", "Hopper-v4")
    arguments = "--env", "Hopper-v4", "--target", 30, "--json"
    report = json.loads(fastdt("check", hopper, *arguments, *QUICK))
    assert report["passed"] and report["episodes"] == 2
    sliding, *lower = report["variants"]
    assert sliding["attention"] == "sliding"
    assert [row["precision"] for row in lower] == ["bfloat16", "int16", "int8"]
    assert report["largest_difference"] < 2e-5 < lower[0]["largest_difference"] < 0.1
    assert lower[1]["largest_difference"] < 1e-3 < lower[2]["largest_difference"] < 5e-2
    assert lower[1]["mean_return"] == pytest.approx(report["mean_return"], rel=0.05)
    assert lower[2]["mean_return"] != report["mean_return"] and lower[2]["standard_error"] > 0
    assert sliding["largest_difference"] > 1e-3
    assert report["speedup"].keys() == {"paced", "back_to_back"}


def test_check_prints_returns_unless_told_not_to(fastdt, hopper):
    arguments = "check", hopper, "--env", "Hopper-v4", "--target", 30, *QUICK
    assert fastdt(*arguments).count("±") == 6  # five rows and the note
    assert "return" not in fastdt(*arguments, "--return-episodes", 0)


def test_check_without_an_environment(fastdt, tmp_path):
    file = random_checkpoint(VARIANTS["d3rlpy_discrete"], sample=True).save(tmp_path)
    output = fastdt("check", file, *QUICK, "--max-steps", 20)
    for expected in ("random observations", "20 steps", "logits", "100.0%", "has no meaning"):
        assert expected in output


def test_check_fails_on_an_engine_that_is_wrong(fastdt, tmp_path, monkeypatch):
    compile_policy = cpu.compile_policy
    monkeypatch.setattr(
        cpu,
        "compile_policy",
        lambda spec, *rest: compile_policy(replace(spec, norm_eps=0.01), *rest),
    )
    assert "differs from plain PyTorch" in fastdt(
        "check", random_checkpoint(SMALL).save(tmp_path), *QUICK
    )
