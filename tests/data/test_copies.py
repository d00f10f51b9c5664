"""Copies and pickles of a buffer, checked by continuing them beside the original."""

import copy
import multiprocessing
import pickle

import cloudpickle
import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

from fastdt import Policy, TrajectoryBuffer
from fastdt.data.environment import Environment
from tests.data.in_workers import HOPPER, continued, mid_episode, play


def through_queue(buffer):
    queue = multiprocessing.get_context("spawn").Queue()
    queue.put(buffer)
    return queue.get(timeout=60)


COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda buffer: pickle.loads(pickle.dumps(buffer)),
    "protocol 2": lambda buffer: pickle.loads(pickle.dumps(buffer, 2)),
    "cloudpickle": lambda buffer: cloudpickle.loads(cloudpickle.dumps(buffer)),
}
copiers = pytest.mark.parametrize("duplicate", COPIERS.values(), ids=COPIERS)


@pytest.mark.parametrize("duplicate", [*COPIERS.values(), through_queue], ids=[*COPIERS, "queue"])
@pytest.mark.parametrize("kind", ["vectors", "dicts", "images"])
@pytest.mark.parametrize("n_steps", [0, 1, 25, 150])  # By the last, episodes have been dropped.
def test_a_copy_goes_on_as_the_original_does(duplicate, kind, n_steps):
    buffer, rest = mid_episode(n_steps, kind, discount=0.9)
    other = duplicate(buffer)
    np.testing.assert_equal(continued(other, rest), continued(buffer, rest))


@pytest.mark.parametrize("duplicate", [*COPIERS.values(), through_queue], ids=[*COPIERS, "queue"])
def test_a_copy_has_the_latest_settings(duplicate):
    buffer, rest = mid_episode(25)
    buffer._store.environment = Environment(env_id="Hopper-v4")
    for change in (
        lambda: buffer.freeze_normalization(1, 2, 3),
        lambda: buffer.relabel_returns(discount=0.5, delayed_rewards=True),
    ):
        duplicate(buffer)
        change()
        other = duplicate(buffer)
        assert other.environment == buffer.environment
        np.testing.assert_equal(continued(other, rest), continued(copy.copy(buffer), rest))
        np.testing.assert_equal(other.normalization, ([1] * 3, [2] * 3, 3))
    assert (other.discount, other.delayed_rewards) == (0.5, True)


@copiers
@pytest.mark.parametrize("seed", [None, 7])
def test_only_a_seeded_copy_draws_what_the_original_would(duplicate, seed):
    buffer, _ = mid_episode(150, seed=seed)
    buffer.sample(1, 1)
    theirs, ours = duplicate(buffer).sample(64, 2), buffer.sample(64, 2)
    assert np.array_equal(theirs.observations, ours.observations) == (seed is not None)


@copiers
def test_a_copy_still_detects_same_step_resets(duplicate):
    buffer, step = TrajectoryBuffer(100), ([[0.0]], [0.0], [False], [False])
    buffer.start_episodes([[0.0]])
    for position in range(1, 20):
        buffer.add_steps([[position]], *step)
    buffer.add_steps([[0.0]], [[0.0]], [0.0], [True], [False])
    with pytest.raises(ValueError, match="seems to have been reset"):
        duplicate(buffer).add_steps([[1.0]], *step)


@copiers
def test_a_copy_does_not_depend_on_a_mapped_file(duplicate, tmp_path):
    buffer, _ = mid_episode(150)
    buffer.save(path := tmp_path / "data")
    other = duplicate(TrajectoryBuffer.load(path, memory_map=True))
    path.write_bytes(b"")
    np.testing.assert_equal(other.sample(16, 4, seed=1), buffer.sample(16, 4, seed=1))


def test_a_state_of_other_sizes_is_refused():
    state = mid_episode(25)[0]._store.state()
    statistics, [(env_id, frames, *others), *_], evidence = state.core
    damaged = statistics, [(env_id, frames[:-4], *others)], evidence
    with pytest.raises(ValueError, match="an open episode's frames"):
        mid_episode(1)[0]._store.restore(state._replace(core=damaged))


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_pools_workers_get_the_open_episodes(method):
    buffer, rest = mid_episode(25)
    with multiprocessing.get_context(method).Pool(1) as pool:
        theirs = pool.apply(continued, (buffer, rest))
    np.testing.assert_equal(theirs, continued(buffer, rest))


class Continuing(IterableDataset):
    def __init__(self, *held):
        self.held = held

    def __iter__(self):
        policy, observations, buffer, rest = self.held
        yield buffer.sample(16, 1).rewards, play(policy, observations), continued(buffer, rest)


def test_a_data_loaders_workers_go_on_mid_episode():
    policy, observations = Policy.load(HOPPER), np.random.default_rng().normal(0, 0.1, (30, 11))
    play(policy, observations)
    dataset = Continuing(policy, observations, *mid_episode(25, seed=7))
    options = {"num_workers": 2, "multiprocessing_context": "forkserver", "collate_fn": tuple}
    results = [*DataLoader(dataset, batch_size=None, **options), *dataset]
    assert len({batch.tobytes() for batch, *_ in results}) == 3
    for _, *theirs in results[:2]:
        np.testing.assert_equal(theirs, results[2][1:])
