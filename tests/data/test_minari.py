"""Datasets written by Minari itself, read without it."""

import json

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_equal

from fastdt.data import Environment, TrajectoryBuffer
from fastdt.spec.spaces import action_space_of, spaces_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

ID = "tests/walk-v0"
VECTOR = spaces.Box(-1, 1, (2, 3))
SPACES = {
    "vector": (VECTOR, spaces.Box(-1, 1, (1,))),
    "dict": (spaces.Dict(goal=VECTOR, room=spaces.Discrete(5)), spaces.Discrete(3)),
    "tuple": (spaces.Tuple([VECTOR, spaces.Discrete(5)]), spaces.MultiDiscrete([2, 3])),
    "binary": (spaces.MultiBinary(3), spaces.MultiBinary(2)),
    "offset": (spaces.MultiDiscrete([2, 9], start=[5, -5]), spaces.Discrete(3, start=-1)),
    "jpeg": (spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(3)),
}


def draw(space, count):
    if isinstance(space, spaces.Dict):
        return {key: draw(inner, count) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(inner, count) for inner in space)
    space.seed(count)
    return np.array([space.sample() for _ in range(count)])


@pytest.fixture
def create(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create(observation_space, action_space, data_format="hdf5", **stated):
        episodes = [
            EpisodeBuffer(
                observations=draw(observation_space, steps + 1),
                actions=draw(action_space, steps),
                rewards=list(np.arange(steps) / 4),
                terminations=[step % 2 == 1 for step in range(steps)],  # as in continuing tasks
                truncations=[step == steps - 1 for step in range(steps)],
            )
            for steps in range(1, 13)  # past 10, where names stop sorting like numbers
        ]
        return minari.create_dataset_from_buffers(
            ID,
            episodes,
            observation_space=observation_space,
            action_space=action_space,
            data_format=data_format,
            **stated,
        )

    return create


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("kind", SPACES)
def test_episodes_equal_minaris_own(create, kind, data_format):
    dataset = create(*SPACES[kind], data_format)
    buffer = TrajectoryBuffer.load(ID)
    assert buffer.n_episodes == dataset.total_episodes
    assert buffer.layout.observation_spaces == spaces_of(dataset.observation_space)
    assert buffer.layout.action_space == action_space_of(dataset.action_space)
    for index, expected in enumerate(dataset):
        observations, actions, rewards, terminated = buffer.episode(index)
        if kind == "tuple":
            observations = observations["0"], observations["1"]
        assert_equal(observations, expected.observations)
        assert_equal((actions, rewards), (expected.actions, expected.rewards))
        assert terminated == expected.terminations[-1]


@pytest.mark.parametrize("inside", ["", "data", "data/main_data.hdf5"])
def test_any_path_into_the_dataset(create, tmp_path, inside):
    create(*SPACES["jpeg"])
    assert TrajectoryBuffer.load(tmp_path / ID / inside).layout.observation_shape == (32, 32, 3)


def test_the_environment_in_the_metadata_is_never_built(create, tmp_path):
    create(*SPACES["vector"])
    spec = {"id": "Walk-v0", "entry_point": "os:mkdir", "kwargs": {"path": str(tmp_path / "ran")}}
    (tmp_path / ID / "data/metadata.json").write_text(json.dumps({"env_spec": json.dumps(spec)}))
    assert TrajectoryBuffer.load(ID).n_episodes == 12
    assert not (tmp_path / "ran").exists()


def test_the_stated_environment_and_bounds_are_kept(create, tmp_path):
    bounds = spaces.Box(np.float32([-2, -np.inf]), np.float32([2, 5]))
    create(VECTOR, bounds, env=gymnasium.make("Pendulum-v1", g=5.0, render_mode="rgb_array"))
    stated = Environment(
        "Pendulum-v1",
        {"g": 5.0, "max_episode_steps": 200},
        (-2, None),
        (2, 5),
        observation_spaces=spaces_of(VECTOR),
        action_space=action_space_of(bounds),
    )
    buffer = TrajectoryBuffer.load(ID)
    buffer.best(0.5).save(tmp_path / "saved")
    assert buffer.environment == TrajectoryBuffer.load(tmp_path / "saved").environment == stated


def test_a_wrapped_environment_is_not_taken_for_the_plain_one(create):
    env = gymnasium.wrappers.FlattenObservation(gymnasium.make("CartPole-v1"))
    create(VECTOR, spaces.Discrete(7), env=env)
    stated = TrajectoryBuffer.load(ID).environment
    assert (stated.env_id, stated.n_choices) == (None, 7)


def test_a_dataset_object_gives_only_its_own_episodes(create):
    dataset = create(*SPACES["dict"]).filter_episodes(lambda episode: len(episode) % 5 == 0)
    assert TrajectoryBuffer.load(dataset).episodes.lengths.tolist() == [5, 10]


def test_damaged_metadata_is_named(tmp_path):
    (tmp_path / "main_data.hdf5").touch()
    (tmp_path / "metadata.json").write_text('{"total_steps": 3,}')
    with pytest.raises(ValueError, match=r"metadata\.json is not valid JSON.*line 1"):
        TrajectoryBuffer.load(tmp_path)
