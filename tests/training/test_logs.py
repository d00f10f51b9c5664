"""Training on logs, which come with no simulator and often with no rewards."""

import numpy as np
import pytest

from fastdt import Policy, finetune, train
from fastdt.interop import load_checkpoint
from support.robot_files import write_nested_hdf5
from tests.training.runs import TINY, TINY_FLAGS, random_data

pytestmark = pytest.mark.usefixtures("no_curves")

STEPS = np.arange(24)


@pytest.fixture
def log(tmp_path):
    """Four episodes, of which the first three succeed."""
    numbers = np.random.default_rng(0).uniform(-1, 1, (24, 4))
    rows = np.column_stack([numbers, STEPS // 6, (STEPS % 6 > 3) & (STEPS < 18)])
    header = "x,y,speed,hip,trial,arrived"
    np.savetxt(file := tmp_path / "log.csv", rows, "%g", ",", header=header, comments="")
    return file


COLUMNS = {"observations": ["x", "y", "speed"], "actions": "hip", "episode": "trial"}


def test_cloning_needs_no_rewards_and_takes_the_datasets_names(log, tmp_path):
    train(log, tmp_path / "run", behavior_cloning=True, **COLUMNS, **TINY)
    policy = Policy.load(tmp_path / "run")
    acting = policy.checkpoint.acting
    assert not policy.checkpoint.model.reward_head
    assert acting.target_return is acting.dataset_best_return is None
    assert (acting.observation_names, acting.action_names) == (("x", "y", "speed"), ("hip",))
    train(log, tmp_path / "more", init=policy, action_names="knee", **COLUMNS, **TINY)
    assert load_checkpoint(tmp_path / "more").acting.action_names == ("knee",)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({}, "--behavior-cloning"),
        ({"model": "trajectory"}, "--objective likelihood"),
        ({"behavior_cloning": True, "best_fraction": 0.5}, "leave it out"),
    ],
)
def test_what_needs_rewards_is_refused_with_the_remedy(log, tmp_path, settings, remedy):
    with pytest.raises(ValueError, match=f"--success.*reward function.*{remedy}"):
        train(log, tmp_path / "run", **COLUMNS, **TINY, **settings)


def test_fine_tuning_needs_rewards(log, tmp_path):
    start = train(random_data(), tmp_path / "start", **TINY).checkpoint
    with pytest.raises(ValueError, match="fine-tuning needs rewards"):
        finetune(start, log, tmp_path / "run", env="Pendulum-v1", **COLUMNS)


def test_flags_choose_columns_and_limits_and_stay_on_resuming(log, fastdt, tmp_path):
    flags = "--observations=[xy]", "--actions=speed", "--actions=hip", "--episode=trial"
    command = "train", log, "--out", tmp_path / "run", *TINY_FLAGS
    limits = "--success=arrived", "--action-low", "-2,-3", "--action-high", "4"
    for more in ((*flags, *limits), (*flags, *limits, "--resume"), ("--resume",)):
        assert "wrote" in fastdt(*command, *more)
    assert "resuming cannot change" in fastdt(*command, "--resume", "--action-high=5")
    config = tmp_path / "run" / "config.toml"
    acting = load_checkpoint(train(log, tmp_path / "again", config=config).checkpoint).acting
    assert (acting.action_low, acting.action_high) == ((-2, -3), (4, 4))
    assert (acting.action_scale, acting.target_return) == ((3, 3.5), 1)


def test_a_reward_function_gives_the_returns(log, tmp_path):
    def two_a_step(observations, actions, *_):
        return np.full(len(actions), 2.0)

    for resume in (False, True):
        train(log, tmp_path / "run", rewards=two_a_step, resume=resume, **COLUMNS, **TINY)
    assert load_checkpoint(tmp_path / "run").acting.target_return == 12


def test_images_are_resized(fastdt, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(24, 20, 30, 3), dtype=np.uint8)
    arrays = {"observations": images, "actions": STEPS % 3, "rewards": STEPS}
    np.savez(file := tmp_path / "data.npz", **arrays, terminals=STEPS % 6 == 5)
    fastdt("train", file, "--out", tmp_path / "run", "--image-size=8x12", *TINY_FLAGS)
    assert load_checkpoint(tmp_path / "run").acting.observation_keys[0].shape == (8, 12, 3)


def test_limits_also_bind_a_starting_checkpoint(tmp_path):
    start = train(random_data(), tmp_path / "a", **TINY).checkpoint
    train(random_data(), tmp_path / "b", init=start, action_low=-0.5, action_high=0.5, **TINY)
    assert load_checkpoint(tmp_path / "b").acting.action_high == (0.5,)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({}, {"action_high": None}, "given together"),
        ({}, {"action_low": "-1,-1"}, "action_low has 2 values, but an action has 1"),
        ({}, {"action_low": "low"}, "action_low must be a finite number"),
        ({}, {"action_low": 2}, "must not exceed"),
        ({}, {"action_low": 5, "action_high": 6}, "other units"),
        ({}, {"action_high": 3, "env": "Pendulum-v1"}, "beyond the environment's limits"),
        ({"choices": 3}, {}, r"for continuous actions, but these are Discrete\(3\)"),
        ({}, {"success": "arrived"}, "success is for files"),
    ],
)
def test_bad_settings_are_refused(tmp_path, data, settings, message):
    with pytest.raises(ValueError, match=message):
        train(
            random_data(**data), tmp_path, **TINY | {"action_low": -1, "action_high": 1} | settings
        )


def test_a_filter_key_chooses_robomimics_demonstrations(tmp_path):
    steps = {"obs": {"arm": np.eye(3)}, "actions": np.eye(3) / 2}
    demos = {f"demo_{n}": steps | {"rewards": np.full(3, float(n))} for n in (1, 2)}
    file = write_nested_hdf5(tmp_path / "lift.hdf5", {"data": demos, "mask": {"one": [b"demo_1"]}})
    for filter_key, best_return in ((None, 6), ("one", 3)):
        run = train(file, tmp_path / str(filter_key), filter_key=filter_key, **TINY)
        assert load_checkpoint(run.checkpoint).acting.dataset_best_return == best_return
