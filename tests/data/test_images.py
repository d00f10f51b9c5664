"""Cameras beside other values, and resizing."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from PIL import Image

from fastdt.data import Hindsight, TrajectoryBuffer

RANDOM = np.random.default_rng()


def pixels(*shape):
    return RANDOM.integers(256, size=shape, dtype=np.uint8)


def scene(rows):
    """Sorted, its floats lie before, between and after images of odd sizes."""
    return {
        "achieved_goal": RANDOM.normal(size=(rows, 2)).astype("f"),
        "camera": pixels(rows, 5, 7, 3),
        "desired_goal": RANDOM.normal(size=(rows, 2)).astype("f"),
        "hand": pixels(rows, 1, 5, 5),
        "joints": RANDOM.normal(5, 2, size=(rows, 9)).astype("f"),
    }


def filled(scenes, capacity=40, **options):
    buffer = TrajectoryBuffer(capacity, **options)
    for each in scenes:
        steps = len(each["camera"]) - 1
        buffer.add_episode(each, np.full((steps, 1), 0.5), np.zeros(steps))
    return buffer


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("hindsight", [None, Hindsight(tolerance=0.8, ends_episode=True)])
def test_batches_equal_those_of_float_images(normalize, hindsight):
    scenes = [scene(rows) for rows in (9, 14, 5, 12, 11, 8)]  # more than the ring holds
    buffer = filled(scenes)
    floats = filled([{key: x.astype("f") for key, x in each.items()} for each in scenes])
    floats.freeze_normalization(*buffer.normalization)
    options = {"normalize": normalize, "hindsight": hindsight, "seed": int(RANDOM.integers(2**32))}
    assert_equal(*(tuple(x.sample(64, 6, **options)) for x in (buffer, floats)))
    assert_equal(*(tuple(x.sample_transitions(64, **options)) for x in (buffer, floats)))


def test_images_go_to_the_unit_interval_and_floats_are_standardised():
    buffer = filled([observations := scene(21)])
    batch, columns = buffer.sample(1, 20, anchor="full").observations[0], buffer.layout.columns
    expected = observations["camera"][:20].reshape(20, -1) / 255
    assert_allclose(batch[:, columns["camera"]], expected, rtol=1e-6)
    assert_allclose(batch[:, columns["joints"]].mean(0), 0, atol=1e-5)
    assert_allclose(batch[:, columns["joints"]].std(0), 1, rtol=1e-5)


@pytest.mark.parametrize("keys", [(), ("hand", "camera")])
def test_images_stay_bytes_in_every_copy(keys, tmp_path):
    buffer = filled([observations := scene(401)], 400, observation_keys=keys)
    observations = {key: observations[key] for key in keys or observations}
    buffer.save(path := tmp_path / "saved")
    assert path.stat().st_size < 1.2 * sum(x.nbytes for x in observations.values())
    loaded = (TrajectoryBuffer.load(path, memory_map=mapped) for mapped in (False, True))
    pickled = (pickle.loads(dumps(buffer)) for dumps in (pickle.dumps, ForkingPickler.dumps))
    for each in (buffer, copy.copy(buffer), *pickled, *loaded):
        for key, stored in each.episode(0).observations.items():
            assert_array_equal(stored, observations[key], strict=True)


def test_bad_values_beside_images_are_named():
    buffer, bad = filled([scene(3)]), scene(3)
    bad["joints"][1, 2] = np.nan
    with pytest.raises(ValueError, match="step 1 has a NaN in column 136"):
        buffer.add_episode(bad, [0.5] * 2, [0] * 2)
    with pytest.raises(ValueError, match=r"\['hand'\] of episode 1 is float64, but .* uint8"):
        buffer.add_episode(scene(3) | {"hand": np.zeros((3, 1, 5, 5))}, [0.5] * 2, [0] * 2)
    with pytest.raises(ValueError, match="cannot be relabelled in image"):
        buffer.sample(1, 1, hindsight=Hindsight(reward="dense", achieved=slice(1, 3)))


def resized(plane):
    return np.asarray(Image.fromarray(plane).resize((6, 8), Image.Resampling.BILINEAR))


def episode_of(observations):
    return [{"obs": observations, "actions": [0, 1], "rewards": [0, 1]}]


@pytest.mark.parametrize(
    ("shape", "row_axis"),
    [((20, 30), 0), ((20, 30, 3), 0), ((20, 30, 4), 0), ((3, 20, 30), 1), ((2, 20, 30, 3), 1)],
)
def test_each_plane_is_resized_as_pillow_does(shape, row_axis):
    images = pixels(3, *shape)
    stored = TrajectoryBuffer.load(episode_of(images), image_size=(8, 6)).episode(0).observations
    given, got = (np.moveaxis(x, (row_axis + 1, row_axis + 2), (-2, -1)) for x in (images, stored))
    assert got.dtype == np.uint8
    assert_array_equal(got.reshape(-1, 8, 6), list(map(resized, given.reshape(-1, 20, 30))))


def test_a_saved_buffers_images_are_resized_and_its_other_values_kept(tmp_path):
    observations = scene(3) | {"depth": RANDOM.random((3, 9, 9, 1), "f")}
    filled([observations]).save(tmp_path / "saved")
    stored = TrajectoryBuffer.load(tmp_path / "saved", image_size=(8, 6)).episode(0).observations
    assert (stored["camera"].shape, stored["hand"].shape) == ((3, 8, 6, 3), (3, 1, 8, 6))
    assert_array_equal(stored["depth"][2, ..., 0], resized(observations["depth"][2, ..., 0]))
    assert_array_equal(stored["joints"], observations["joints"])


def test_a_resized_stack_is_still_stored_once():
    frames = pixels(6, 20, 30)
    stacks = np.stack([frames[i : i + 4] for i in range(3)])
    layout = TrajectoryBuffer.load(episode_of(stacks), image_size=(8, 6)).layout
    assert (layout.observation_shape, layout.frame_stack) == ((4, 8, 6), 4)


def test_resizing_needs_an_image():
    with pytest.raises(ValueError, match="hold no image"):
        TrajectoryBuffer.load(episode_of(np.zeros((2, 4))), image_size=(8, 6))
