"""The buffer's own file."""

import json
import resource
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_equal

from fastdt._util.memory import PHYSICAL_MEMORY
from fastdt.data import TrajectoryBuffer, storage
from fastdt.data.environment import Environment
from fastdt.spec.spaces import describe

VERSION_1 = Path(__file__).parents[1] / "stored/buffer_v1.safetensors"


@pytest.mark.parametrize(
    ("version", "environment"), [(1, Environment()), (2, Environment("Maze-v0", n_choices=3))]
)
def test_each_version_still_opens(version, environment):
    buffer = TrajectoryBuffer.load(VERSION_1.with_stem(f"buffer_v{version}"))
    assert buffer.environment == environment
    assert describe(buffer.layout.observation_spaces) == "{goal: Box(2), speed: Box()}"
    assert str(buffer.layout.action_space) == "Discrete(3)"
    assert (buffer.capacity, buffer.normalization.return_scale) == (8, 10)
    observations = {"goal": [[0, 1], [2, 3], [4, 5]], "speed": [6, 7, 8]}
    assert_equal(tuple(buffer.episode(0)), (observations, [1, 0], [1, 2], True))
    assert_equal(tuple(buffer.episode(1)), ({"goal": [[9, 9]], "speed": [9]}, [2], [-4], False))
    batch = buffer.sample(50, 2, anchor="full")
    assert_allclose(np.unique(batch.returns_to_go, axis=0), [[0, -0.4], [0.2, 0.2]])  # discount 0.5


def test_version_3_still_opens():
    buffer = TrajectoryBuffer.load(VERSION_1.with_stem("buffer_v3"))
    assert describe(buffer.layout.observation_spaces) == (
        "{eye: Image(1, 1, 3), mode: Discrete(3, start=1), speed: Box(2)}"
    )
    assert str(buffer.layout.action_space) == "MultiDiscrete([3, 2], start=[-1, 0])"
    eye = np.arange(9, dtype=np.uint8).reshape(3, 1, 1, 3)
    observations = {"eye": eye, "mode": [1, 2, 3], "speed": [[0, 1], [2, 3], [4, 5]]}
    assert_equal(tuple(buffer.episode(0)), (observations, [[-1, 0], [1, 1]], [0, 0], True))
    assert buffer.episode(0).observations["eye"].dtype == np.uint8 and not buffer.has_rewards
    assert buffer.observation_names == ("mode", "left", "right")
    assert buffer.action_names == ("steer", "horn")


def test_safetensors_reads_the_file():
    arrays = safetensors.numpy.load_file(VERSION_1)
    assert arrays["frames"].tolist() == [[0, 1, 6], [2, 3, 7], [9, 9, 9]]
    assert arrays["lengths"].tolist() == [2, 1]


def test_saving_what_was_loaded_gives_the_same_file(tmp_path):
    newest = VERSION_1.with_stem(f"buffer_v{storage.VERSION}")
    TrajectoryBuffer.load(newest).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == newest.read_bytes()


def test_a_loaded_buffer_never_writes_to_its_file(tmp_path):
    (path := tmp_path / "data").write_bytes(VERSION_1.read_bytes())
    mapped, other = (TrajectoryBuffer.load(path, memory_map=True) for _ in range(2))
    for _ in range(9):
        mapped.add_episode(*mapped.episode(-1))
    assert path.read_bytes() == VERSION_1.read_bytes()
    mapped.save(path)
    assert other.episodes.returns.tolist() == [3, -4]
    assert other.episode(0).rewards.tolist() == [1, 2]
    assert TrajectoryBuffer.load(path).episodes.returns.tolist() == [-4] * 8


def test_a_small_file_is_free_to_change_once_loaded(tmp_path):
    (path := tmp_path / "data").write_bytes(VERSION_1.read_bytes())
    buffer = TrajectoryBuffer.load(path)
    path.write_bytes(b"")
    assert buffer.episode(0).rewards.tolist() == [1, 2]


def test_options_replace_the_saved_settings():
    buffer = TrajectoryBuffer.load(VERSION_1, discount=1, capacity=100, max_steps=2)
    assert (buffer.capacity, buffer.n_episodes) == (100, 1)
    assert buffer.sample(1, 2, anchor="full", normalize=False).returns_to_go.tolist() == [[3, 2]]


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 2},
        {"max_episodes": 1},
        {"max_steps": 1},
        {"discrete": False},
        {"observation_keys": ["goal"]},
    ],
    ids=str,
)
def test_options_that_cannot_apply_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        TrajectoryBuffer.load(VERSION_1, **options)


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    (tmp_path / "new").write_bytes(
        VERSION_1.read_bytes().replace(b'"version": "1"', b'"version": "4"')
    )
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        TrajectoryBuffer.load(tmp_path / "new")


def test_a_file_larger_than_memory_can_be_sampled(tmp_path):
    frame = np.zeros((1, 512, 512), np.uint8)
    small = TrajectoryBuffer(1)
    small.add_episode(frame, [0], [0])
    small.save(path := tmp_path / "sparse")
    with path.open("rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little")))["__metadata__"]

    steps = 2 * PHYSICAL_MEMORY // frame.size
    entries = storage._entries(small.layout, 1, steps)
    header = json.dumps({"__metadata__": metadata, **entries}).encode().ljust(4088)
    with path.open("wb") as file:  # all holes, but for the episode's length
        file.write(len(header).to_bytes(8, "little") + header + steps.to_bytes(8, "little"))
        file.truncate(4096 + entries["flags"]["data_offsets"][1])

    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    buffer = TrajectoryBuffer.load(path, capacity=steps)
    batch = buffer.sample(8, 2, normalize=False, seed=0)
    assert buffer.n_steps == steps and batch.timesteps.max() > steps // 4
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib < 200_000
    with pytest.raises(ValueError, match="GB of memory"):
        TrajectoryBuffer.load(path, capacity=steps, memory_map=False)
