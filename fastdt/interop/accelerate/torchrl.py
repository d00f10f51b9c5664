"""TorchRL's `DecisionTransformer`, which its actors and their inference wrapper hold."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastdt.interop.accelerate.adapter import (
    MODEL_UNITS,
    USUAL_CONTEXT,
    Adapter,
    Probe,
    Sample,
    floats,
)
from fastdt.interop.accelerate.windows import DeclinedError, WindowRunner
from fastdt.interop.foreign import import_state_dict


class TorchRl(Adapter):
    codebase = "TorchRL"
    layers = frozenset({"transformer", "embed_return", "embed_state", "embed_action", "embed_ln"})

    def __init__(self, model: Any) -> None:
        config = model.transformer.config
        longest = config.n_positions // 3
        # The importer reads actors. This module has no head, so it gets one that nobody reads.
        tensors = model.state_dict(prefix="transformer.") | {
            "action_layer.weight": torch.zeros(model.action_dim, model.hidden_size),
            "action_layer.bias": torch.zeros(model.action_dim),
        }
        checkpoint = import_state_dict(
            tensors,
            codebase="torchrl",
            n_heads=config.n_head,
            activation=config.activation_function,
            action_tanh=False,
            context=longest,
            padded_context=longest,
            **MODEL_UNITS,
        )
        usual = min(USUAL_CONTEXT, longest)
        self.runner = WindowRunner(checkpoint, usual=usual, longest=longest, features=True)

    def forward(self, observation: Any, action: Any, return_to_go: Any) -> Tensor:
        inputs = [floats(x) for x in (return_to_go, observation, action)]
        leading = inputs[0].shape[:-1]
        if not leading or any(x.shape[:-1] != leading for x in inputs):
            raise DeclinedError
        returns, states, actions = (x.reshape(-1, *x.shape[-2:]) for x in inputs)
        features = self.runner(returns, states, actions)[..., : self.runner.spec.width]
        return torch.from_numpy(features.reshape(*leading, -1).copy())

    def probes(self, sample: Sample) -> Iterator[Probe]:
        names = "observation", "action", "return_to_go"
        inputs = sample.states, sample.actions, sample.returns_to_go
        yield Probe("forward", dict(zip(names, inputs, strict=True)))
