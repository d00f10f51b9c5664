"""LeRobot datasets of both versions, with videos and with images in their tables."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_equal
from PIL import Image

from fastdt.data import TrajectoryBuffer
from support.robot_files import FPS, write_lerobot, write_video

LENGTHS = [14, 1, 25, 7, 3]
STEPS, ENDS = sum(LENGTHS), np.cumsum(LENGTHS)
_rng = np.random.default_rng(0)
# Each frame of the video is one colour, far enough from its neighbours' to survive the codec.
COLOURS = np.arange(STEPS)[:, None] * [37, 59, 83] % 200 + 25
CAMERA, WRIST, STATE = "observation.images.top", "observation.images.wrist", "observation.state"
VECTORS = {
    STATE: _rng.random((STEPS, 3), np.float32),
    "action": _rng.random((STEPS, 2), np.float32),
}
PICTURES = {
    CAMERA: np.broadcast_to(COLOURS[:, None, None], (STEPS, 16, 32, 3)).astype(np.uint8, "C"),
    WRIST: _rng.integers(256, size=(STEPS, 8, 12, 3), dtype=np.uint8),
}


@pytest.fixture(params=["v2.1", "v3.0"])
def write(request, tmp_path):
    def write_features(features=VECTORS, **options):
        videos, images = ([name] * (name in features) for name in (CAMERA, WRIST))
        return write_lerobot(tmp_path, request.param, features, LENGTHS, videos, images, **options)

    return write_features


def joined(buffer, field, key=None):
    parts = (getattr(buffer.episode(i), field) for i in range(buffer.n_episodes))
    return np.concatenate([part[key] if key else part for part in parts])


def edit_info(root, change):
    change(info := json.loads((root / "meta/info.json").read_text()))
    (root / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.parametrize("block_bytes", [1, 2**21])
def test_every_step_has_its_own_frames(write, monkeypatch, block_bytes):
    monkeypatch.setattr("fastdt.data.readers.lerobot_tables.BLOCK_BYTES", block_bytes)
    buffer = TrajectoryBuffer.load(write(VECTORS | PICTURES))
    assert buffer.episodes.lengths.tolist() == LENGTHS and not buffer.has_rewards
    assert_equal(joined(buffer, "actions"), VECTORS["action"])
    assert_equal(joined(buffer, "observations", STATE), VECTORS[STATE])
    assert_equal(joined(buffer, "observations", WRIST), PICTURES[WRIST])
    assert_allclose(joined(buffer, "observations", CAMERA), PICTURES[CAMERA].astype(int), atol=5)
    assert buffer.episode(0).observations[CAMERA].dtype == np.uint8


@pytest.mark.parametrize("per_file", [2, 5])
def test_episodes_that_are_not_listed_are_skipped(tmp_path, per_file):
    write_lerobot(tmp_path, "v3.0", VECTORS | PICTURES, LENGTHS, [CAMERA], [WRIST], None, per_file)
    listing = tmp_path / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(listing).take([4, 3, 1]), listing)
    buffer = TrajectoryBuffer.load(tmp_path)
    rows = [ENDS[0], *range(ENDS[2], STEPS)]
    assert_equal(joined(buffer, "actions"), VECTORS["action"][rows])
    assert_allclose(joined(buffer, "observations", CAMERA)[:, 0, 0], COLOURS[rows], atol=5)


def test_frames_are_found_by_time_not_by_count(write):
    root = write(VECTORS | PICTURES, per_file=1)
    first = min(root.rglob("*.mp4"))
    doubled = PICTURES[CAMERA][: LENGTHS[0]].repeat(2, axis=0)
    doubled[1::2] = 0
    write_video(first, doubled, 2 * FPS)
    frames = TrajectoryBuffer.load(root).episode(0).observations[CAMERA]
    assert_allclose(frames[:, 0, 0], COLOURS[: LENGTHS[0]], atol=5)
    write_video(first, PICTURES[CAMERA][:5])
    with pytest.raises(ValueError, match=r"\.mp4 has no frame at 0\.500 s"):
        TrajectoryBuffer.load(root)


def test_frames_are_resized_as_any_images_are(write):
    buffer = TrajectoryBuffer.load(write(VECTORS | PICTURES), image_size=(6, 10))
    expected = Image.fromarray(PICTURES[WRIST][3]).resize((10, 6), Image.Resampling.BILINEAR)
    assert_equal(buffer.episode(0).observations[WRIST][3], np.asarray(expected))
    assert buffer.episode(0).observations[CAMERA].shape == (14, 6, 10, 3)


def test_channel_names(write):
    names = {STATE: ["hip", "knee", "ankle"], "action": {"motors": ["left", "right"]}}
    grid = {"observation.grid": np.ones((STEPS, 2, 3), np.float32)}
    root = write(VECTORS | grid, names=names | {"observation.grid": ["rows", "columns"]})
    buffer = TrajectoryBuffer.load(root)
    assert list(buffer.environment.observation_names) == [STATE]
    assert list(buffer.environment.observation_names[STATE]) == names[STATE]
    assert buffer.environment.action_names == ("left", "right")
    assert buffer.episode(0).observations["observation.grid"].shape == (14, 2, 3)


def test_chosen_features_need_no_others(write):
    root = write(VECTORS | PICTURES | {"grip": _rng.random(STEPS, np.float32)})
    for video in root.rglob("*.mp4"):
        video.unlink()
    with pytest.raises(ValueError, match=r"\.mp4 is missing.*observations="):
        TrajectoryBuffer.load(root)
    buffer = TrajectoryBuffer.load(
        root, observations=["*.state", "*.wrist"], actions=["g*", "action"]
    )
    assert set(buffer.layout.columns) == {STATE, WRIST}
    assert_equal(joined(buffer, "actions")[:, 1:], VECTORS["action"])
    assert CAMERA not in TrajectoryBuffer.load(root, rename={CAMERA: None}).layout.columns


def test_rewards_success_and_ends(write):
    rewards = _rng.random(STEPS, np.float32)
    success = np.isin(np.arange(STEPS), [12, 13, ENDS[3] - 1])
    root = write(VECTORS | {"next.reward": rewards, "next.success": success, "next.done": success})
    buffer = TrajectoryBuffer.load(root)
    assert_equal(joined(buffer, "rewards"), rewards)
    assert buffer.episodes.terminated.tolist() == [True, False, False, True, False]
    solved = TrajectoryBuffer.load(root, success="next.success")
    assert np.flatnonzero(joined(solved, "rewards")).tolist() == [12, ENDS[3] - 1]


def test_rewards_under_another_name_are_not_dropped(write):
    root = write(VECTORS | {"task_reward": np.ones(STEPS, np.float32)})
    with pytest.raises(ValueError, match="'task_reward' could be them"):
        TrajectoryBuffer.load(root)
    assert TrajectoryBuffer.load(root, rewards="task_reward").episodes.returns.tolist() == LENGTHS
    assert not TrajectoryBuffer.load(root, rename={"task_reward": None}).has_rewards


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_path": "../data.parquet"}, "outside its folder"),
        ({"video_path": "/{video_key}.mp4"}, "outside its folder"),
        ({"video_path": "{video_key.upper}"}, r"\{video_key.upper\} is missing"),
        ({"codebase_version": "v4.0"}, "format v4.0 is not supported"),
        ({"storage_format": "lance"}, "stored as lance"),
        ({"fps": 0}, "fps in meta/info.json must be positive"),
    ],
)
def test_wrong_metadata_is_named(write, change, message):
    edit_info(root := write(VECTORS | PICTURES), lambda info: info.update(change))
    with pytest.raises(ValueError, match=message):
        TrajectoryBuffer.load(root)


def test_a_depth_video_is_not_read_as_colours(write):
    root = write(VECTORS | PICTURES)
    edit_info(root, lambda info: info["features"][CAMERA].update(info={"is_depth_map": True}))
    with pytest.raises(ValueError, match="quantised depths"):
        TrajectoryBuffer.load(root)


def test_a_playlist_is_no_video(write):
    first = min((root := write(VECTORS | PICTURES)).rglob("*.mp4"))
    first.rename(first.with_name("real.mp4"))
    first.write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(ValueError, match="damaged"):
        TrajectoryBuffer.load(root)


@pytest.mark.parametrize("pattern", ["*.mp4", "data/*/*.parquet"])
def test_a_clone_without_its_large_files(write, pattern):
    min((root := write(VECTORS | PICTURES)).rglob(pattern)).write_text("version https://git-lfs")
    with pytest.raises(ValueError, match=r"0\.(mp4|parquet) is a Git LFS pointer"):
        TrajectoryBuffer.load(root)


def test_tables_must_agree_with_the_metadata(write):
    first, second, *_ = sorted((root := write()).glob("data/*/*.parquet"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match=r"gives episode \d .* has 0 consecutive rows"):
        TrajectoryBuffer.load(root)


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ({"state": VECTORS[STATE], "actions": VECTORS["action"]}, {}, "observations=.*: state"),
        (VECTORS, {"actions": "arm*"}, "matches nothing. There are: observation.state, action"),
        (VECTORS | dict.fromkeys(["reward", "next.reward"], np.ones(STEPS)), {}, "could both be"),
        (VECTORS, {"rate": 5}, "rate= does not apply to a LeRobot dataset"),
        (VECTORS | {STATE: np.where(np.arange(STEPS) == 17, np.nan, 0)}, {}, "episode 2: step 2"),
    ],
)
def test_what_cannot_be_read_is_named(write, features, options, message):
    with pytest.raises(ValueError, match=message):
        TrajectoryBuffer.load(write(features), **options)
