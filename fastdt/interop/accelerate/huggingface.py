"""transformers' `DecisionTransformerModel`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fastdt.interop.accelerate.adapter import USUAL_CONTEXT, Adapter, Probe, Sample, imported
from fastdt.interop.accelerate.predictions import predictions, window
from fastdt.interop.accelerate.windows import DeclinedError, WindowRunner


class Transformers(Adapter):
    codebase = "transformers"
    layers = frozenset({"encoder", "embed_timestep", "embed_return", "predict_action"})

    def __init__(self, model: Any) -> None:
        from transformers.models.decision_transformer import modeling_decision_transformer

        self._output_type: Any = modeling_decision_transformer.DecisionTransformerOutput
        config = model.config
        self._return_dict = config.return_dict
        self._wants_internals = config.output_attentions or config.output_hidden_states
        checkpoint = imported(model, "transformers", config=config.to_dict(), context=USUAL_CONTEXT)
        heads = model.predict_state, model.predict_return
        self.runner = WindowRunner(checkpoint, features=True, more_heads=heads)

    @staticmethod
    def settings(model: Any) -> list[object]:
        return [model.config]

    def forward(
        self,
        states: Any = None,
        actions: Any = None,
        rewards: Any = None,
        returns_to_go: Any = None,
        timesteps: Any = None,
        attention_mask: Any = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        if output_hidden_states or output_attentions or self._wants_internals:
            raise DeclinedError
        spec = self.runner.spec
        inputs = window(returns_to_go, states, actions, timesteps, attention_mask)
        if not (self._return_dict if return_dict is None else return_dict):
            return predictions(spec, self.runner(*inputs, tokens="state, action"))
        outputs = self.runner(*inputs, tokens="return, state, action")
        hidden = np.ascontiguousarray(outputs[..., : spec.width])
        return self._output_type(
            *predictions(spec, outputs),
            last_hidden_state=torch.from_numpy(hidden.reshape(len(hidden), -1, spec.width)),
        )

    def probes(self, sample: Sample) -> Iterator[Probe]:
        if self._wants_internals:
            raise ValueError("its config asks for attentions or hidden states in every call")
        mask, padded = sample.left_padded()
        yield Probe("forward", sample._asdict())
        masked = {"attention_mask": mask, "return_dict": not self._return_dict}
        yield Probe("forward", sample._asdict() | masked, padded)
