"""Adding episodes and steps: what is stored, and what is refused."""

import envpool
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from fastdt.data import TrajectoryBuffer


def add_rewards(buffer, rewards, **options):
    steps = len(rewards)
    buffer.add_episode(np.zeros((steps + 1, 2)), np.zeros((steps, 1)), rewards, **options)
    return buffer


def whole_episode(buffer, steps):
    return buffer.sample(1, steps, anchor="full")


def test_return_to_go_includes_the_current_reward():
    buffer = add_rewards(TrajectoryBuffer(10), [1, 2, 3, 4, 5])
    assert whole_episode(buffer, 5).returns_to_go.tolist() == [[15, 14, 12, 9, 5]]


def test_delayed_rewards_can_be_switched_on_and_off():
    buffer = add_rewards(TrajectoryBuffer(10, delayed_rewards=True), [1, 2, 3])
    delayed = whole_episode(buffer, 3)
    assert (delayed.rewards.tolist(), delayed.returns_to_go.tolist()) == ([[0, 0, 6]], [[6, 6, 6]])
    assert (buffer.discount, buffer.delayed_rewards) == (1, True)
    buffer.relabel_returns(discount=0.5)
    assert (buffer.discount, buffer.delayed_rewards) == (0.5, False)
    assert whole_episode(buffer, 3).rewards.tolist() == [[1, 2, 3]]


def test_returns_accumulate_in_double_precision():
    rewards = np.r_[np.ones(1000), 2.0**24]  # in float32, 2**24 + 1 is 2**24
    buffer = add_rewards(TrajectoryBuffer(2000), rewards)
    assert whole_episode(buffer, 1001).returns_to_go[0, 0] == 2**24 + 1000


@pytest.mark.parametrize("order", ["C", "F"])
def test_parallel_episodes_keep_their_own_returns(order):
    rewards = np.array([[0, 0], [0, 0], [0, 0], [1, -1]], np.float32, order=order)
    buffer = TrajectoryBuffer(8, discount=0.9, seed=0)
    buffer.start_episodes([[1.0], [-1.0]])
    for step, row in enumerate(rewards):
        buffer.add_steps([[1.0], [-1.0]], [0, 0], row, [step == 3] * 2, [False] * 2)
    batch = buffer.sample(32, 4, anchor="full", normalize=False)
    signs = batch.observations[..., 0]
    assert set(signs[:, 0]) == {1, -1}
    assert_allclose(batch.returns_to_go, signs * [0.729, 0.81, 0.9, 1], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("batch_size", [4, 2], ids=["synchronous", "asynchronous"])
def test_envpool_resets_are_not_steps(batch_size):
    envs = envpool.make_gymnasium(
        "Pendulum-v1", num_envs=4, batch_size=batch_size, max_episode_steps=3, seed=0
    )
    buffer, actions = TrajectoryBuffer(1000), np.full((4, 1), np.nan)
    envs.async_reset()
    for _ in range(60):
        observations, rewards, terminated, truncated, info = envs.recv()
        ids = info["env_id"]
        buffer.add_steps(observations, actions[ids], rewards, terminated, truncated, ids)
        actions[ids, 0] = np.where(truncated, np.nan, info["elapsed_step"] / 2)
        envs.send(np.nan_to_num(actions[ids]).astype(np.float32), ids)
    assert buffer.n_episodes > 20
    for index in range(buffer.n_episodes):
        episode = buffer.episode(index)
        assert episode.actions.tolist() == [[0], [0.5], [1]]
        assert len(episode.observations) == 4 and episode.rewards.all() and not episode.terminated


def test_atari_frames_are_stored_once_and_come_back_whole(tmp_path):
    envs = envpool.make_gymnasium("Breakout-v5", num_envs=1, episodic_life=True, seed=0)
    buffer, seen = TrajectoryBuffer(1000), [envs.reset()[0]]
    buffer.start_episodes(seen[0])
    while buffer.n_episodes < 3:
        observations, *outcome, _ = envs.step(np.array([1]))
        buffer.add_steps(observations, [1], *outcome)
        seen.append(observations)
    stored = np.concatenate([buffer.episode(i).observations for i in range(3)])
    assert_array_equal(stored, np.concatenate(seen))
    buffer.save(tmp_path / "breakout.buffer")
    state_statistics = 2 * 4 * stored[0].size
    assert (tmp_path / "breakout.buffer").stat().st_size - state_statistics < 0.3 * stored.nbytes


@pytest.mark.parametrize("shape", [(4, 5, 5), (3, 5, 5), (5, 5, 3), (5, 5)])
def test_images_that_are_no_stacks_are_stored_whole(shape):
    images = np.random.default_rng(0).integers(256, size=(4, *shape), dtype=np.uint8)
    buffer = TrajectoryBuffer(10)
    buffer.add_episode(images, [0, 1, 2], [0, 0, 0])
    assert_array_equal(
        buffer.sample(1, 3, anchor="full", normalize=False).observations[0], images[:3]
    )
    assert_allclose(whole_episode(buffer, 3).observations[0], images[:3] / 255, rtol=1e-6)


def test_a_broken_stack_is_refused():
    images = np.zeros((4, 4, 5, 5), np.uint8)
    buffer = TrajectoryBuffer(10)
    buffer.add_episode(images, [0, 1, 2], [0, 0, 0])
    buffer.start_episodes(images[:1])
    images[3, 0, 0, 0] = 1
    with pytest.raises(ValueError, match=r"episode 1: step 3 .* frame_stack=1"):
        buffer.add_episode(images, [0, 1, 2], [0, 0, 0])
    with pytest.raises(ValueError, match=r"environment 0: step 0 .* frame_stack=1"):
        buffer.add_steps(images[3:], [0], [0], [False], [False])


def test_dicts_are_flattened_in_one_order_however_they_come():
    columns = {"speed": [1.0, 2.0], "arm": {"angles": [[3, 4], [5, 6]]}}
    steps = [{"arm": {"angles": [3, 4]}, "speed": 1}, {"arm": {"angles": [5, 6]}, "speed": 2}]
    buffer = TrajectoryBuffer(10, seed=0)
    for observations in (columns, steps):
        buffer.add_episode(observations, [0], [0])
    assert [(key.name, key.shape) for key in buffer.layout.observation_keys] == [
        ("arm/angles", (2,)),
        ("speed", ()),
    ]
    assert (
        buffer.sample_transitions(16, normalize=False).next_observations.tolist()
        == [[5, 6, 2]] * 16
    )


def test_keys_can_be_chosen_and_ordered():
    buffer = TrajectoryBuffer(10, observation_keys=["z", "a"])
    buffer.add_episode({"a": [1, 2], "mission": ["go", "go"], "z": [3, 4]}, [0], [0])
    assert buffer.sample(1, 1, normalize=False).observations.tolist() == [[[3, 1]]]


def test_tensors_and_strided_arrays_are_taken_by_value():
    observations = np.arange(12.0).reshape(3, 4).T
    buffer = TrajectoryBuffer(10)
    buffer.add_episode(observations, torch.ones(3, 2), np.arange(6, dtype=">f4")[::2])
    assert_equal(tuple(buffer.episode(0)), (observations, np.ones((3, 2)), [0, 2, 4], False))


def with_value(shape, index, value):
    array = np.zeros(shape)
    array[index] = value
    return array


GOOD = {"observations": np.zeros((4, 2)), "actions": [0, 1, 0], "rewards": [1, 2, 3]}
REFUSED = [
    (
        {"observations": with_value((4, 2), (1, 1), np.nan)},
        "observations of episode 1: step 1 has a NaN in column 1",
    ),
    (
        {"observations": with_value((4, 2), 3, np.inf)},
        "observations of episode 1: the final one has an infinite",
    ),
    (
        {"observations": with_value((4, 2), 0, 1e300)},
        "observations of episode 1: step 0 .* too large",
    ),
    (
        {"observations": np.zeros((5, 2))},
        "observations of episode 1 has 5 rows, but 3 rewards need 3 or 4",
    ),
    ({"observations": np.zeros((4, 3))}, r"observations of episode 1 has rows of shape \(3,\)"),
    ({"observations": [[0, 0], [0], [0, 0]]}, "observations of episode 1 has rows of different"),
    (
        {"observations": {"a": np.zeros((4, 2))}},
        r"has the keys \['a'\], but the buffer holds arrays",
    ),
    ({"observations": np.zeros((4, 2), complex)}, "must hold real numbers"),
    ({"actions": [0, 1]}, "actions of episode 1 has 2 rows, but rewards has 3"),
    ({"actions": [0, 0.5, 1]}, "actions of episode 1: step 1 has a discrete action"),
    ({"actions": [0, 1, -(10**6)]}, "actions of episode 1: step 2 has a discrete action"),
    ({"actions": [2**32, 0, 0]}, "actions of episode 1: step 0 has a discrete action"),
    ({"actions": np.zeros((3, 2))}, r"actions of episode 1 has rows of shape \(2,\)"),
    ({"rewards": [1, np.nan, 3]}, "rewards of episode 1: step 1 has a NaN"),
    ({"rewards": [1, 3e38, 3e38]}, "rewards of episode 1: step 1 .* too large"),
    ({"rewards": np.zeros((3, 2))}, "rewards of episode 1 must have one value a row"),
    ({"rewards": [1, None, 3]}, "rewards of episode 1 must hold real numbers"),
    ({"rewards": []}, "episode 1 has no steps"),
    ({"terminated": [False, False, True]}, "terminated must be one flag for the episode"),
    (
        {"observations": np.zeros((5, 2)), "actions": [0] * 5, "rewards": [0] * 5},
        "episode 1 has 5 steps, but the capacity is 4",
    ),
]


@pytest.mark.parametrize(("change", "message"), REFUSED)
def test_a_refused_episode_changes_nothing(change, message, tmp_path):
    buffer = TrajectoryBuffer(4)  # so full that an accepted episode would evict
    buffer.add_episode(**GOOD)
    buffer.save(tmp_path / "before")
    with pytest.raises(ValueError, match=message):
        buffer.add_episode(**GOOD | change)
    buffer.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_a_refused_first_episode_does_not_fix_the_layout():
    buffer = TrajectoryBuffer(4)
    with pytest.raises(ValueError, match="NaN"):
        buffer.add_episode(np.full((2, 9), np.nan), [[0.5]], [0])
    buffer.add_episode(**GOOD)
    assert buffer.layout.observation_shape == (2,)


STEP = {
    "observations": [[1.0], [2.0]],
    "actions": [[0.5], [0.5]],
    "rewards": [1, 1],
    "terminated": [True, False],
    "truncated": [False, True],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [1, np.nan]}, "rewards of environment 1: step 0 has a NaN"),
        ({"actions": [[0], [np.inf]]}, "actions of environment 1: step 0 has an infinite"),
        ({"observations": [[0], [np.nan]]}, "observations of environment 1 has a NaN"),
        ({"env_ids": [0, 0]}, "env_ids holds 0 more than once"),
        ({"env_ids": [0, -1]}, "env_ids holds -1"),
        ({"env_ids": [0.0, 1.0]}, "env_ids must hold integers"),
        ({"env_ids": [0, 7]}, "environment 7 has no open episode.*start_episodes"),
        ({"truncated": [False]}, "truncated has 1 rows, but observations has 2"),
        ({"terminated": [0, 0.5]}, "terminated must be 0 or 1"),
    ],
)
def test_a_refused_step_changes_no_environment(change, message):
    buffer = TrajectoryBuffer(10)
    buffer.add_episode([[0.0]], [[0.5]], [0])
    buffer.start_episodes([[0.0], [0.0]])
    with pytest.raises(ValueError, match=message):
        buffer.add_steps(**STEP | change)
    buffer.add_steps(**STEP)
    assert_equal(tuple(buffer.episodes), ([1, 1, 1], [0, 1, 1], [False, True, False]))


def test_an_open_episode_cannot_outgrow_the_capacity():
    buffer, step = TrajectoryBuffer(2), ([[0.0]], [0], [1], [False], [False])
    buffer.start_episodes([[0.0]])
    buffer.add_steps(*step)
    buffer.add_steps(*step)
    with pytest.raises(ValueError, match="longer than the capacity of 2"):
        buffer.add_steps(*step)
    buffer.end_episodes()
    assert buffer.episodes.returns.tolist() == [2]


def test_a_reset_is_copied_before_the_environment_reuses_its_array():
    buffer, observations = TrajectoryBuffer(10), np.zeros((1, 1), np.float32)
    buffer.start_episodes(observations)
    observations += 1
    buffer.add_steps(observations, [0], [0], [True], [False])
    assert buffer.episode(0).observations.tolist() == [[0], [1]]


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"capacity": 2**40},
        {"capacity": 2.5},
        {"discount": 1.5},
        {"seed": -1},
        {"max_episodes": 0},
        {"frame_stack": 0},
    ],
    ids=str,
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        TrajectoryBuffer(**{"capacity": 10} | options)


def test_a_capacity_past_the_limit_is_refused_before_allocating():
    with pytest.raises(ValueError, match="16 TiB"):
        TrajectoryBuffer(2**36).add_episode(np.zeros((1, 1000)), [0], [0])
