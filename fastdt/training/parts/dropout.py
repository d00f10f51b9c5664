"""Dropout whose masks cost little on a CPU, where PyTorch's own take a third of an update."""

import threading

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

_LEVELS = 2**16  # The noise has this many values, so a rate is rounded to a multiple of 2**-16.


class _Generator(threading.local):
    """Each thread has its own generator, so that training on several threads is repeatable."""

    def __init__(self) -> None:
        self.bits = np.random.SFC64()


_generator = _Generator()


def seed_dropout(seed: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        _generator.bits = np.random.SFC64(seed)


def draw_noise(size: int) -> NDArray[np.int16]:
    return _generator.bits.random_raw(-(-size // 4)).view(np.int16)[:size]


def last_dropped(rate: float) -> int:
    """A value is kept if its noise is above this."""
    return min(max(round(rate * _LEVELS), 1), _LEVELS - 1) - _LEVELS // 2 - 1


def mask_of(noise: NDArray[np.int16], like: Tensor, rate: float) -> Tensor:
    """Each value is 0 with probability `rate`, and otherwise 1 / (1 - rate)."""
    last = last_dropped(rate)
    kept = torch.from_numpy(noise).clamp(last, last + 1).sub_(last)  # far faster than a comparison
    return kept.view(like.shape).to(like.dtype).mul_(1 / (1 - rate))


def _mask(like: Tensor, rate: float) -> Tensor:
    return mask_of(draw_noise(like.numel()), like, rate)


def dropped(x: Tensor, rate: float) -> Tensor:
    if rate == 0 or not x.is_cpu:
        return functional.dropout(x, rate)
    return x * _mask(x, rate)


class QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropped(input, self.p if self.training else 0.0)


def add_dropped(x: Tensor, branch: Tensor, rate: float) -> Tensor:
    """x + dropout(branch)"""
    if rate == 0 or not x.is_cpu:
        return x + functional.dropout(branch, rate)
    return torch.addcmul(x, branch, _mask(branch, rate))
