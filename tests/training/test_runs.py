"""A run's folder: resuming, refusing, and several processes."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastdt import Policy, TrajectoryBuffer, train
from fastdt.interop import load_checkpoint
from fastdt.training.run.folder import RunFolder
from fastdt.training.run.learner import fingerprint
from tests.training.runs import (
    TINY,
    TINY_FLAGS,
    interrupt_at,
    logged,
    random_data,
    same_weights,
    weights_in,
)

STORED = Path(__file__).parents[1] / "stored"
PENDULUM = {"env": "Pendulum-v1", "env_options": {"max_episode_steps": 5}, "eval_episodes": 2}


def test_a_run_takes_its_units_from_the_data_and_the_environment(tmp_path):
    data, random_state = random_data(), torch.get_rng_state()
    result = train(data, tmp_path, eval_every=5, tensorboard=True, threads=2, **TINY, **PENDULUM)
    assert torch.get_num_threads() == 1
    assert torch.equal(torch.get_rng_state(), random_state)

    acting = Policy.load(tmp_path).checkpoint.acting
    assert (acting.action_low, acting.action_scale, acting.env_id) == ((-2,), (2,), "Pendulum-v1")
    assert acting.target_return == acting.dataset_best_return == data.episodes.returns.max()
    np.testing.assert_allclose(acting.state_mean, data.normalization.state_mean)
    returns = logged(tmp_path, "mean_return")
    assert list(returns) == [5, 10, 12]
    assert (result.mean_return, result.best_return) == (returns[12], max(returns.values()))
    assert Policy.load(result.best_checkpoint).act(np.zeros(3)).shape == (1,)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("mean_return")
    assert [event.value for event in events] == pytest.approx(list(returns.values()))


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ({}, {"optimizer": "muon", "micro_batch": 3, **PENDULUM, "eval_every": 4}),
        ({"obs_shape": (2, 8, 8), "choices": 3}, {"architecture": "atari", "best_fraction": 0.9}),
    ],
)
def test_resuming_after_ctrl_c_gives_the_same_weights(tmp_path, monkeypatch, data, settings):
    data, settings = random_data(**data), TINY | {"log_every": 1} | settings
    train(data, tmp_path / "whole", **settings)
    interrupt_at(monkeypatch, 7, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "broken", **settings)
    assert RunFolder(tmp_path / "broken").load().position.step == 8
    assert not same_weights(tmp_path / "whole", tmp_path / "broken")

    assert train(data, tmp_path / "broken", resume=True).steps == 12
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    for name in ("loss", "mean_return"):
        assert logged(tmp_path / "whole", name) == logged(tmp_path / "broken", name)


def test_resuming_after_kill_9_gives_the_same_weights(tmp_path):
    random_data().save(file := tmp_path / "data")
    flags = [*TINY_FLAGS, "--steps=150", "--log-every=1", "--save-seconds=0.05", "--threads=1"]
    killed, metrics = tmp_path / "killed", tmp_path / "killed" / "metrics.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "fastdt", "train", file, "--out", killed, *flags]
    ) as process:
        while process.poll() is None and not (
            metrics.exists() and metrics.read_text().count("\n") > 40
        ):
            time.sleep(0.005)
        process.kill()
    assert 0 < RunFolder(killed).load().position.step < 150

    train(file, killed, resume=True, save_seconds=60)
    train(file, tmp_path / "whole", **TINY | {"steps": 150, "log_every": 1})
    assert same_weights(tmp_path / "whole", killed)
    assert logged(killed, "loss") == logged(tmp_path / "whole", "loss")
    assert metrics.read_text().count("\n") == 150


def test_two_processes_train_what_one_would(tmp_path):
    random_data().save(file := tmp_path / "data")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    flags = [*TINY_FLAGS, "--micro-batch=2", "--json", "--out", tmp_path / "two"]
    output = subprocess.check_output([*launch, "-m", "fastdt", "train", file, *flags], text=True)
    assert output.count('checkpoint"') == 2  # of one report: the last policy and the best
    train(file, tmp_path / "one", micro_batch=2, **TINY)
    assert logged(tmp_path / "two", "loss") == pytest.approx(logged(tmp_path / "one", "loss"))
    for name, weight in weights_in(tmp_path / "one").items():
        if not name.endswith("qkv.bias"):  # the keys' gradient is only rounding, which Adam scales
            np.testing.assert_allclose(weights_in(tmp_path / "two")[name], weight, atol=1e-5)


def test_a_run_is_never_replaced_silently(tmp_path):
    data, run = random_data(), tmp_path / "run"
    train(data, run, **TINY)
    (run / "notes.txt").write_text("mine")
    shutil.copytree(run, tmp_path / "copy")
    for dataset, options, message in [
        (data, {}, "holds a run"),
        (data, {"resume": True, "overwrite": True}, "either"),
        (data, {"resume": True, "width": 32}, "width = 16"),
        (data, {"resume": True, "steps": 5}, "has made 12"),
        (random_data(seed=1), {"resume": True}, "other data"),
        (data, {"overwrite": True, "env": "Hopper-v4"}, "does not fit Hopper-v4"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(dataset, run, **options)
    with RunFolder(run).locked(), pytest.raises(ValueError, match="another process"):
        train(data, run, resume=True)
    assert train(data, run, resume=True).steps == 12
    assert same_weights(run, tmp_path / "copy")

    assert train(data, run, resume=True, steps=14).steps == 14
    train(data, run, overwrite=True, config=tmp_path / "copy" / "config.toml")
    assert same_weights(run, tmp_path / "copy")
    assert (run / "notes.txt").read_text() == "mine"
    Policy.load(run).save(tmp_path / "exported")
    with pytest.raises(ValueError, match="holds policy"):
        train(data, tmp_path / "exported", resume=True, **TINY)


@pytest.mark.parametrize("rate", [30, 1e30])
def test_divergence_keeps_the_last_good_policy(tmp_path, rate):
    settings = TINY | {"head": "linear", "learning_rate": rate, "save_seconds": 0}
    with pytest.raises(ValueError, match=r"diverged .* keeps the policy of update 0"):
        train(random_data(), tmp_path, **settings)
    assert max(np.abs(weight).max() for weight in weights_in(tmp_path).values()) < 2


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"obs_shape": (4,)}, {"env": "Pendulum-v1"}, r"environment's are Box\(3\)"),
        ({"action_size": 2}, {"env": "Pendulum-v1"}, r"actions are Box\(2\)"),
        ({"obs_shape": (4,), "choices": 3}, {"env": "CartPole-v1"}, "holds action 2"),
        ({"obs_shape": (4,)}, {"env": "CartPole-v1"}, "Discrete"),
        ({"choices": 3}, {"head": "tanh"}, "tanh head cannot"),
        ({}, {"learning_rte": 1}, "did you mean learning_rate"),
        ({}, PENDULUM | {"env_options": {"seed": 3}}, "no option 'seed'"),
        ({}, PENDULUM | {"env_options": {"version": [None]}}, "must be numbers"),
        ({}, {"env_options": {"version": 1}}, "there is none"),
        ({}, {"steps": 0}, "steps must be between"),
        ({}, {"width": 65_536, "n_layers": 256}, "memory"),
        ({}, {"context": 60_000}, "memory"),
        ({}, {"device": "cuda:99"}, "cannot train on cuda:99"),
        ({}, {"init": STORED / "checkpoint_v1.safetensors"}, "starting checkpoint|the model reads"),
    ],
)
def test_a_mistake_is_refused_before_training(tmp_path, data, settings, message):
    with pytest.raises(ValueError, match=message):
        train(random_data(**data), tmp_path, **TINY | settings)
    assert list(tmp_path.iterdir()) == []


def test_a_saturated_tanh_counts_as_divergence(tmp_path):
    with pytest.raises(ValueError, match="no gradient"):
        train(random_data(), tmp_path, **TINY | {"learning_rate": 10, "steps": 30})


def test_actions_in_other_units_are_refused(tmp_path):
    def data(low, high):
        buffer, rng = TrajectoryBuffer(99), np.random.default_rng(0)
        buffer.add_episode(rng.random((99, 3)), rng.uniform(low, high, (99, 1)), [1] * 99)
        return buffer

    with pytest.raises(ValueError, match=r"100% of the dataset's actions lie outside"):
        train(data(50, 100), tmp_path / "a", **TINY, **PENDULUM)
    train(data(-0.3, 0.3), tmp_path / "narrow", **TINY)
    with pytest.raises(ValueError, match="can act only from"):
        train(data(-2, 2), tmp_path / "b", init=tmp_path / "narrow", **PENDULUM)


def test_a_starting_checkpoint_keeps_its_units_but_aims_at_the_new_data(tmp_path):
    old = load_checkpoint(train(random_data(), tmp_path / "old", **TINY).checkpoint).acting
    data, settings = random_data(seed=1), {"preset": "atari", "steps": 1, "batch_size": 2}
    new = load_checkpoint(
        train(data, tmp_path, init=tmp_path / "old", **settings).checkpoint
    ).acting
    assert (new.return_scale, new.state_mean) == (old.return_scale, old.state_mean)
    assert new.target_return == data.episodes.returns.max() != old.target_return


@pytest.mark.parametrize(
    ("given", "kept"),
    [({"num_threads": 1}, {"max_episode_steps": 5}), ({"max_episode_steps": 3}, {})],
)
def test_a_starting_checkpoint_brings_its_environments_options(tmp_path, given, kept):
    start = train(random_data(), tmp_path / "old", **TINY | PENDULUM | {"steps": 1}).checkpoint
    train(random_data(), tmp_path, init=start, env="Pendulum-v1", env_options=given, steps=1)
    train(random_data(), tmp_path, resume=True, steps=2)
    assert load_checkpoint(tmp_path).acting.env_options.items() >= (kept | given).items()
    assert min(logged(tmp_path, "mean_return").values()) > -17 * 5  # the worst of five steps


def test_the_atari_embedding_trains_an_episodes_first_steps(tmp_path):
    data = random_data().best(0.01)
    train(data, tmp_path, architecture="atari", **TINY | {"batch_size": 64})
    assert RunFolder(tmp_path).load().tensors["timesteps:exp_avg"].any(1).all()


def test_only_the_last_policys_return_is_reported(tmp_path):
    assert train(random_data(), tmp_path, eval_every=12, **TINY, **PENDULUM).mean_return < 0
    repeated = {"n_timesteps": 30, "steps": 13} | PENDULUM | {"eval_episodes": 0}
    assert train(random_data(), tmp_path, resume=True, **repeated).mean_return is None


def test_dict_observations(tmp_path):
    data, rng = TrajectoryBuffer(100), np.random.default_rng(0)
    data.add_episode(
        {"b": rng.random((9, 2)), "a": rng.random((9, 1))}, rng.random((9, 2)), [1] * 9
    )
    result = train(data, tmp_path, head="gaussian", sample=True, **TINY)
    assert Policy.load(result.checkpoint).act({"a": [0], "b": [0, 0]}).shape == (2,)


def test_a_stored_run_resumes(tmp_path):
    shutil.copy(STORED / "run_v1.safetensors", tmp_path / "state.safetensors")
    before = RunFolder(tmp_path).load()
    assert train(STORED / "run_v1_data.safetensors", tmp_path, resume=True, steps=13).steps == 13
    after = load_checkpoint(tmp_path).weights
    moved = [
        np.abs(after[name] - weight).max() for name, weight in before.checkpoint.weights.items()
    ]
    assert 0 < max(moved) < 1e-3

    state = tmp_path / "state.safetensors"
    state.write_bytes(state.read_bytes().replace(b':exp_avg"', b':exp_avx"', 1))
    with pytest.raises(ValueError, match="is incomplete"):
        train(STORED / "run_v1_data.safetensors", tmp_path, resume=True, steps=14)
    state.write_bytes(state.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cannot resume from"):
        train(STORED / "run_v1_data.safetensors", tmp_path, resume=True)


def test_resuming_reads_the_state_once(tmp_path):
    train(random_data(), tmp_path, **TINY | {"steps": 1})
    with mock.patch.object(RunFolder, "load", autospec=True, side_effect=RunFolder.load) as load:
        assert (
            train(random_data(), tmp_path, init=tmp_path / "gone", resume=True, steps=2).steps == 2
        )
    assert load.call_count == 1


@pytest.mark.parametrize("part", ["observations", "actions", "rewards"])
def test_resuming_refuses_data_with_two_steps_swapped(tmp_path, part):
    rng = np.random.default_rng(0)
    steps = {"observations": rng.random((9000, 2)), "actions": rng.random((9000, 1))}
    steps["rewards"] = np.arange(9000.0)
    train([steps], tmp_path, **TINY | {"steps": 1})
    steps[part][[4000, 4001]] = steps[part][[4001, 4000]]
    with pytest.raises(ValueError, match="other data"):
        train([steps], tmp_path, resume=True, steps=2)


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(FileNotFoundError):
        train(tmp_path / "absent.npz", tmp_path / "runs" / "new")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_knows_its_data_and_is_saved_in_the_current_format(tmp_path, version):
    shutil.copy(STORED / f"run_v{version}.safetensors", tmp_path / "state.safetensors")
    data = TrajectoryBuffer.load(STORED / "run_v1_data.safetensors")
    with pytest.raises(ValueError, match="other data"):
        train(data.best(0.5), tmp_path, resume=True, steps=13)
    for steps in (13, 14):
        assert train(data, tmp_path, resume=True, steps=steps).steps == steps
    state = RunFolder(tmp_path).load()
    assert not state.sampled_fingerprint
    assert state.checkpoint.model.reward_head == (version == 2)


@pytest.mark.parametrize("edited", [0, 5, -1])
def test_the_fingerprint_covers_every_frame_of_stacked_images(edited):
    def of(frames):
        stacks = frames[np.arange(7)[:, None] + np.arange(4)]
        data = TrajectoryBuffer(10, frame_stack=4)
        data.add_episode(stacks, [0] * 6, [0] * 6)
        return fingerprint(data)

    frames = np.random.default_rng(0).integers(256, size=(10, 8, 8), dtype=np.uint8)
    before = of(frames)
    frames[edited, 3, 3] ^= 1
    assert of(frames) != before
