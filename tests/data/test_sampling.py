"""Sampling: which rows are drawn, how often, and into whose memory."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from fastdt import Policy, _buffer
from fastdt.data import TrajectoryBuffer, Windows
from fastdt.models.decision_transformer import DecisionTransformer
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, ModelSpec


def add_numbered(buffer, number, steps, reward=1.0):
    """Observation t is [number, t]."""
    observations = np.c_[np.full(steps + 1, number), np.arange(steps + 1)]
    buffer.add_episode(observations, np.ones((steps, 1)), np.full(steps, reward))


def numbered(*lengths, **options):
    buffer = TrajectoryBuffer(**{"capacity": sum(lengths), "seed": 0} | options)
    for number, steps in enumerate(lengths):
        add_numbered(buffer, number, steps)
    return buffer


def assert_consecutive(batch, lengths):
    numbers, steps = np.moveaxis(batch.observations, -1, 0)
    assert_array_equal(numbers, numbers[:, -1:] * batch.mask)
    assert_array_equal(steps, batch.timesteps)
    assert (np.diff(batch.timesteps)[batch.mask[:, :-1]] == 1).all()
    assert_array_equal(batch.returns_to_go, (lengths(numbers) - steps) * batch.mask)


def test_windows_stay_whole_after_many_wraps():
    buffer = TrajectoryBuffer(1000, seed=0)
    for number in range(7):
        add_numbered(buffer, number, 999)
        batch = buffer.sample(20_000, 4, normalize=False)
        assert_consecutive(batch, lambda _: 999)
        assert set(batch.observations[:, -1, 0]) == {number}
        assert (batch.mask.sum(1) == 1).any()  # the last step, as a window's start


@pytest.mark.parametrize(
    ("anchor", "sizes"), [("start", {1, 2, 3}), ("end", {1, 2, 3}), ("full", {3})]
)
def test_padding_is_masked(anchor, sizes):
    assert set(numbered(3).sample(200, 20, anchor=anchor).mask.sum(1)) == sizes


@pytest.mark.parametrize(
    ("weighting", "shares"), [("length", [1 / 5] * 5), ("uniform", [1 / 2] + [1 / 8] * 4)]
)
def test_steps_are_drawn_with_the_stated_probabilities(weighting, shares):
    batch = numbered(1, 4).sample_transitions(100_000, weighting=weighting, normalize=False)
    counts = np.bincount(batch.observations.sum(1).astype(int))
    assert_allclose(counts / 100_000, shares, atol=0.01)  # over 6 standard errors


def test_every_step_of_a_wrapped_ring_is_equally_likely():
    lengths = np.random.default_rng(0).choice([1, 1, 2, 63, 64, 200], 100)
    buffer = numbered(*lengths, capacity=1000)
    steps = buffer.sample_transitions(1_000_000, normalize=False).observations
    _, counts = np.unique(steps @ [1000, 1], return_counts=True)
    assert len(counts) == buffer.n_steps
    assert_allclose(counts, counts.mean(), rtol=0.2)  # 6 standard errors


@pytest.mark.parametrize("shape", [(1,), (7,), (8,), (17,), (600,), (4, 3, 5)])
def test_every_column_gets_its_own_normalization(shape):
    rng, buffer = np.random.default_rng(0), TrajectoryBuffer(150)
    observations = rng.integers(256, size=(100, *shape), dtype=np.uint8)
    if len(shape) == 3:  # stacked frames
        observations = observations[np.arange(100)[:, None] + np.arange(-3, 1), 0]
    for _ in range(2):  # the second one wraps
        buffer.add_episode(observations, np.zeros(100), np.zeros(100))
    mean, std = rng.uniform(1, 100, (2, *shape)).astype(np.float32)
    buffer.freeze_normalization(mean, std)
    batch = buffer.sample(1, 100, anchor="full")
    assert_allclose(batch.observations[0], (observations - mean) / std, rtol=1e-6)


def test_a_window_shows_the_model_what_the_policy_saw():
    rng, rewards = np.random.default_rng(0), [1, 2, 3, 4, 5]
    observations, buffer = rng.normal(3, 2, (5, 4)), TrajectoryBuffer(5, seed=0)
    buffer.add_episode(observations, rng.uniform(-1, 1, (5, 2)), rewards)
    buffer.freeze_normalization(return_scale=10)
    acting = ActingSpec(**buffer.normalization._asdict(), target_return=15)
    checkpoint = untrained(ModelSpec((4,), 2, width=16, context=3), acting)
    policy, executed = Policy(checkpoint), [None, *buffer.episode(0).actions]
    acted = [policy.act(observations[t], [0, *rewards][t], executed=executed[t]) for t in range(5)]

    batch = Windows(*map(torch.from_numpy, buffer.sample(50, 3, anchor="end")))
    model = DecisionTransformer.from_checkpoint(checkpoint)
    raw = model(batch.returns_to_go, batch.observations, batch.actions, batch.timesteps, batch.mask)
    assert_allclose(raw[:, -1].tanh().detach(), np.array(acted)[batch.timesteps[:, -1]], atol=1e-5)


def test_a_seed_fixes_the_batch_wherever_the_episodes_lie():
    wrapped, fresh = TrajectoryBuffer(20), TrajectoryBuffer(500)
    add_numbered(wrapped, 9, 13)
    for buffer in (wrapped, fresh):
        add_numbered(buffer, 0, 12)
        add_numbered(buffer, 1, 7)
    batches = [
        b.sample(50, 4, seed=s, normalize=False) for b, s in [(wrapped, 5), (fresh, 5), (fresh, 6)]
    ]
    assert_equal(batches[0], batches[1])
    assert (batches[1].timesteps != batches[2].timesteps).any()


def test_the_buffers_seed_fixes_a_sequence_of_different_batches():
    def draws(seed):
        buffer = numbered(1000, seed=seed)
        return [buffer.sample(8, 1).timesteps.tolist() for _ in range(2)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(1)[0] != draws(1)[1]
    assert draws(None) != draws(None)


def test_an_unseeded_buffer_never_repeats_its_batches(tmp_path):
    buffer = TrajectoryBuffer(1000)
    buffer.add_episode(*np.ones((3, 1000)))
    buffer.save(tmp_path / "data")
    script = """
import os, sys, fastdt
buffer = fastdt.TrajectoryBuffer.load(sys.argv[1])
if os.fork():
    os.wait()
print(*buffer.sample(8, 1).timesteps.ravel())
"""
    command = [sys.executable, "-c", script, tmp_path / "data"]
    batches = [line for _ in range(2) for line in subprocess.check_output(command).splitlines()]
    assert len(set(batches)) == 4


def test_horizons_are_redrawn_uniformly():
    buffer = numbered(3)
    counts = np.bincount(buffer.sample_transitions(50_000, max_horizon=5).horizons)
    assert_allclose(counts / 50_000, [0] + [0.2] * 5, atol=0.015)
    horizons = buffer.sample(200, 3, anchor="full", max_horizon=2).horizons
    assert set(map(tuple, horizons)) == {(3, 2, 1), (4, 3, 2)}


def test_statistics_survive_a_large_offset_and_a_constant_feature():
    rng = np.random.default_rng(0)
    observations = np.c_[1e6 + rng.normal(size=5000), np.full(5000, 0.1)].astype(np.float32)
    buffer = TrajectoryBuffer(3000)
    for part in np.split(observations, [1, 2500]):
        buffer.add_episode(part, part * [1, -1], np.zeros(len(part)))
    mean, std, _ = buffer.normalization
    assert_allclose(mean, observations.mean(0, dtype=float), rtol=1e-7)
    assert_allclose(std, [observations[:, 0].std(dtype=float), 1], rtol=1e-6)
    assert not buffer.sample(100, 5).observations[..., 1].any()
    actions = observations * [1, -1]
    assert_equal(buffer.action_range, (actions.min(0), actions.max(0)))


def test_frozen_normalization_ignores_later_episodes():
    buffer = numbered(4, capacity=4)
    buffer.freeze_normalization(state_std=2, return_scale=1000)
    add_numbered(buffer, 8, 4, reward=900)
    batch = buffer.sample(1, 4, anchor="full")
    assert_allclose(batch.observations[0, 0], [8 / 2, -1.5 / 2])
    assert_allclose(batch.returns_to_go[0], [3.6, 2.7, 1.8, 0.9], rtol=1e-6)
    assert batch.rewards[0, 0] == 900


@pytest.mark.parametrize(
    "options",
    [{"state_std": 0}, {"state_mean": [1, 2, 3]}, {"state_mean": np.nan}, {"return_scale": -1}],
    ids=str,
)
def test_bad_normalization_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        numbered(4).freeze_normalization(**options)


@pytest.mark.parametrize(
    ("options", "returns"),
    [
        ({}, [10, 20, 30, 40]),
        ({"fraction": 0.29}, [30, 40]),
        ({"fraction": 0.28}, [40]),
        ({"fraction": 0.001}, [40]),
        ({"max_episodes": 3}, [20, 30, 40]),
        ({"capacity": 30}, [30, 40]),
    ],
    ids=str,
)
def test_best_keeps_the_highest_returns_worst_first(options, returns):
    buffer = TrajectoryBuffer(100)
    for number, (steps, total) in enumerate([(9, 30), (50, 10), (20, 40), (21, 20)]):
        add_numbered(buffer, number, steps, total / steps)
    assert_allclose(buffer.best(**options).episodes.returns, returns, rtol=1e-6)
    assert buffer.n_episodes == 4


def test_the_worst_of_the_best_leaves_first():
    buffer = numbered(2, 5, 3, capacity=100)
    buffer.freeze_normalization(return_scale=7)
    best = buffer.best(max_episodes=2)
    add_numbered(best, 3, 1)
    assert best.episodes.lengths.tolist() == [5, 1]
    assert_equal(best.normalization, buffer.normalization)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_batches_go_into_the_callers_memory(convert):
    buffer = numbered(3, 30)
    expected = buffer.sample(16, 5, seed=1)
    out = Windows(*(convert(np.ones_like(array)) for array in expected))
    assert buffer.sample(16, 5, seed=1, out=out) is out
    assert_equal([np.asarray(array) for array in out], list(expected))


def test_torch_takes_a_batch_without_a_copy():
    for array in numbered(9).sample(4, 5):
        assert torch.from_numpy(array).data_ptr() == array.ctypes.data


@pytest.mark.parametrize(
    "rewards",
    [
        np.zeros((4, 6), np.float32),
        np.zeros((4, 5)),
        np.zeros((5, 4), np.float32).T,
        np.frombuffer(bytes(80), np.float32).reshape(4, 5),
        np.frombuffer(bytearray(81), np.float32, offset=1).reshape(4, 5),
        [[0.0] * 5] * 4,
    ],
    ids=["shape", "type", "transposed", "read-only", "misaligned", "list"],
)
def test_unsuitable_output_is_refused(rewards):
    buffer = numbered(9)
    with pytest.raises((ValueError, TypeError), match=r"out\.rewards must be"):
        buffer.sample(4, 5, out=buffer.sample(4, 5)._replace(rewards=rewards))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2**62},
        {"batch_size": 4.5},
        {"context": -1},
        {"weighting": "return"},
        {"anchor": "middle"},
        {"padding": None},
        {"max_horizon": 0},
        {"seed": -1},
    ],
    ids=str,
)
def test_bad_requests_are_named(options):
    buffer = numbered(9)
    buffer.sample(4, 5)
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        buffer.sample(**{"batch_size": 4, "context": 5} | options)


def test_nothing_to_sample_is_an_error():
    buffer = TrajectoryBuffer(10)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1, 1)
    buffer.add_steps([[0.0]], [0], [0], [False], [False])
    with pytest.raises(ValueError, match="no finished episode"):
        buffer.sample(1, 1)
    buffer.add_episode([[0.0]], [0], [0])
    with pytest.raises(ValueError, match="known next observation"):
        buffer.sample_transitions(1)


@pytest.mark.parametrize("kind", [_buffer.Buffer, _buffer.Layout, _buffer.Request])
def test_the_cores_objects_cannot_exist_unconstructed(kind):
    for new in (kind.__new__, kind.__base__.__new__, object.__new__):
        with pytest.raises(TypeError):
            new(kind)


def test_sampling_and_saving_while_another_thread_adds(tmp_path):
    def length(number):
        return 1 + number * 7 % 40

    buffer, done = numbered(1, capacity=100), threading.Event()

    def add():
        try:
            for number in range(1, 3000):
                add_numbered(buffer, number, length(number))
        finally:
            done.set()

    def read(source):
        while True:
            assert_consecutive(source().sample(256, 8, normalize=False), length)
            if done.is_set():
                return

    def saved():
        buffer.save(tmp_path / "live")
        return TrajectoryBuffer.load(tmp_path / "live")

    with ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(add), pool.submit(read, lambda: buffer), pool.submit(read, saved)]:
            job.result()


def test_sampling_releases_the_gil():
    buffer, progress = numbered(1000), []
    out = buffer.sample(2000, 100)
    go = threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), progress.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that only a voluntary release lets the other thread run
    try:
        other.start()
        go.set()
        for _ in range(1000):
            if not progress:
                buffer.sample(2000, 100, out=out)
        assert progress
    finally:
        sys.setswitchinterval(interval)
        other.join()
