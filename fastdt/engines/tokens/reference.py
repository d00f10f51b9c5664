"""Plain PyTorch: runs the model on every beam's whole sequence, for every token."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from fastdt._util.memory import check_fits_in_memory
from fastdt.checkpoint import Checkpoint
from fastdt.engines.tokens import Limits, Prefix
from fastdt.models.trajectory_transformer import TrajectoryTransformer
from fastdt.spec import TrajectorySpec


class ReferenceTokenEngine:
    kernels = "pytorch"
    group_size = 1

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        spec = checkpoint.spec(TrajectorySpec)
        n_tokens = (spec.history_steps + spec.context) * spec.tokens_per_step
        n_floats = limits.n_beams * n_tokens * (3 * spec.hidden_width + spec.n_heads * n_tokens)
        check_fits_in_memory("the beams", 4 * n_floats, ": lower beam_width")
        self._model = TrajectoryTransformer.from_checkpoint(checkpoint)
        self._prefixes: dict[int, NDArray[np.int64]] = {}
        self._beams = np.zeros((0, 0), np.int64)  # [beams, tokens]

    def extend_prefixes(self, prefixes: Sequence[Prefix]) -> NDArray[np.float32]:
        ((env, n_kept, tokens),) = prefixes
        self._prefixes[env] = np.concatenate([self._prefixes.get(env, tokens)[:n_kept], tokens])
        self._beams = self._prefixes[env][None]
        if not self._beams.size:
            return np.zeros((1, self._model.spec.bins), np.float32)
        return self._logits()

    def extend_beams(
        self, parents: NDArray[np.int64], tokens: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        self._beams = np.column_stack([self._beams[parents], tokens])
        return self._logits()

    @torch.inference_mode()
    def _logits(self) -> NDArray[np.float32]:
        spec, first = self._model.spec, 0
        # Steps that are out of reach are dropped, in whole periods of the position table.
        if spec.attention == "sliding":
            n_steps = (self._beams.shape[1] - 1) // spec.tokens_per_step + 1
            first = max(n_steps - spec.history_steps, 0) // spec.context * spec.context
        beams = self._beams[:, first * spec.tokens_per_step :]
        return self._model.next_logits(torch.from_numpy(beams)).numpy()
