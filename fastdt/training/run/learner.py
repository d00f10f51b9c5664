"""What a run gives a method, and what it needs from it."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fastdt._util.plain_data import PlainData
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.episodes import Episode
from fastdt.training.parts.config import RunConfig
from fastdt.training.run.processes import Processes
from fastdt.training.run.record import DataRecord


class Learner(Protocol):
    """An update depends only on the saved state, the seed and the step, so resuming is exact."""

    def update(self, step: int) -> dict[str, float]:
        """Makes the update that follows `step` others. Its metrics include "loss"."""

    def probe(self, step: int) -> float:
        """The loss that this update would start from. It changes nothing."""

    def checkpoint(self) -> Checkpoint:
        """The policy as it is now."""

    def tensors(self) -> dict[str, Tensor]:
        """Whatever else resuming needs, such as the optimiser's state."""

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes back what `tensors` gave."""

    def validate(self) -> float | None:
        """The loss on the held-out episodes, if there are any. It changes nothing."""
        return None

    def note_best(self) -> None:
        """Says that the policy as it is now is the best so far."""
        return None

    def progress(self) -> dict[str, float]:
        """Counters to add to every line of metrics."""
        return {}


@dataclass(frozen=True)
class Position(PlainData):
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0
    first_loss: float | None = None
    best_return: float | None = None
    metrics_bytes: int = 0
    best_validation_loss: float | None = None
    best_step: int | None = None

    @property
    def has_best(self) -> bool:
        return self.best_return is not None or self.best_validation_loss is not None


@dataclass(frozen=True)
class State:
    """All that resuming needs. It is saved as one file, so that its parts cannot disagree."""

    settings: dict[str, Any]
    data_fingerprint: str
    position: Position
    checkpoint: Checkpoint
    tensors: Mapping[str, Tensor]  # from `Learner.tensors`
    data_record: DataRecord | None = None
    init_fingerprint: str | None = None  # of the policy that the run began from, if any
    sampled_fingerprint: bool = False  # Format version 1 hashed only a sample of the steps.


@dataclass
class Setup[Config: RunConfig]:
    """What a method makes its learner from."""

    config: Config
    device: torch.device
    processes: Processes
    cleanup: ExitStack  # It closes when the run ends.
    saved: State | None  # of the run that resumes
    data_fingerprint: str  # Without a dataset, it is the method's name.
    data_record: DataRecord | None = None

    def resumed(
        self,
        dataset: TrajectoryBuffer | None = None,
        visit: Callable[[Episode], None] | None = None,
    ) -> Checkpoint | None:
        """The policy to go on from, if the run resumes. Another dataset than its own is refused.

        That check reads every episode, and gives each to `visit`, which saves the caller a pass.
        """
        if dataset is not None:
            self.data_fingerprint = fingerprint(dataset, visit)
        if self.saved is None:
            return None
        expected = self.data_fingerprint
        if dataset is not None and self.saved.sampled_fingerprint:
            expected = _sampled_fingerprint(dataset)
        elif dataset is not None and self.saved.data_fingerprint != expected:
            expected = fingerprint(dataset, as_floats=True)
        if self.saved.data_fingerprint != expected:
            raise ValueError(
                "the run began on other data. To go on with this, start a new one from its policy"
            )
        return self.saved.checkpoint


def split_prefix[T](named: Mapping[str, T], prefix: str) -> tuple[dict[str, T], dict[str, T]]:
    """The entries whose names have this prefix, now without it, and then all the others."""
    found = {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}
    return found, {name: x for name, x in named.items() if not name.startswith(prefix)}


def add_prefix[T](named: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {prefix + name: x for name, x in named.items()}


def fingerprint(
    data: TrajectoryBuffer, visit: Callable[[Episode], None] | None = None, as_floats: bool = False
) -> str:
    """A hash of every step.

    Older runs hashed a dict's images and an action of several integers `as_floats`.
    """
    digest = hashlib.sha256(data.episodes.lengths.tobytes() + data.episodes.terminated.tobytes())
    for index in range(data.n_episodes):
        observations, actions, rewards, _ = episode = data.episode(index)
        if visit:
            visit(episode)
        parts = list(observations.values()) if isinstance(observations, dict) else [observations]
        if isinstance(observations, np.ndarray) and (stack := data.layout.frame_stack) > 1:
            stacks = observations.reshape(len(observations), stack, -1)
            parts = [stacks[0], stacks[1:, -1]]  # each frame once
        if as_floats and isinstance(observations, dict):
            parts = [part.astype(np.float32) for part in parts]
        if as_floats and data.layout.action_size > 1:
            actions = actions.astype(np.float32)
        for array in (*parts, actions, rewards):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def weights_fingerprint(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for name in sorted(checkpoint.weights):
        digest.update(np.ascontiguousarray(checkpoint.weights[name]).data)
    return digest.hexdigest()


def _sampled_fingerprint(data: TrajectoryBuffer) -> str:
    """What a run of format version 1 holds: a hash of the lengths, the returns and a few steps."""
    steps = data.sample(64, 1, normalize=False, seed=0)
    arrays = (*data.episodes, steps.observations, steps.actions)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def copy_into(own: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fills each of a learner's tensors with the stored one of its name. Returns the others."""
    if any(name not in stored or stored[name].shape != x.shape for name, x in own.items()):
        raise ValueError("the run's networks do not fit its settings")
    for name, tensor in own.items():
        tensor.copy_(stored[name])
    return {name: tensor for name, tensor in stored.items() if name not in own}
