"""`fastdt inspect` and `fastdt collect`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from fastdt import TrajectoryBuffer
from fastdt.cli import main
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, ModelSpec

USER_CODE = """
import numpy as np

def lean(observations):
    print("this must not reach the JSON")
    actions = (observations[:, 2] > 0).astype(int)
    observations[:] = 0
    return actions

class Alternating:
    last = np.zeros(32, int)

    def act(self, obs, reward, *, first, env_ids):
        self.last[env_ids] = np.where(first, 0, 1 - self.last[env_ids])
        return self.last[env_ids]

alternating = Alternating()
calls = iter(range(30))
failing = lambda observations: np.full(len(observations), 0 if next(calls) < 25 else 7)
unbatched = lambda observations: 0
too_high = lambda observations: np.full((1, 2), 3)

import gymnasium
from gymnasium import spaces

class Task(gymnasium.Env):
    def __init__(self, actions):
        camera, joints = spaces.Box(0, 255, (24, 32, 3), np.uint8), spaces.Box(-1, 1, (2,))
        self.observation_space = spaces.Dict(camera=camera, joints=joints, order=spaces.Text(9))
        self.action_space = {
            "dials": spaces.MultiDiscrete([3, 400]),
            "buttons": spaces.MultiBinary(3),
            "signed": spaces.Discrete(3, start=-1),
        }[actions]

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action in self.action_space), False, False, {}

if "Task-v0" not in gymnasium.registry:
    gymnasium.register("Task-v0", Task, max_episode_steps=4, disable_env_checker=True)
"""


@pytest.fixture
def fastdt(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that holds the user's code, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    (tmp_path / "mine.py").write_text(USER_CODE)

    def run(command):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        output = capsys.readouterr().out
        if stop.value.code:
            return stop.value.code
        return json.loads(output) if "--json" in command else output

    return run


def episodes_in(path):
    buffer = TrajectoryBuffer.load(path)
    return [tuple(buffer.episode(i)) for i in range(buffer.n_episodes)]


def test_inspect_reports_counts_shapes_and_returns(fastdt):
    rewards, terminals = [1.0, 2, 3, 4, 90], [0, 1, 1, 0, 0]
    np.savez(
        "data.npz", obs=np.zeros((5, 3)), actions=[0, 1, 2, 0, 1], rewards=rewards, dones=terminals
    )
    report = fastdt("inspect data.npz --json")
    expected = {"episodes": 3, "steps": 5, "terminated": 2, "min_return": 3, "max_return": 94}
    assert report.items() >= (expected | {"observation_shape": [3], "action_high": [2]}).items()
    assert report["mean_return"] == pytest.approx(100 / 3)
    assert report["histogram"]["counts"] == [2] + [0] * 8 + [1]
    text = fastdt("inspect data.npz")
    assert "3 (2 terminated, 1 truncated)" in text and "actions      Discrete(3)" in text
    one_return = fastdt("inspect data.npz --data-option max_steps=3 --json")
    assert one_return["histogram"] == {"edges": [3, 3], "counts": [2]}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect absent.hdf5", "no file or folder"),
        ("inspect mine.py", "not a saved buffer"),
        ("inspect mine.py --data-option steps=3", "no option 'steps', only max_steps"),
        ("collect random --env CartPole-v1 --out data", "either --episodes or --steps"),
        ("collect random --env CartPole-v1 --out mine.py --steps 1", "--overwrite"),
        ("collect random --env CartPole-v1 --out . --steps 1", "is a folder"),
        ("collect random --env CartPole-v1 --out data --steps 1 --target 5", "for a checkpoint"),
        ("collect random --env Hopper-v4 --out data --steps 10000000000000", "do not fit"),
        ("collect mine:absent --env CartPole-v1 --out data --steps 1", "defines no 'absent'"),
        ("collect other.py:lean --env CartPole-v1 --out data --steps 1", "No such file"),
        ("collect mine:unbatched --env CartPole-v1 --out data --steps 2", "must have shape (2,)"),
    ],
)
def test_a_mistake_is_one_line(fastdt, tmp_path, command, message):
    error = fastdt(command)
    assert error.startswith("error: ") and message in error and "\n" not in error
    assert not (tmp_path / "data").exists()


def test_collected_episodes_hold_no_reset_step(fastdt):
    options = "--env Pendulum-v1 --env-option max_episode_steps=3 --num-envs 4"
    report = fastdt(f"collect random {options} --episodes 10 --out data --json")
    assert (report["episodes"], report["steps"], report["truncated"]) == (10, 30, 10)
    assert TrajectoryBuffer.load("data").capacity == 30
    for observations, actions, rewards, _ in episodes_in("data"):
        cos, sin, speed = observations[:-1].T
        cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * actions[:, 0] ** 2
        assert_allclose(rewards, -cost, rtol=1e-4)  # the environment's own rule


def test_a_seed_fixes_the_dataset(fastdt):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        fastdt(f"collect random --env CartPole-v1 --episodes 9 --seed {seed} --out {name}")
    assert_equal(episodes_in("a"), episodes_in("b"))
    assert not np.array_equal(episodes_in("a")[0][0], episodes_in("c")[0][0])


@pytest.mark.parametrize("policy", ["mine:lean", "mine.py:lean"])
def test_steps_are_rounded_up_to_whole_episodes(fastdt, policy):
    report = fastdt(
        f"collect {policy} --env CartPole-v1 --steps 500 --num-envs 4 --out data --json"
    )
    assert 500 <= report["steps"] < 500 + 4 * report["max_length"]
    assert report["truncated"] == 0
    for observations, actions, _, _ in episodes_in("data"):
        assert_equal(actions, observations[:-1, 2] > 0)


def test_an_object_with_act_can_keep_state(fastdt):
    fastdt("collect mine:alternating --env CartPole-v1 --episodes 7 --num-envs 3 --out data")
    for _, actions, _, _ in episodes_in("data"):
        assert_equal(actions, np.arange(len(actions)) % 2)


def test_finished_episodes_survive_a_failure(fastdt):
    error = fastdt("collect mine:failing --env CartPole-v1 --steps 9999 --num-envs 2 --out data")
    assert "holds 7, which is not in Discrete(2)" in error
    assert len(episodes_in("data.partial")) >= 4  # pushing one way fails within 12 steps
    del sys.modules["mine"]
    fastdt("collect mine:failing --env CartPole-v1 --steps 9999 --num-envs 1 --out data")
    assert len(episodes_in("data.partial2")) < len(episodes_in("data.partial"))


def test_a_checkpoint_collects_the_episodes_that_eval_scores(fastdt, tmp_path):
    acting = ActingSpec(env_id="Pendulum-v1", env_options={"max_episode_steps": 30})
    untrained(ModelSpec((3,), 1, width=16, n_layers=1), acting).save(tmp_path / "model")
    options = "model --episodes 5 --target -100 --seed 3 --json"
    scored = fastdt(f"eval {options}")["returns"]
    fastdt(f"collect {options} --out data")
    assert_allclose(
        sorted(TrajectoryBuffer.load("data").episodes.returns), sorted(scored), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("Pong-v5", {"observation_shape": [4, 84, 84], "frame_stack": 4, "discrete": True}),
        ("PointMaze_UMaze-v3", {"observation_shape": [8], "action_shape": [2]}),
    ],
)
def test_images_and_dicts_are_collected(fastdt, env, expected):
    options = f"--env {env} --env-option max_episode_steps=9 --num-envs 2"
    report = fastdt(f"collect random {options} --steps 20 --out data --json")
    assert report.items() >= (expected | {"episodes": 4, "steps": 36}).items()


CAMERA_AND_JOINTS = "{camera: Image(24, 32, 3), joints: Box(2)}"
MINIGRID = "{direction: Discrete(4), image: Image(7, 7, 3), mission: Box(96)}"


@pytest.mark.parametrize(
    ("env", "observed", "acted"),
    [
        ("FrozenLake-v1", "Discrete(16)", "Discrete(4)"),
        ("Taxi-v4", "Discrete(500)", "Discrete(6)"),
        (
            "gymnasium:Blackjack-v1",
            "{0: Discrete(32), 1: Discrete(11), 2: Discrete(2)}",
            "Discrete(2)",
        ),
        ("MiniGrid-Empty-5x5-v0", MINIGRID, "Discrete(7)"),
        ("mine:Task-v0 --env-option actions=dials", CAMERA_AND_JOINTS, "MultiDiscrete([3, 400])"),
        ("mine:Task-v0 --env-option actions=buttons", CAMERA_AND_JOINTS, "MultiBinary(3)"),
        ("mine:Task-v0 --env-option actions=signed", CAMERA_AND_JOINTS, "Discrete(3, start=-1)"),
    ],
)
def test_the_environments_spaces_are_saved(fastdt, env, observed, acted):
    fastdt(f"collect random --env {env} --episodes 5 --num-envs 2 --out data")
    report = fastdt("inspect data --json")
    assert (report["observation_space"], report["action_space"]) == (observed, acted)
    assert report["episodes"] == 5 and (report["min_return"] == 4 or "mine" not in env)


def test_a_functions_choice_outside_the_space_is_refused(fastdt):
    env = "mine:Task-v0 --env-option actions=dials"
    error = fastdt(f"collect mine:too_high --env {env} --episodes 1 --out data")
    assert "holds 3, which is not in MultiDiscrete" in error


def test_inspect_shows_each_channel_and_the_split(fastdt):
    arrays = {"obs": [[0.0, 7], [-2, 7], [5, 7]], "actions": [[0.5], [0.25], [1]]}
    np.savez("data.npz", **arrays, episode_ends=[0, 1, 1], won=[False, True, False])
    report = fastdt("inspect data.npz --success won --json")
    assert report["observation_channels"] == [
        {"name": "obs[0]", "low": -2, "high": 5},
        {"name": "obs[1]", "low": 7, "high": 7},
    ]
    assert report["action_channels"] == [{"name": "action[0]", "low": 0.25, "high": 1}]
    assert report["has_rewards"] and report["max_return"] == 1
    assert "episode_ends" in report["split_by"]
    np.savez("data.npz", **arrays, episode_ends=[0, 1, 1])
    lines = [" ".join(line.split()) for line in fastdt("inspect data.npz").splitlines()]
    assert "obs[1] 7 7 constant" in lines and f"split by {report['split_by']}" in lines
    assert any(line.startswith("rewards none") for line in lines)


def test_inspect_is_brief_about_many_channels(fastdt):
    observations = {"body": np.arange(752.0).reshape(2, 376), "eye": np.zeros((2, 9, 9, 3), "u1")}
    buffer = TrajectoryBuffer(1)
    buffer.add_episode(observations, np.ones((1, 17)), [1])
    buffer.save("data")
    text = fastdt("inspect data --image-size 6x8")
    assert "eye: Image(6, 8, 3)" in text and "364 more, to body[375]" in text
    assert len(text.splitlines()) < 45
    last = fastdt("inspect data --json")["observation_channels"][-1]
    assert last == {"name": "body[375]", "low": 375, "high": 751}
    assert "such as 96x96" in fastdt("inspect data --image-size 96")


def test_the_buffer_needs_neither_torch_nor_an_environment():
    script = """
import sys, fastdt
assert "fastdt.data" not in sys.modules
fastdt.TrajectoryBuffer(1).add_episode([0.0], [0], [0])
assert not {"torch", "h5py", "gymnasium"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_file_in_the_home_folder_is_not_replaced(fastdt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "--overwrite" in fastdt("collect random --env CartPole-v1 --steps 1 --out=~/mine.py")
    assert (tmp_path / "mine.py").read_text() == USER_CODE
    assert not (tmp_path / "~").exists()


def test_a_limit_may_have_an_exponent(fastdt):
    fastdt("collect random --env CartPole-v1 --env-option max_episode_steps=5 --episodes 4 --out a")
    assert fastdt("inspect a --data-option max_steps=1e1 --json")["steps"] == 10


def test_inspect_renames_a_column_as_it_is_typed(fastdt, tmp_path):
    (tmp_path / "log.csv").write_text("episode,hip,lap-count,act\n0,0.5,1,0.1\n0,0.7,2,0.2\n")
    output = fastdt("inspect log.csv --observations=* --rename=lap-count=null --json")
    assert [each["name"] for each in output["observation_channels"]] == ["hip"]
