"""Whole episodes, run through a model a segment at a time on its Transformer-XL memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array, as_parts
from fastdt.models import DecisionTransformer, Memory
from fastdt.training.parts.batches import ToModelUnits

_FEW_STEPS = 16  # Padding to this many steps costs less than a further pass.


class Segment(NamedTuple):
    """The same T timesteps of B episodes."""

    indices: Tensor  # [B, T], into the `RolloutBatch`. Padding repeats an episode's last index.
    has_observation: Tensor  # [B, T], false on padding
    has_action: Tensor  # [B, T], false on padding and on an episode's final observation
    actions: Tensor  # [B, T, n_actions], in model units
    embedded: Tensor  # [B, tokens, D]
    features: Tensor  # [B, T, features], the head's input


class RolloutBatch:
    """A buffer's episodes laid end to end.

    Every observation has an index. An episode's final one has zeros as its action and reward.
    """

    def __init__(self, data: TrajectoryBuffer, units: ToModelUnits, device: torch.device) -> None:
        self._units, self._device = units, device
        self.lengths, _, self.terminated = data.episodes
        self.starts = (self.lengths + 1).cumsum() - (self.lengths + 1)
        episodes = [data.episode(index) for index in range(data.n_episodes)]
        parts = (as_parts("observations", each.observations) for each in episodes)
        self._observations = np.concatenate([data.layout.encode_observations(x) for x in parts])
        self._actions, rewards = (
            np.insert(np.concatenate(column), self.lengths.cumsum(), 0, axis=0)
            for column in ([x.actions for x in episodes], [x.rewards for x in episodes])
        )
        self.rewards: Array = rewards

    def segments(
        self, model: DecisionTransformer, episodes: Array, n_steps: int
    ) -> Iterator[Segment]:
        """Runs the model over these episodes, `n_steps` at a time, with one episode in each row."""
        # Only a time-out's final observation has a value to estimate.
        counts = self.lengths[episodes] + ~self.terminated[episodes]
        # Only episodes of similar lengths run together, so that few steps are padding.
        groups = np.ceil(np.log2(counts.clip(_FEW_STEPS, n_steps)))
        for group in np.unique(groups):
            yield from self._run_together(
                model, episodes[groups == group], counts[groups == group], n_steps
            )

    def _run_together(
        self, model: DecisionTransformer, episodes: Array, counts: Array, n_steps: int
    ) -> Iterator[Segment]:
        memory: Memory | None = None
        for first in range(0, counts.max(), n_steps):
            unfinished = counts > first
            episodes, counts = episodes[unfinished], counts[unfinished]
            if memory is not None:
                memory = Memory._make(part[self._tensor(unfinished)] for part in memory)
            steps = np.arange(first, min(first + n_steps, counts.max()))
            indices = self.starts[episodes, None] + np.minimum(steps, counts[:, None] - 1)
            timesteps = self._tensor(steps).expand(indices.shape)
            zeros = torch.zeros(indices.shape, device=self._device)  # no horizon, and no return
            states = self._units.states(self._tensor(self._observations[indices]), zeros)
            actions = self._units.actions(self._tensor(self._actions[indices]), zeros.shape)
            embedded, _ = model.embed(zeros, states, actions, timesteps)
            features, memory = model.extend(embedded, timesteps[:, 0], memory)
            masks = (self._tensor(steps < x[:, None]) for x in (counts, self.lengths[episodes]))
            yield Segment._make((self._tensor(indices), *masks, actions, embedded, features))

    def _tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self._device)
