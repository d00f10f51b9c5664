"""A buffer's windows by index, for PyTorch's `DataLoader`."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastdt.data.arrays import Array
from fastdt.data.batches import Weighting, Windows

if TYPE_CHECKING:
    from fastdt.data.buffer import TrajectoryBuffer


class WindowDataset:
    """A map-style dataset. Item i is the window at the buffer's step i, counted from the oldest."""

    def __init__(self, buffer: "TrajectoryBuffer", options: tuple[Any, ...]) -> None:
        self._buffer, self._options = buffer, options

    def __len__(self) -> int:
        return self._buffer.n_steps

    def __getitem__(self, index: int) -> Windows:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Windows]:
        """A `DataLoader` fetches a whole batch with this."""
        return list(map(Windows._make, zip(*self.batch(indices), strict=True)))

    def batch(self, indices: ArrayLike) -> Windows:
        """These items in one batch, as `TrajectoryBuffer.sample` would give them."""
        steps = _checked_indices("step", indices, len(self))
        store = self._buffer._require_store()
        return store.sample((Windows, len(steps), *self._options), None, None, steps)


def draw_steps(
    lengths: Array, episodes: ArrayLike, count: int, weighting: Weighting, seed: int
) -> Array:
    """Draws steps from only these episodes, among all those of `lengths`."""
    chosen, rng = _checked_indices("episode", episodes, len(lengths)), np.random.default_rng(seed)
    own = lengths[chosen]
    drawn = rng.choice(chosen, count, p=own / own.sum() if weighting == "length" else None)
    return lengths.cumsum()[drawn] - 1 - rng.integers(lengths[drawn])


def _checked_indices(kind: str, given: ArrayLike, count: int) -> Array:
    indices = np.asarray(given)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not len(indices):
        raise ValueError(f"{kind}s must be a list of one or more indices")
    if len(outside := indices[(indices < -count) | (indices >= count)]):
        raise IndexError(f"there is no {kind} {outside[0]} among {count}")
    return indices.astype(np.int64) % count
