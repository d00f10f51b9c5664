"""The optimiser with its schedule and gradient clipping."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastdt.training.parts.config import OptimizerConfig
from fastdt.training.parts.muon import Muon

# A parameter has no state yet, or AdamW's, or Muon's.
_STATE_KEYS = set[str](), {"step", "exp_avg", "exp_avg_sq"}, {"momentum_buffer"}


def learning_rate(config: OptimizerConfig, step: int) -> float:
    """For the update that follows `step` earlier ones."""
    warmup = min(config.warmup_steps, config.steps // 10)
    if step < warmup:
        return config.learning_rate * (step + 1) / warmup
    if config.schedule == "constant":
        return config.learning_rate
    progress = (step - warmup) / (config.steps - warmup)
    return config.learning_rate * (1 + math.cos(math.pi * progress)) / 2


class Optimizer:
    def __init__(self, model: nn.Module, config: OptimizerConfig, decay_all: bool = False) -> None:
        self._config, self._parameters = config, dict(model.named_parameters())
        uses_muon = config.optimizer == "muon"
        by_muon, decayed, others = list[Tensor](), list[Tensor](), list[Tensor]()
        for name, parameter in self._parameters.items():
            is_matrix = name.endswith(".weight") and parameter.ndim > 1
            if is_matrix and parameter.ndim == 2 and "blocks" in name.split(".") and uses_muon:
                by_muon.append(parameter)
            else:
                (decayed if is_matrix or decay_all else others).append(parameter)
        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0}]
        decay, betas = config.weight_decay, (0.9, config.beta2)
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=betas, weight_decay=decay, fused=True)
        ]
        if by_muon:
            self._optimizers.append(Muon(by_muon, decay))

    def update(self, step: int, gradient_scale: Tensor | float = 1.0) -> Tensor:
        """Steps on the scaled gradients and clears them. Returns their norm before clipping."""
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        norm = gradient_scale * nn.utils.get_total_norm(gradients, foreach=True)
        clipping = (self._config.gradient_clip / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, gradient_scale * clipping)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(self._config, step)
            optimizer.step()
            optimizer.zero_grad()
        for name, parameter in self._parameters.items():
            if name.endswith(".spans"):  # Beyond these bounds, the task gives a span no gradient.
                parameter.data.clamp_(0, 1)
        return norm

    def discard_gradients(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}:{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._state_of(parameter).items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for label, value in tensors.items():
            name, _, key = label.partition(":")
            parameter = self._parameters.get(name)
            if parameter is None or value.shape != (() if key == "step" else parameter.shape):
                raise ValueError(f"the run's optimiser state {label} does not fit its model")
            # Fused kernels need the parameter's own strides.
            like = parameter.new_empty(()) if key == "step" else torch.empty_like(parameter)
            self._state_of(parameter)[key] = like.copy_(value)
        for name, parameter in self._parameters.items():
            if set(self._state_of(parameter)) not in _STATE_KEYS:
                raise ValueError(f"the run's optimiser state of {name} is incomplete")

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        return next(
            optimizer.state[parameter]
            for optimizer in self._optimizers
            if any(p is parameter for group in optimizer.param_groups for p in group["params"])
        )
