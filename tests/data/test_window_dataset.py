"""The buffer as a PyTorch dataset, and sampling from some of its episodes."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fastdt import TrajectoryBuffer
from fastdt.data import Hindsight


def numbered(lengths=(9, 3, 1, 7, 4), capacity=16, **options):
    """Each observation is its episode and its step. The first episode has left the ring."""
    data = TrajectoryBuffer(capacity, **options)
    for number, length in enumerate(lengths):
        observations = np.stack([np.full(length, float(number)), np.arange(length)], 1)
        data.add_episode(observations, np.zeros((length, 1)), np.ones(length))
    return data


STEPS = [[number, step] for number, n in enumerate((0, 3, 1, 7, 4)) for step in range(n)]


def test_an_item_is_the_window_at_its_step():
    starts, ends = (numbered().dataset(3, anchor=x, normalize=False) for x in ("start", "end"))
    assert [item.observations[-1].tolist() for item in ends] == STEPS
    assert [item.observations[item.mask][0].tolist() for item in starts] == STEPS
    assert starts[-2].returns_to_go.tolist() == [0, 2, 1]
    with pytest.raises(IndexError, match="no step 15 among 15"):
        starts[15]
    with pytest.raises(ValueError, match="anchor must be"):
        numbered().dataset(3, anchor="middle")


@pytest.mark.parametrize("method", [None, *multiprocessing.get_all_start_methods()])
def test_an_epoch_has_every_step_once(method):
    workers = {"num_workers": 2, "multiprocessing_context": method} if method else {}
    dataset = numbered().dataset(2, anchor="end", normalize=False)
    batches = list(DataLoader(dataset, batch_size=4, shuffle=True, **workers))
    assert batches[0].mask.shape == (4, 2) and batches[0].timesteps.dtype == torch.int64
    assert sorted(torch.cat([x.observations[:, -1] for x in batches]).tolist()) == STEPS


@pytest.mark.parametrize(("weighting", "share"), [("length", 0.7), ("uniform", 0.5)])
def test_sampling_from_some_episodes(weighting, share):
    options = {"episodes": [2, 0], "weighting": weighting, "normalize": False}
    drawn = numbered().sample(4000, 1, seed=0, **options).observations[:, 0]
    assert np.unique(drawn, axis=0).tolist() == [x for x in STEPS if x[0] in (1, 3)]
    assert (drawn[:, 0] == 3).mean() == pytest.approx(share, abs=0.03)
    one, other = numbered(seed=1), numbered(seed=1)
    first, second, again = (x.sample(50, 1, **options).observations for x in (one, one, other))
    assert (first == again).all() and (first != second).any()
    for episodes, error in [([4], IndexError), ([], ValueError), ([0.5], ValueError)]:
        with pytest.raises(error, match="episode"):
            one.sample(1, 1, episodes=episodes)


def test_relabelling_never_leaves_the_chosen_episodes():
    """These have no final observation, so their last steps have no outcome."""
    hindsight = Hindsight(probability=1, tolerance=0, achieved=slice(0, 1), desired=slice(1, 2))
    windows = numbered().sample(
        200, 2, episodes=[0, 1], hindsight=hindsight, normalize=False, seed=0
    )
    assert set(windows.observations[windows.mask][:, 0]) == {1, 2}


def test_a_saved_buffer_does_not_repeat_batches_from_some_episodes(tmp_path):
    buffer = numbered(seed=1)
    first = buffer.sample(50, 1, episodes=[2, 3]).timesteps
    buffer.save(tmp_path / "saved")
    loaded = TrajectoryBuffer.load(tmp_path / "saved")
    assert (loaded.sample(50, 1, episodes=[2, 3]).timesteps != first).any()
