"""Sampling and adding, beside the other libraries in the same run."""

from functools import partial

import numpy as np
import pytest

from benchmarks.harness import BUFFER, in_subprocess, median_seconds
from benchmarks.peers import d3rlpy, samplers
from benchmarks.speed.common import require
from benchmarks.workloads import BATCH, CONTEXT, MILLION, atari_episode, d4rl_arrays
from fastdt.data import Hindsight, TrajectoryBuffer


def test_windows_beside_peers(benchmark, compare):
    require("torchrl")
    arrays = d4rl_arrays(MILLION)
    sample = partial(TrajectoryBuffer.load(arrays).sample, BATCH, CONTEXT)
    peers = samplers.torchrl_slices(arrays)
    ours = {"fastdt": sample, "fastdt, into the caller's arrays": partial(sample, out=sample())}
    floor = {"bare NumPy gather": samplers.numpy_gather(arrays)}
    seconds = median_seconds(ours | peers | floor, BUFFER)
    if d3rlpy.PYTHON:
        seconds["d3rlpy"] = in_subprocess(d3rlpy.PYTHON, d3rlpy.time_sampling, MILLION)
    targets = dict.fromkeys(seconds.keys() - ours.keys() - floor.keys(), 15)
    benchmark(sample)
    compare("64 windows of 20 from 1M steps", seconds, targets)


@pytest.mark.parametrize("length", [1000, 50])
def test_windows_at_any_size(benchmark, compare, tmp_path, length):
    buffers = {
        f"{name} steps": TrajectoryBuffer.load(d4rl_arrays(steps, length))
        for name, steps in {"1k": 1000, "1M": MILLION, "10M": 10 * MILLION}.items()
    }
    oversized = TrajectoryBuffer.load(d4rl_arrays(MILLION, length), capacity=1000 * MILLION)
    buffers["10M steps"].save(tmp_path / "saved")
    mapped = TrajectoryBuffer.load(tmp_path / "saved", memory_map=True)
    (tmp_path / "saved").unlink()
    mapped.sample(500_000, CONTEXT)  # maps the pages, as the first minutes of training do
    buffers |= {"1M steps, room for 1,000M": oversized, "10M steps, memory-mapped": mapped}
    calls = {name: partial(buffer.sample, BATCH, CONTEXT) for name, buffer in buffers.items()}
    seconds = median_seconds(calls, BUFFER)
    ratio = seconds["10M steps"] / seconds["1M steps"]
    benchmark(calls["10M steps"])
    title = f"episodes of {length}: 10M steps take {ratio:.2f}x the time of 1M (target 2x at most)"
    compare(title, seconds)
    assert ratio <= 2
    assert seconds["1M steps, room for 1,000M"] <= 2 * seconds["1M steps"]


@pytest.mark.parametrize("steps", [10_000, MILLION])
def test_goal_relabelling(benchmark, compare, steps):
    require("stable_baselines3")
    rng, length = np.random.default_rng(0), 50  # the shapes of FetchPush
    sizes = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
    observations = {
        k: rng.random((steps // length, length + 1, n), np.float32) for k, n in sizes.items()
    }
    actions = rng.random((steps // length, length, 4), np.float32)
    buffer = TrajectoryBuffer(steps)
    for i, episode_actions in enumerate(actions):
        buffer.add_episode(
            {k: v[i] for k, v in observations.items()}, episode_actions, [-1] * length
        )

    built_in, custom = Hindsight(tolerance=0.05), Hindsight(reward=samplers.goal_reward)
    calls = {
        "fastdt": partial(buffer.sample_transitions, 256, hindsight=built_in),
        "fastdt, reward function in Python": partial(
            buffer.sample_transitions, 256, hindsight=custom
        ),
        "fastdt, 64 windows of 20": partial(buffer.sample, BATCH, CONTEXT, hindsight=built_in),
        "  not relabelled": partial(buffer.sample, BATCH, CONTEXT),
        "HerReplayBuffer": samplers.stable_baselines_her(observations, actions, 256),
    }
    seconds = median_seconds(calls, BUFFER)
    benchmark(calls["fastdt"])
    compare(f"256 relabelled steps from {steps:,}", seconds, {"HerReplayBuffer": 10})


def test_camera_windows(benchmark, compare):
    camera, buffer = np.ones((201, 96, 96, 3), np.uint8), TrajectoryBuffer(4000)
    for _ in range(20):
        observations = {"front": camera, "joints": np.ones((201, 14)), "wrist": camera}
        buffer.add_episode(observations, np.full((200, 7), 0.5))
    out = buffer.sample(16, 10)
    source = np.ones(out.observations.shape, np.uint8)
    calls = {
        "fastdt": partial(buffer.sample, 16, 10, anchor="full", out=out),
        "  np.copyto from uint8": partial(np.copyto, out.observations, source),
    }
    compare("16 windows of 10, with two cameras and joints", median_seconds(calls, BUFFER))
    benchmark(calls["fastdt"])


def test_atari_windows(benchmark, compare):
    buffer, episode = TrajectoryBuffer(100_000), atari_episode(1000)
    for _ in range(100):
        buffer.add_episode(*episode)
    sample = partial(buffer.sample, 128, 30)
    raw, floats = sample(normalize=False), sample()
    source = raw.observations.copy()
    calls = {
        "uint8": partial(sample, normalize=False),
        "uint8, into the caller's arrays": partial(sample, normalize=False, out=raw),
        "  np.copyto of that batch": partial(np.copyto, raw.observations, source),
        "float32, into the caller's arrays": partial(sample, out=floats),
        "  np.copyto from uint8": partial(np.copyto, floats.observations, source),
        "adding an episode of 1,000 steps": partial(buffer.add_episode, *episode),
    }
    compare("128 Atari windows of 30", median_seconds(calls, BUFFER))
    benchmark(calls["uint8"])


def test_adding(benchmark, compare):
    arrays, buffer = d4rl_arrays(1000), TrajectoryBuffer(MILLION)
    columns = [arrays[name] for name in ("observations", "actions", "rewards")]

    def stepping(n_envs):
        own, resets = TrajectoryBuffer(MILLION), columns[0][:n_envs].astype(float)
        step = resets, columns[1][:n_envs], columns[2][:n_envs], *np.zeros((2, n_envs), bool)

        def play():
            own.start_episodes(resets)
            for _ in range(100):
                own.add_steps(*step)

        return play

    calls = {
        "an episode of 1,000 steps": partial(buffer.add_episode, *columns),
        "an episode of 10 steps": partial(buffer.add_episode, *(c[:10] for c in columns)),
        **{f"100 steps of {n:,} environments": stepping(n) for n in (1, 32, 1000)},
    }
    compare("adding", median_seconds(calls, BUFFER))
    benchmark(calls["an episode of 1,000 steps"])
