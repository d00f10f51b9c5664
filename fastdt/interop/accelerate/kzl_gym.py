"""The gym model of kzl/decision-transformer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastdt.interop.accelerate.adapter import USUAL_CONTEXT, Adapter, Probe, Sample, array, imported
from fastdt.interop.accelerate.predictions import (
    Predictions,
    gpt2_facts,
    histories,
    predictions,
    window,
)
from fastdt.interop.accelerate.windows import WindowRunner


class KzlGym(Adapter):
    codebase = "kzl gym"
    layers = frozenset({"transformer", "embed_timestep", "embed_return", "predict_action"})
    methods = ("forward", "get_action")

    def __init__(self, model: Any) -> None:
        self._context = model.max_length
        context = self._context or USUAL_CONTEXT
        checkpoint = imported(model, "kzl_gym", context=context, **gpt2_facts(model))
        self.runner = WindowRunner(
            checkpoint, more_heads=(model.predict_state, model.predict_return)
        )

    def forward(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        returns_to_go: Any,
        timesteps: Any,
        attention_mask: Any = None,
    ) -> Predictions:
        inputs = window(returns_to_go, states, actions, timesteps, attention_mask)
        return predictions(self.runner.spec, self.runner(*inputs, tokens="state, action"))

    def get_action(
        self, states: Any, actions: Any, rewards: Any, returns_to_go: Any, timesteps: Any
    ) -> Tensor:
        episode = map(array, (returns_to_go, states, actions, timesteps))
        outputs = self.runner.on_episodes(*episode, context=self._context)
        return torch.from_numpy(outputs[0, 0, 0, : self.runner.spec.n_actions])

    def probes(self, sample: Sample) -> Iterator[Probe]:
        mask, padded = sample.left_padded()
        yield Probe("forward", sample._asdict())
        yield Probe("forward", sample._asdict() | {"attention_mask": mask}, padded)
        for history in histories(sample, 1):
            yield Probe("get_action", history)
