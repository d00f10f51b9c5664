"""The Atari model of kzl/decision-transformer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdt.interop.accelerate.adapter import (
    Adapter,
    Probe,
    Sample,
    array,
    imported,
    one_hot,
)
from fastdt.interop.accelerate.windows import DeclinedError, WindowRunner


class KzlAtari(Adapter):
    codebase = "kzl Atari"
    layers = frozenset({"blocks", "state_encoder", "ret_emb", "action_embeddings"})

    def __init__(self, model: Any) -> None:
        n_heads, return_token = model.blocks[0].attn.n_head, model.model_type != "naive"
        checkpoint = imported(model, "kzl_atari", n_heads=n_heads, return_token=return_token)
        self.runner = WindowRunner(checkpoint, longest=checkpoint.model.context)

    def forward(
        self,
        states: Any,
        actions: Any,
        targets: Any = None,
        rtgs: Any = None,
        timesteps: Any = None,
    ) -> tuple[Tensor, None]:
        spec, frames = self.runner.spec, array(states)
        newest = array(timesteps, (torch.int64,))
        if targets is not None or frames.ndim < 3:
            raise DeclinedError
        n_rows, n_steps = frames.shape[:2]
        if newest.shape != (n_rows, 1, 1):
            raise DeclinedError
        # Its rollout gives no action for the newest state, and may give one from before the first.
        taken = np.zeros((n_rows, n_steps, spec.n_actions), np.float32)
        if actions is not None:
            given = array(actions)
            if given.ndim != 3 or given.shape[::2] != (n_rows, 1) or given.shape[1] < n_steps - 1:
                raise DeclinedError
            taken[:, :-1] = one_hot(given[..., 0], spec.n_actions)[
                :, given.shape[1] + 1 - n_steps :
            ]
        elif n_steps > 1:
            raise DeclinedError
        returns = array(rtgs) if spec.return_token else taken[..., :1]
        frames = frames.reshape(n_rows, n_steps, -1)
        outputs = self.runner(returns, frames, taken, newest[:, 0].repeat(n_steps, 1))
        return torch.from_numpy(outputs[:, :, 0]), None

    def probes(self, sample: Sample) -> Iterator[Probe]:
        arguments = {
            "states": sample.states,
            "actions": sample.actions,
            "rtgs": sample.returns_to_go,
            "timesteps": sample.timesteps[:, -1:, None],
        }
        yield Probe("forward", arguments)
        first_step = {name: value[:, :1] for name, value in arguments.items()}
        yield Probe("forward", first_step | {"actions": None})
