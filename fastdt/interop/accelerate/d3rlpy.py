"""d3rlpy's Decision Transformers. Their stateful wrappers call `predict` with each window."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from fastdt.checkpoint import Checkpoint
from fastdt.interop.accelerate.adapter import Adapter, Probe, Sample, one_hot
from fastdt.interop.accelerate.windows import Array, DeclinedError, WindowRunner
from fastdt.interop.foreign import import_state_dict
from fastdt.spec import ModelSpec


class D3rlpy(Adapter):
    codebase = "d3rlpy"
    methods = ("predict",)

    def __init__(self, model: Any) -> None:
        from d3rlpy.base import LearnableConfigWithShape

        shapes = model.impl.observation_shape, model.impl.action_size
        config = json.loads(LearnableConfigWithShape(*shapes, model.config).serialize())
        checkpoint = import_state_dict(self.module(model).state_dict(), config=config)
        # The importer's table begins at the wrapper's first step, but predict takes any.
        (table,) = (
            layer.weight.detach().numpy().copy()
            for layer in self.module(model).get_submodule("_position_encoding").modules()
            if isinstance(layer, nn.Embedding)
        )
        spec = replace(checkpoint.spec(ModelSpec), n_timesteps=len(table))
        self._units = units = checkpoint.acting
        checkpoint = Checkpoint(spec, units, checkpoint.weights | {"timesteps": table})
        self.runner = WindowRunner(checkpoint, longest=spec.context, units=units)
        self._scales_actions = model.config.action_scaler is not None
        self._action_units = np.array([units.action_scale, units.action_offset], np.float32)

    @classmethod
    def recognises(cls, model: Any) -> bool:
        return hasattr(model, "as_stateful_wrapper")

    @staticmethod
    def module(model: Any) -> nn.Module:
        if model.impl is None:
            raise ValueError("it has no weights yet: fit, build or load it first")
        return model.impl.modules.transformer

    @staticmethod
    def settings(model: Any) -> list[object]:
        config = model.config
        scalers = config.observation_scaler, config.action_scaler, config.reward_scaler
        return [model, model.impl, model.impl.modules, config, *filter(None, scalers)]

    def predict(self, inpt: Any) -> Array:
        spec, states, actions = self.runner.spec, inpt.observations, inpt.actions
        if type(states) is not np.ndarray or states.shape[1:] != spec.state_shape:
            raise DeclinedError
        if spec.head == "categorical":
            actions = one_hot(actions, spec.n_actions)
        episode = inpt.returns_to_go, states, actions, inpt.timesteps
        action = self.runner.on_episodes(*episode, context=spec.context)[0, 0, 0]
        return self._in_raw_units(action) if self._scales_actions else action

    def _in_raw_units(self, actions: Array) -> Array:
        scale, offset = self._action_units
        return actions * scale + offset

    def probes(self, sample: Sample) -> Iterator[Probe]:
        from d3rlpy.algos import TransformerInput

        states, actions, rewards, returns, timesteps = (x[0].numpy() for x in sample)
        mean, std = self._units.state_mean, self._units.state_std
        inpt = TransformerInput(
            observations=(states.reshape(len(states), -1) * std + mean).reshape(states.shape),
            actions=self._in_raw_units(actions),
            rewards=rewards,
            returns_to_go=returns * self._units.return_scale,
            timesteps=timesteps,
        )
        yield Probe("predict", {"inpt": inpt})
