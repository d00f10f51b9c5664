"""Discrete values in PyTorch, each with its own number of choices."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastdt.spec import Space


class Choices(NamedTuple):
    """A model reads the values one-hot, side by side, and gives logits in the same columns."""

    counts: Sequence[int]
    starts: Sequence[int]

    @classmethod
    def of(cls, space: Space) -> Self:
        return cls(space.all_choices, space.all_starts)

    def one_hot(self, values: Tensor) -> Tensor:
        """[..., n values] -> [..., n choices], as booleans. A value out of range sets none."""
        ranges = zip(values.split(1, -1), self.starts, self.counts, strict=True)
        return torch.cat([x == torch.arange(a, a + n, device=x.device) for x, a, n in ranges], -1)

    def best(self, scores: Tensor) -> Tensor:
        """[..., n choices] -> [..., n values]"""
        parts = zip(scores.split(list(self.counts), -1), self.starts, strict=True)
        return torch.stack([part.argmax(-1) + start for part, start in parts], -1)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """[..., n choices] -> the same, normalised within each value's choices."""
        return torch.cat([part.log_softmax(-1) for part in logits.split(list(self.counts), -1)], -1)
