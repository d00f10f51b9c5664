"""What `accelerate` needs to know about a codebase."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fastdt._engine import array_of
from fastdt.checkpoint import Checkpoint
from fastdt.interop.accelerate.windows import Array, DeclinedError, WindowRunner
from fastdt.interop.foreign import import_state_dict

INDICES = (torch.int64, torch.int32)

# A live model takes inputs in its own units, and its caller chooses how many steps it sees.
MODEL_UNITS = {"state_mean": 0.0, "state_std": 1.0, "return_scale": 1.0}
USUAL_CONTEXT = 20


def imported(model: nn.Module, codebase: str, **facts: Any) -> Checkpoint:
    return import_state_dict(model.state_dict(), codebase=codebase, **MODEL_UNITS, **facts)


def one_hot(choices: Array, n_actions: int) -> Array:
    matches = choices[..., None] == np.arange(n_actions)
    if np.count_nonzero(matches) != choices.size:
        raise DeclinedError
    return matches


def array(tensor: Any, dtypes: Container[torch.dtype] | None = None) -> Array:
    """A view of an argument, if that is a plain CPU tensor."""
    if type(tensor) is Tensor and (dtypes is None or tensor.dtype in dtypes):
        try:
            if (view := array_of(to_dlpack(tensor))) is not None:
                return view
        except (RuntimeError, BufferError):  # it is sparse, or inside vmap
            pass
    raise DeclinedError


def floats(tensor: Any) -> Array:
    """For an argument that goes straight into a layer, which takes no other type."""
    return array(tensor, (torch.float32,))


class Sample(NamedTuple):
    """Random windows, in the model's units."""

    states: Tensor  # [B, T, *state_shape]
    actions: Tensor  # [B, T, n_actions], or [B, T, 1] choices
    rewards: Tensor  # [B, T, 1]
    returns_to_go: Tensor  # [B, T, 1]
    timesteps: Tensor  # [B, T]

    def left_padded(self) -> tuple[Tensor, float]:
        """A mask that is 0 on the first half of the steps, and the exact share of those."""
        n_steps = self.timesteps.shape[1]
        mask = (torch.arange(n_steps) >= n_steps // 2).expand_as(self.timesteps)
        return mask.long(), n_steps // 2 / n_steps


class Probe(NamedTuple):
    """A call on which the adapter must agree with the model's own code."""

    method: str
    arguments: dict[str, Any]
    padded: float = 0  # the leading share of each returned sequence that means nothing


class Adapter(ABC):
    """Stands in for `methods` of a model, with its weights and settings as they are now.

    Each such method has the original's parameters, and raises DeclinedError for what it leaves to
    the original.
    """

    codebase: ClassVar[str]
    layers: ClassVar[frozenset[str]]  # the children that its model is known by
    methods: ClassVar[tuple[str, ...]] = ("forward",)
    runner: WindowRunner
    padded_steps = 0  # the original pads windows to this length, if that is more than fastdt's

    @abstractmethod
    def __init__(self, model: Any) -> None:
        """Raises a ValueError that names whatever fastdt cannot reproduce."""

    @abstractmethod
    def probes(self, sample: Sample) -> Iterator[Probe]: ...

    @classmethod
    def recognises(cls, model: Any) -> bool:
        return isinstance(model, nn.Module) and model._modules.keys() >= cls.layers

    @staticmethod
    def module(model: Any) -> nn.Module:
        """Where the weights are."""
        return model

    @staticmethod
    def settings(model: Any) -> list[object]:
        """Objects besides the module's own whose attributes can change a result."""
        return []
