"""`fastdt train` with its config files, and `fastdt eval` with a sweep or a video."""

import json
import tomllib
from dataclasses import replace

import imageio.v2 as imageio
import numpy as np
import pytest

from fastdt.training.methods.decision_transformer import TrainConfig
from fastdt.training.run.settings import gather_settings, with_preset
from tests.episodes import SMALL, random_checkpoint
from tests.training.runs import TINY_FLAGS, random_data


def test_flags_override_the_file_which_overrides_its_preset(fastdt, tmp_path):
    random_data().save(data := tmp_path / "data")
    (config := tmp_path / "my.toml").write_text(
        'preset = "gym"\r\nlearning-rate = 3e-4\r\nsteps = 99\r\nenv = "Pendulum-v1"\r\n'
        "[env_options]\r\nmax_episode_steps = 3\r\n",
        encoding="utf-8-sig",
    )
    flags = "--config", config, "--eval-every=12", "--eval-episodes=1", "--json", *TINY_FLAGS
    report = json.loads(fastdt("train", data, "--out", tmp_path / "run", *flags))
    used = tomllib.loads((tmp_path / "run" / "config.toml").read_text())
    assert (used["steps"], used["learning_rate"], used["gradient_clip"]) == (12, 3e-4, 0.25)
    evaluated = fastdt("eval", report["checkpoint"], "--episodes=1", "--json")
    assert json.loads(evaluated)["mean_return"] == pytest.approx(report["mean_return"])

    tuned = fastdt(
        "train", data, "--out", tmp_path / "tuned", "--init", tmp_path / "run", "--steps=1"
    )
    assert "1 updates" in tuned


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 5", "not valid TOML"),
        ('steps = "5"', "steps must be an integer"),
        ("steps = 1.5e-3", "steps must be an integer"),
        ("seed = 1e17", "seed must be an integer"),
        ("[model]\nwidth = 5", "no setting 'model'"),
        ("batch-size = 1\nbatch_size = 2", "twice"),
        ('preset = "gim"', "one of 'gym', 'atari'"),
        ('env = "this:Zen-v0"', "imports a module"),
        ("learning_rate = nan", "finite"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, text, message):
    (file := tmp_path / "my.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        TrainConfig.of(with_preset(TrainConfig, gather_settings(file, {})))


@pytest.mark.parametrize("command", ["learn her --env FetchReach-v4", "train x --model trajectory"])
def test_a_preset_for_another_method_is_named(fastdt, tmp_path, command):
    (file := tmp_path / "my.toml").write_text('preset = "gym"')
    assert "the preset 'gym'" in fastdt(*command.split(), "--config", file, "--out", tmp_path)


def test_a_whole_number_may_have_an_exponent(tmp_path):
    (file := tmp_path / "my.toml").write_text("steps = 1e5\nbatch_size = 2.56e2")
    config = TrainConfig.of(gather_settings(file, {}))
    assert repr((config.steps, config.batch_size)) == "(100000, 256)"


@pytest.fixture
def pendulum(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = replace(SMALL, state_shape=(3,), n_actions=1)
    file = random_checkpoint(spec, env_id="Pendulum-v1", dataset_best_return=7).save(tmp_path)
    return "eval", file, "--episodes=2", "--env-option=max_episode_steps=6"


def test_a_sweep_gives_what_each_target_gives_alone(fastdt, pendulum, tmp_path):
    alone = [
        json.loads(fastdt(*pendulum, f"--target={t}", "--json"))["mean_return"] for t in (-9, 0, 30)
    ]
    report = json.loads(fastdt(*pendulum, "--targets=-9,0", "30", "--json"))
    assert report["mean_returns"] == alone
    assert report["correlation"] == pytest.approx(np.corrcoef([-9, 0, 30], alone)[0, 1])
    assert (report["dataset_best_return"], report["plot"]) == (7, "returns.png")
    assert "wrote returns-2.png" in fastdt(*pendulum, "--targets", "5")

    (data := random_data()).save("data")
    report = json.loads(fastdt(*pendulum, "--targets=1", "--data=data", "--plot=a.svg", "--json"))
    assert report["dataset_best_return"] == data.episodes.returns.max()
    assert "the dataset's best" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--targets 1,000", "takes numbers"),
        ("--targets 1,800 3,600", "takes numbers"),
        ("--targets high", "takes numbers"),
        ("--targets 1 --plot a.doc", "must end in"),
        ("--plot a.png", "needs --targets"),
        ("--video a.txt", ".mp4"),
    ],
)
def test_a_mistaken_sweep_or_video(fastdt, pendulum, arguments, message):
    assert message in fastdt(*pendulum, *arguments.split())


def test_a_video_has_a_frame_for_each_step(fastdt, pendulum):
    fastdt(*pendulum, "--video", "episode.mp4")
    with imageio.get_reader("episode.mp4") as frames:
        assert frames.count_frames() == 6
        assert (frames.get_data(0) != frames.get_data(5)).any()
