"""The model of CORL's dt.py."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdt.interop.accelerate.adapter import (
    INDICES,
    Adapter,
    Probe,
    Sample,
    array,
    floats,
    imported,
)
from fastdt.interop.accelerate.windows import DeclinedError, WindowRunner


class Corl(Adapter):
    codebase = "CORL"
    layers = frozenset({"blocks", "timestep_emb", "return_emb", "action_head"})

    def __init__(self, model: Any) -> None:
        self._max_action = np.asarray(model.max_action, np.float32)
        # With max_action=1 the importer leaves past actions in the units that the caller has.
        n_heads = model.blocks[0].attention.num_heads
        checkpoint = imported(model, "corl", n_heads=n_heads, max_action=1)
        self.runner = WindowRunner(checkpoint, longest=checkpoint.model.context)

    def forward(
        self,
        states: Any,
        actions: Any,
        returns_to_go: Any,
        time_steps: Any,
        padding_mask: Any = None,
    ) -> Tensor:
        real = None if padding_mask is None else ~array(padding_mask, (torch.bool,))
        # After leading padding, PyTorch's attention may have nothing to attend to, and give NaN.
        if real is not None and not (real.ndim == 2 and real[:, :1].all()):
            raise DeclinedError
        inputs = floats(returns_to_go)[..., None], floats(states), floats(actions)
        outputs = self.runner(*inputs, array(time_steps, INDICES), real)
        return torch.from_numpy(outputs[:, :, 0] * self._max_action)

    def probes(self, sample: Sample) -> Iterator[Probe]:
        arguments = {
            "states": sample.states,
            "actions": sample.actions,
            "returns_to_go": sample.returns_to_go[..., 0],
            "time_steps": sample.timesteps,
        }
        yield Probe("forward", arguments)
        nothing = torch.zeros_like(sample.timesteps, dtype=torch.bool)
        yield Probe("forward", arguments | {"padding_mask": nothing})
