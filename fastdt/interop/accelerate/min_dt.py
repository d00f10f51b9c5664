"""The model of nikhilbarhate99/min-decision-transformer."""

from collections.abc import Iterator
from typing import Any

from fastdt.interop.accelerate.adapter import Adapter, Probe, Sample, imported
from fastdt.interop.accelerate.predictions import Predictions, ends_in_tanh, predictions, window
from fastdt.interop.accelerate.windows import WindowRunner


class MinDt(Adapter):
    codebase = "min-decision-transformer"
    layers = frozenset({"transformer", "embed_timestep", "embed_rtg", "predict_action"})

    def __init__(self, model: Any) -> None:
        checkpoint = imported(
            model,
            "min_dt",
            n_heads=model.transformer[0].attention.n_heads,
            action_tanh=ends_in_tanh(model.predict_action),
        )
        heads = model.predict_state, model.predict_rtg
        self.runner = WindowRunner(checkpoint, longest=checkpoint.model.context, more_heads=heads)

    def forward(self, timesteps: Any, states: Any, actions: Any, returns_to_go: Any) -> Predictions:
        inputs = window(returns_to_go, states, actions, timesteps)
        return predictions(self.runner.spec, self.runner(*inputs, tokens="state, action"))

    def probes(self, sample: Sample) -> Iterator[Probe]:
        arguments = sample._asdict()
        del arguments["rewards"]
        yield Probe("forward", arguments)
