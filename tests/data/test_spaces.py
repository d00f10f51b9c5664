"""The spaces of a buffer: stated, or found from the arrays."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.testing import assert_array_equal, assert_equal

from fastdt.data import Environment, TrajectoryBuffer
from fastdt.spec import Space
from fastdt.spec.spaces import action_space_of, describe, entry_of, spaces_of

VECTOR = spaces.Box(-1, 1, (3,))
CAMERA = spaces.Box(0, 255, (9, 7, 3), np.uint8)
OBSERVATIONS = [
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (5, 4)),
    CAMERA,
    spaces.Box(0, 255, (3, 9, 7), np.uint8),
    spaces.Box(0, 255, (16, 16), np.uint8),
    spaces.Discrete(16, start=3),
    spaces.MultiDiscrete([[3, 4], [5, 6]]),
    spaces.MultiBinary(4),
    spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)]),
    spaces.Tuple([VECTOR, spaces.Dict(eye=CAMERA, mode=spaces.Discrete(3))]),
    spaces.Dict(arm=spaces.Tuple([VECTOR, VECTOR]), eye=CAMERA, mission=spaces.Text(5)),
]
ACTIONS = [
    (spaces.Box(-2, 2, (2, 3)), (6,)),
    (spaces.Discrete(3, start=-1), ()),
    (spaces.MultiDiscrete([3]), (1,)),
    (spaces.MultiDiscrete([3, 400], start=[-1, 1000]), (2,)),
    (spaces.MultiBinary([2, 2]), (4,)),
]


def draw(space, count):
    """A batch as a vector environment gives it."""
    return batch_space(space, count).sample()


def whole(buffer, steps):
    return buffer.sample(1, steps, anchor="full", normalize=False)


def reopened(buffer, tmp_path, **options):
    buffer.save(tmp_path / "saved")
    return TrajectoryBuffer.load(tmp_path / "saved", **options)


@pytest.mark.parametrize("space", OBSERVATIONS, ids=lambda space: describe(spaces_of(space)))
def test_observations_are_sampled_raw_and_flat(space, tmp_path):
    buffer, observations = TrajectoryBuffer(9, observation_space=space), draw(space, 5)
    buffer.add_episode(observations, [0.5] * 4, [1] * 4)
    names = [each.name for each in spaces_of(space)]
    parts = [entry_of(observations, name, names) if name else observations for name in names]
    flat = np.concatenate([part.reshape(5, -1) for part in parts], 1)
    for each in (buffer, reopened(buffer, tmp_path), pickle.loads(pickle.dumps(buffer))):
        assert each.layout.observation_spaces == spaces_of(space)
        assert whole(each, 4).observations.shape == (1, 4, *each.layout.observation_shape)
        assert_array_equal(whole(each, 4).observations.reshape(4, -1), flat[:4])


@pytest.mark.parametrize("space", OBSERVATIONS, ids=lambda space: describe(spaces_of(space)))
def test_a_vector_environments_rows_are_taken(space):
    buffer = copy.copy(TrajectoryBuffer(9, observation_space=space))
    buffer.start_episodes(draw(space, 3))
    buffer.add_steps(draw(space, 3), [0, 1, 2], [1] * 3, [True] * 3, [False] * 3)
    assert (buffer.n_episodes, buffer.layout.observation_spaces) == (3, spaces_of(space))


@pytest.mark.parametrize(("space", "shape"), ACTIONS, ids=str)
def test_actions_are_sampled_raw(space, shape, tmp_path):
    buffer, actions = TrajectoryBuffer(9, action_space=space), draw(space, 4)
    buffer.add_episode(np.zeros((4, 2)), actions, [1] * 4)
    for each in (buffer, reopened(buffer, tmp_path)):
        assert each.layout.action_space == action_space_of(space)
        sampled = whole(each, 4).actions
        assert sampled.dtype == (np.float32 if isinstance(space, spaces.Box) else np.int64)
        assert_array_equal(sampled, actions.reshape(1, 4, *shape))


def test_a_box_states_its_bounds():
    buffer = TrajectoryBuffer(9, action_space=spaces.Box(-2, np.float32([3, np.inf])))
    assert (buffer.environment.action_low, buffer.environment.action_high) == ((-2, -2), (3, None))


@pytest.mark.parametrize(
    ("observations", "described"),
    [
        ([0, 5], "Discrete(6)"),
        ([-2, 5], "Discrete(8, start=-2)"),
        ([0, 10**6], "Box(1)"),
        ([0.0, 5.0], "Box(1)"),
        ([[0, 1], [2, 3]], "Box(2)"),
        (np.zeros((2, 5, 5)), "Box(5, 5)"),
        (np.zeros((2, 8, 8, 3), np.uint8), "Image(8, 8, 3)"),
        ({"count": [1, 2], "mission": ["go", "stop"]}, "{count: Box()}"),
        ([(np.zeros(3), 1), (np.ones(3), 2)], "{0: Box(3), 1: Box()}"),
        ((np.zeros((2, 3)), np.ones(2)), "{0: Box(3), 1: Box()}"),
        ((np.zeros(3), [1, 2, 3]), "Box(3)"),
    ],
)
def test_observation_spaces_follow_from_the_arrays(observations, described):
    buffer = TrajectoryBuffer(9)
    buffer.add_episode(observations, [0], [0])
    assert describe(buffer.layout.observation_spaces) == described


@pytest.mark.parametrize(
    ("actions", "options", "described"),
    [
        ([-1, 1], {}, "Discrete(3, start=-1)"),
        ([[0, 3], [2, 1]], {}, "MultiDiscrete([3, 4])"),
        ([[True, False]] * 2, {}, "MultiBinary(2)"),
        ([[0, 3], [2, 1]], {"discrete": False}, "Box(2)"),
        ([[1500, 1200], [1000, 2000]], {}, "Box(2)"),
        ([[0, 100], [2, 1]], {"discrete": True}, "MultiDiscrete([3, 101])"),
        (np.zeros((2, 300), int), {}, "Box(300)"),
        (np.zeros((2, 2, 3)), {}, "Box(2, 3)"),
        (np.zeros((2, 1, 3)), {}, "Box(3)"),
    ],
)
def test_action_spaces_follow_from_the_arrays(actions, options, described):
    buffer = TrajectoryBuffer(9, **options)
    buffer.add_episode([0.0, 0.0], actions, [0, 0])
    assert str(buffer.layout.action_space) == described


def test_unstated_choices_grow_with_the_steps(tmp_path):
    buffer = TrajectoryBuffer(9)
    buffer.add_episode([0, 1], [1], [0])
    buffer.start_episodes([4])
    with pytest.raises(ValueError, match="NaN"):
        buffer.add_steps([90], [2], [np.nan], [True], [False])
    buffer.add_steps([6], [2], [0], [True], [False])
    for each in (buffer, reopened(buffer, tmp_path), buffer.best(0.5), copy.copy(buffer)):
        assert each.layout.observation_keys == (Space.discrete(7),)
        assert each.layout.action_space == Space.discrete(3)
    buffer.add_episode([0.5], [0], [0])
    assert buffer.layout.observation_spaces == (Space("", (1,)),)


@pytest.mark.parametrize("later", [[[900, 0]], [[0.5, 0]]])
def test_a_dataset_is_continuous_if_any_episode_is(later):
    episodes = [{"obs": [0.0], "actions": x, "rewards": [0]} for x in ([[1, 0]], later)]
    buffer = TrajectoryBuffer.load(episodes)
    assert not buffer.layout.discrete and buffer.episode(1).actions.tolist() == later


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        ([1, 5, 1], [[0, 0]] * 2, r"episode 1: step 1 has 5, which is not in Discrete\(4, start=1"),
        ([1, 1, 0], [[0, 0]] * 2, "episode 1: the final one has 0"),
        ([1.5, 1, 1], [[0, 0]] * 2, "step 0 has 1.5"),
        ([1, 1, 1], [[0, 0], [1, 3]], "step 1 .* column 1 that is not a whole number from 0 to 2"),
    ],
)
def test_a_value_outside_a_stated_space_is_refused(observations, actions, message, tmp_path):
    buffer = TrajectoryBuffer(
        9, observation_space=spaces.Discrete(4, start=1), action_space=spaces.MultiDiscrete([2, 3])
    )
    buffer.add_episode([1], [[0, 0]], [0])
    for each in (buffer, reopened(buffer, tmp_path)):
        with pytest.raises(ValueError, match=message):
            each.add_episode(observations, actions, [0, 0])
        with pytest.raises(ValueError, match="environment 7 has 9"):
            each.start_episodes([1, 9], env_ids=[3, 7])
        assert each.n_episodes == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observation_space": 3}, "observation_space must be a Gymnasium space"),
        ({"action_space": "box"}, "action_space must be a Gymnasium space"),
        ({"action_space": spaces.Dict(a=VECTOR)}, "actions must be one array"),
        ({"observation_space": spaces.Dict(a=VECTOR)}, "they are no dict"),
        ({"observation_space": VECTOR}, r"rows of shape \(2,\)"),
        ({"action_space": VECTOR}, r"actions of episode 0 has rows of shape \(\)"),
    ],
)
def test_a_space_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        TrajectoryBuffer(9, **options).add_episode(np.zeros((1, 2)), [0], [0])


def test_spaces_can_be_stated_for_a_saved_buffer(tmp_path):
    buffer = TrajectoryBuffer(9, discrete=False, discount=0.5)
    buffer.add_episode([0.0, 3.0, 2.0], [-1, 1], [1, 2], terminated=True)
    stated = {"observation_space": spaces.Discrete(4), "action_space": spaces.Discrete(3, start=-1)}
    loaded = reopened(buffer, tmp_path, **stated)
    assert loaded.layout.observation_spaces == (Space.discrete(4),)
    assert (loaded.discount, whole(loaded, 2).actions.tolist()) == (0.5, [[-1, 1]])
    assert_equal(loaded.episode(0).observations, buffer.episode(0).observations)
    with pytest.raises(ValueError, match="has 3, which is not in Discrete"):
        reopened(buffer, tmp_path, observation_space=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("stated", "names"),
    [
        ({}, ()),
        ({"angles": ["hip", "knee"]}, ("hip", "knee", "speeds[0]", "speeds[1]")),
        ({"angles": ["too few"]}, ()),
        (
            {"angles": ["hip", "knee"], "speeds": ["hip", "knee"]},
            ("angles/hip", "angles/knee", "speeds/hip", "speeds/knee"),
        ),
    ],
)
def test_channels_have_distinct_names_or_none(stated, names, tmp_path):
    buffer, joints = TrajectoryBuffer(9), np.zeros((1, 2))
    buffer.add_episode({"angles": joints, "eye": draw(CAMERA, 1), "speeds": joints}, [1], [0])
    buffer._store.environment = Environment(observation_names=stated, action_names=("stay", "go"))
    loaded = reopened(buffer, tmp_path)
    assert (loaded.observation_names, loaded.action_names) == (names, ("stay", "go"))
