"""The keywords of `TrajectoryBuffer.load`, and episodes without rewards."""

import numpy as np
import pytest

from fastdt.data import TrajectoryBuffer, readers

TABLE = {
    "obs": {"x": np.arange(5.0)},
    "actions": np.full((5, 1), 0.5),
    "rewards": np.ones(5),
    "episode_ends": [0, 1, 0, 0, 1],
}


def test_readers_get_checked_options(monkeypatch):
    seen, read = [], readers.read_table

    def read_object(source, options):
        seen.append(options)
        return read(source, type(options)(None, None, {}))

    monkeypatch.setattr(readers, "read_object", read_object)
    TrajectoryBuffer.load(TABLE, observations="q_*", actions=["a", "b"], success="won", rate=30)
    assert seen[0][3:] == (("q_*",), ("a", "b"), None, "won", None, 30.0, None, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observations": [1]}, "observations must be text"),
        ({"rewards": 1.0}, "rewards must be text"),
        ({"rewards": "r", "success": "won"}, "either rewards or success"),
        ({"rate": 0}, "rate must be a positive"),
        ({"rate": float("nan")}, "rate must be a finite"),
        ({"image_size": 96}, "a height and a width"),
        ({"image_size": "96x96"}, "a height and a width"),
        ({"image_size": (0, 96)}, "image_size must be between"),
        ({"rewards": lambda obs, actions: [1]}, "result for episode 0 has 1 rows, but .* has 2"),
        ({"rewards": lambda obs, actions: obs["y"]}, "failed on episode 0: KeyError"),
        ({"rewards": lambda obs, actions: obs["x"] * np.nan}, "step 0 has a NaN"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        TrajectoryBuffer.load(TABLE, **options)


def test_a_function_gives_each_episodes_rewards():
    def progress(observations, actions):
        observations["x"] -= observations["x"][0]
        return observations["x"] + actions[:, 0]

    episode = TrajectoryBuffer.load(TABLE, rewards=progress).episode(1)
    assert episode.rewards.tolist() == [0.5, 1.5, 2.5]
    assert episode.observations["x"].tolist() == [2, 3, 4]


def test_rewards_are_optional_and_can_be_added_later(tmp_path):
    buffer = TrajectoryBuffer(9)
    buffer.add_episode([1, 2, 3], [[0, 1], [2, 0]])
    buffer.save(path := tmp_path / "saved")
    assert not TrajectoryBuffer.load(path).has_rewards
    assert buffer.episode(0).rewards.tolist() == [0, 0]
    rewarded = TrajectoryBuffer.load(path, rewards=lambda obs, actions: obs + actions[:, 0])
    assert rewarded.has_rewards and rewarded.layout == buffer.layout
    assert rewarded.episode(0).rewards.tolist() == [1, 4]
    with pytest.raises(ValueError, match="this one needs them too"):
        rewarded.add_episode([1], [[0, 1]])
    with pytest.raises(ValueError, match="success= does not apply to a saved buffer"):
        TrajectoryBuffer.load(path, success="won")


@pytest.mark.parametrize("actions", [([[1.0]], [[0.0]]), ([[1, 2]], [[1, 200]]), ([True], [False])])
def test_new_rewards_keep_a_saved_buffers_action_space(tmp_path, actions):
    buffer = TrajectoryBuffer(9)
    for each in actions:
        buffer.add_episode([0.5], each)
    buffer.save(path := tmp_path / "saved")
    assert TrajectoryBuffer.load(path, rewards=lambda obs, actions: [1]).layout == buffer.layout
