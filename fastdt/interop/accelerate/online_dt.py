"""The model of facebookresearch/online-dt."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fastdt.compiler.ops import Floats
from fastdt.interop.accelerate.adapter import USUAL_CONTEXT, Adapter, Probe, Sample, array, imported
from fastdt.interop.accelerate.kzl_gym import KzlGym
from fastdt.interop.accelerate.predictions import (
    gpt2_facts,
    histories,
    predictions,
    window,
)
from fastdt.interop.accelerate.windows import WindowRunner


class OnlineDt(Adapter):
    codebase = "online-dt"
    layers = KzlGym.layers
    methods = ("forward", "get_predictions")

    def __init__(self, model: Any) -> None:
        self._model = model
        self._slots = model.max_length  # how many steps get_predictions pads to
        self._context = None if self._slots is None else model.eval_context_length
        self.padded_steps = self._slots or 0
        checkpoint = imported(
            model,
            "online_dt",
            **gpt2_facts(model),
            config={"ordering": bool(model.ordering)},
            context=self._context or USUAL_CONTEXT,
            action_low=-1,
            action_high=1,
        )
        heads = model.predict_state, model.predict_return
        self.runner = WindowRunner(checkpoint, more_heads=heads)
        if model.stochastic_policy:
            self._log_std_bounds = model.predict_action.log_std_bounds
            features = torch.zeros(self.runner.spec.width)
            self._distribution_type = type(model.predict_action(features))

    @classmethod
    def recognises(cls, model: Any) -> bool:
        return super().recognises(model) and hasattr(model, "get_predictions")

    def forward(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        returns_to_go: Any,
        timesteps: Any,
        ordering: Any,
        padding_mask: Any = None,
    ) -> tuple[Any, ...]:
        inputs = window(returns_to_go, states, actions, timesteps, padding_mask)
        outputs = self.runner(*inputs, tokens="state, action")
        next_states, actions, next_returns = predictions(self.runner.spec, outputs)
        if self._model.stochastic_policy:
            actions = self._distribution(outputs, outputs.shape[1])
        return next_states, actions, next_returns

    def get_predictions(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        returns_to_go: Any,
        timesteps: Any,
        num_envs: int = 1,
    ) -> tuple[Any, ...]:
        spec, stochastic = self.runner.spec, self._model.stochastic_policy
        outputs = self.runner.on_episodes(
            *map(array, (returns_to_go, states, actions, timesteps)),
            n_rows=num_envs,
            context=self._context,
            tokens="state, action",
            newest_only=not stochastic,
        )
        state, action, next_return = (x[:, 0] for x in predictions(spec, outputs[:, -1:]))
        if stochastic:
            return state, self._distribution(outputs, self._slots or outputs.shape[1]), next_return
        return state, self._model.clamp_action(action), next_return

    def _distribution(self, outputs: Floats, n_slots: int) -> Any:
        """Over `n_slots` steps, padded on the left."""
        n_actions = self.runner.spec.n_actions
        raw = np.zeros((2, len(outputs), n_slots, n_actions), np.float32)
        for i, part in enumerate(raw):
            part[:, -outputs.shape[1] :] = outputs[:, :, 0, i * n_actions : (i + 1) * n_actions]
        low, high = self._log_std_bounds
        std = np.exp(low + (high - low) / 2 * (np.tanh(raw[1]) + 1))
        return self._distribution_type(torch.from_numpy(raw[0]), torch.from_numpy(std))

    def probes(self, sample: Sample) -> Iterator[Probe]:
        mask, padded = sample.left_padded()
        more = {"ordering": sample.timesteps.flip(1), "padding_mask": mask}
        yield Probe("forward", sample._asdict() | more, padded)
        n_rows = len(sample.timesteps)
        for history in histories(sample, n_rows):
            n_steps = history["timesteps"].shape[1]
            padded = 1 - min(n_steps, self._context) / self._slots if self._context else 0
            yield Probe("get_predictions", history | {"num_envs": n_rows}, padded)
