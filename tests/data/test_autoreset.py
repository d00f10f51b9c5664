"""`add_steps` with resets in the call after an episode's end, and in the call that ends it."""

import numpy as np
import pytest

from fastdt.data import TrajectoryBuffer
from tests.data.recordings import assert_holds, play_all


def stream(episodes, resets, buffer=None, **options):
    """Sparse rewards, so that a step after a reset looks like the reset's own row."""
    buffer = buffer or TrajectoryBuffer(10_000)
    buffer.start_episodes(episodes[0].observations[:1])
    for episode, following in zip(episodes, [*episodes[1:], episodes[0]], strict=True):
        episode.rewards[:-1] = 0
        for step, (action, reward) in enumerate(zip(episode.actions, episode.rewards, strict=True)):
            ends = step == len(episode.rewards) - 1
            is_reset = ends and resets == "same_step"
            observation = following.observations[0] if is_reset else episode.observations[step + 1]
            flags = [ends and episode.terminated], [ends and not episode.terminated]
            buffer.add_steps([observation], [action], [reward], *flags, **options)
        if resets == "next_step":
            buffer.add_steps(following.observations[:1], [action], [0], [0], [0], **options)
    return buffer


@pytest.mark.parametrize("resets", ["same_step", "next_step"])
def test_either_kind_of_reset_keeps_every_step(resets):
    episodes = play_all([12, 1, 20, 15], limit=20)
    buffer = stream(episodes, resets, autoreset=resets)
    assert_holds(buffer, episodes)
    assert len(buffer.episode(0).observations) == 12 + (resets == "next_step")


@pytest.mark.parametrize("kind", ["smooth", "grid"])
def test_same_step_resets_are_not_taken_for_the_default(kind):
    with pytest.raises(ValueError, match="autoreset='same_step'"):
        stream(play_all([12, 14, 20, 15, 13], 20, kind), "same_step")


@pytest.mark.parametrize("kind", ["smooth", "noise", "grid"])
def test_next_step_resets_need_no_argument(kind):
    for seed in range(10):
        episodes = play_all(np.random.default_rng(seed).integers(1, 21, 12), 20, kind, seed)
        assert_holds(stream(episodes, "next_step"), episodes)


def test_a_same_step_reset_begins_a_new_stack_of_frames():
    frames = np.random.default_rng(0).integers(256, size=(2, 6, 3, 3), dtype=np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=1), -1, 2)
    episodes = [
        episode._replace(observations=own)
        for episode, own in zip(play_all([2, 2], None), stacks, strict=True)
    ]
    buffer = TrajectoryBuffer(10, frame_stack=4)
    assert_holds(stream(episodes, "same_step", buffer, autoreset="same_step"), episodes)


def test_mistakes_are_named():
    row = [[0.0]], [0], [0], [False], [False]
    with pytest.raises(ValueError, match="autoreset must be one of 'next_step', 'same_step'"):
        TrajectoryBuffer(10).add_steps(*row, autoreset="same")
    with pytest.raises(ValueError, match="first observation to start_episodes"):
        TrajectoryBuffer(10).add_steps(*row, autoreset="same_step")
