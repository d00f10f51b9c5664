"""What a run takes from its environment, and from what its dataset states of one."""

import json
from unittest import mock

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from fastdt import learn, train
from fastdt.interop import load_checkpoint
from fastdt.training.parts import environment
from fastdt.training.run.record import read_record
from tests.training.runs import TINY, TINY_FLAGS, random_data

pytestmark = [
    pytest.mark.usefixtures("no_curves"),
    pytest.mark.filterwarnings("ignore::UserWarning:minari"),
]
BRIEF = TINY | {"steps": 1, "eval_episodes": 0}


def acting_of(*arguments, **settings):
    return load_checkpoint(train(*arguments, **BRIEF | settings).checkpoint).acting


def flat_steps(size, n_steps):
    """Noise shows no resets, so only a time limit can split it. Each step earns 1."""
    rng = np.random.default_rng(0)
    return {
        "observations": rng.normal(size=(n_steps, size)),
        "actions": rng.uniform(-1, 1, (n_steps, 1)),
        "rewards": np.ones(n_steps),
        "terminals": np.arange(n_steps) == 2,
    }


@pytest.mark.parametrize(
    ("env", "options", "limit"),
    [
        ("Pendulum-v1", {}, 200),
        ("Pendulum-v1", {"max_episode_steps": 50}, 50),
        ("gymnasium.envs.classic_control:Pendulum-v1", {}, 200),
    ],
)
def test_the_environments_time_limit_ends_episodes(tmp_path, env, options, limit):
    acting = acting_of(flat_steps(3, 603), tmp_path, env=env, env_options=options)
    assert acting.target_return == limit


def test_the_time_limit_is_asked_for_once(tmp_path):
    with mock.patch.object(environment, "time_limit", return_value=10) as time_limit:
        acting_of(flat_steps(3, 43), tmp_path, env="Pendulum-v1")
    assert (time_limit.call_count, read_record(tmp_path).data.env_time_limit) == (1, 10)


def test_the_command_renames_arrays(fastdt, tmp_path):
    steps = flat_steps(3, 30) | {"lap": np.arange(30) == 9, "game_over": np.arange(30) == 20}
    np.savez(file := tmp_path / "data.npz", **steps)
    flags = *TINY_FLAGS, "--rename=lap=timeouts", "--rename=game_over=null", "--json"
    for _ in range(2):
        report = fastdt("train", file, "--out", tmp_path / "run", "--resume", *flags)
        assert load_checkpoint(json.loads(report)["checkpoint"]).acting.target_return == 20


def test_the_options_that_envpool_used_are_stored(tmp_path):
    env = {"env": "Pendulum-v1", "env_options": {"version": 1}}
    start = acting_of(random_data(), tmp_path / "new", **env)
    further = acting_of(random_data(), tmp_path / "further", init=tmp_path / "new", **env)
    learn("upside-down", tmp_path, steps=1, eval_episodes=0, random_episodes=1, **env)
    for acting in (start, further, load_checkpoint(tmp_path).acting):
        assert acting.env_options.items() >= {"version": 1, "max_episode_steps": 200}.items()


@pytest.fixture
def stating(tmp_path, monkeypatch):
    """A Minari dataset whose actions use little of the range that it states."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))

    def create(env, actions):
        observations = np.random.default_rng(0).random((4, *env.observation_space.shape), "f")
        episode = EpisodeBuffer(
            observations=observations,
            actions=actions,
            rewards=[1.0] * 3,
            terminations=[False] * 3,
            truncations=[False, False, True],
        )
        minari.create_dataset_from_buffers("tests/stated-v0", [episode], env=env)
        return "tests/stated-v0"

    return create


def test_a_datasets_stated_bounds_and_environment_are_used(tmp_path, stating):
    env = gymnasium.make("Pendulum-v1", g=5.0, max_episode_steps=7)
    data = stating(env, np.float32([[0.1], [0.2], [0.3]]))
    acting = acting_of(data, start := tmp_path / "start")
    assert (acting.action_low, acting.action_high, acting.env_id) == ((-2,), (2,), "Pendulum-v1")
    assert acting.env_options == {"g": 5.0, "max_episode_steps": 7}

    with pytest.warns(UserWarning, match="without the dataset's g$"):
        acting = acting_of(data, tmp_path / "pooled", env="Pendulum-v1")
    assert acting.env_options["max_episode_steps"] == 7
    with pytest.raises(ValueError, match="no option 'g'"):
        acting_of(random_data(), tmp_path, init=start, env="Pendulum-v1")
    unset = {"env": "Pendulum-v1", "env_options": {"g": None}, "eval_episodes": 1}
    assert acting_of(random_data(), tmp_path, init=start, **unset).env_options["g"] is None


def test_a_datasets_stated_choices_are_used(tmp_path, stating):
    train(stating(gymnasium.make("Acrobot-v1"), np.array([0, 1, 0])), tmp_path, **BRIEF)
    assert load_checkpoint(tmp_path).model.n_actions == 3
