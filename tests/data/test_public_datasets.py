"""Real files, against the counts and returns that their publishers' own tools give."""

import h5py
import pytest

from fastdt.data import TrajectoryBuffer


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean_return", "observation_size", "action_shape"),
    [
        ("minari/D4RL/door/human-v2", 25, 6729, 802.8, 39, (28,)),
        ("cartpole_v1.1.0.h5", 1582, 99866, 63.1, 4, ()),
        ("pendulum_v1.1.0.h5", 500, 99500, -180.5, 3, (1,)),
        ("expert_pendulum.npz", 100, 20000, -149.9, 3, (1,)),
    ],
)
def test_counts_and_mean_return(
    test_data, name, episodes, steps, mean_return, observation_size, action_shape
):
    buffer = TrajectoryBuffer.load(test_data / "datasets" / name)
    assert (buffer.n_episodes, buffer.n_steps) == (episodes, steps)
    assert round(buffer.episodes.returns.mean(), 1) == mean_return
    batch = buffer.sample(2, 5)
    assert batch.observations.shape == (2, 5, observation_size)
    assert batch.actions.shape == (2, 5, *action_shape)


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("imitation_pendulum.npz", (56, 11_200, -189.40)),
        ("ding_interleaved.hdf5", (200, 40_000, -227.47)),
        ("tianshou_pendulum.pkl", (100, 20_000, -171.66)),
    ],
)
def test_other_libraries_files(test_data, name, figures):
    buffer = TrajectoryBuffer.load(test_data / "datasets" / name)
    assert (buffer.n_episodes, buffer.n_steps, round(buffer.episodes.returns.mean(), 2)) == figures
    assert buffer.episode(-1).observations.shape == (201, 3)


def test_d3rlpy_return_ranges_and_endings(test_data):
    cartpole = TrajectoryBuffer.load(test_data / "datasets/cartpole_v1.1.0.h5").episodes
    pendulum = TrajectoryBuffer.load(test_data / "datasets/pendulum_v1.1.0.h5").episodes
    assert (cartpole.returns.min(), cartpole.returns.max()) == (8, 199)
    assert (round(pendulum.returns.min()), round(pendulum.returns.max(), 1)) == (-1778, -0.7)
    assert cartpole.terminated.any() and not pendulum.terminated.any()


def test_pickled_hopper_episodes(test_data):
    buffer = TrajectoryBuffer.load(test_data / "datasets/expert_data_Hopper-v4.pkl")
    assert buffer.episodes.lengths.tolist() == [1000, 1000]
    assert buffer.episodes.returns.round().tolist() == [3717, 3718]
    assert buffer.episode(0).observations.shape == (1001, 11)


def test_interleaved_rows_without_their_outcomes_are_refused(test_data):
    with h5py.File(test_data / "datasets/ding_interleaved.hdf5") as file:
        table = {name: file[name][()] for name in ("obs", "action", "reward", "done")}
    with pytest.raises(ValueError, match="written in turns"):
        TrajectoryBuffer.load(table)


def test_minari_by_id(test_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(test_data / "datasets/minari"))
    table = TrajectoryBuffer.load("D4RL/door/human-v2").episodes
    assert (table.lengths.min(), table.lengths.max(), table.terminated.any()) == (223, 300, False)
