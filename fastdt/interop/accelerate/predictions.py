"""What the models that also predict the next state and return have in common."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastdt.compiler.ops import Floats
from fastdt.interop.accelerate.adapter import INDICES, Sample, array, floats
from fastdt.spec import ModelSpec

Predictions = tuple[Tensor, Tensor, Tensor]  # states, actions and returns


def ends_in_tanh(head: nn.Module) -> bool:
    return isinstance(list(head.modules())[-1], nn.Tanh)


def gpt2_facts(model: Any) -> dict[str, Any]:
    """Of kzl's gym model and its descendants."""
    config, head = model.transformer.config, model.predict_action
    return {
        "n_heads": config.n_head,
        "activation": config.activation_function,
        "action_tanh": hasattr(head, "log_std") or ends_in_tanh(head),
        "spec": {"norm_eps": config.layer_norm_epsilon},
    }


def window(returns: Any, states: Any, actions: Any, timesteps: Any, mask: Any = None) -> Any:
    """The arguments of a `forward`, as those of a `WindowRunner`."""
    real = None if mask is None else array(mask)
    return floats(returns), floats(states), floats(actions), array(timesteps, INDICES), real


def predictions(spec: ModelSpec, outputs: Floats) -> Predictions:
    """From [B, T, (..., state token, action token), (..., action, next state, next return)]."""
    state_start = -1 - spec.state_shape[0]
    action_start = state_start - spec.n_outputs
    return (
        torch.from_numpy(outputs[:, :, -1, state_start:-1].copy()),
        torch.from_numpy(outputs[:, :, -2, action_start:state_start].copy()),
        torch.from_numpy(outputs[:, :, -1, -1:].copy()),
    )


def histories(sample: Sample, n_rows: int) -> Iterator[dict[str, Tensor]]:
    """The sample as whole episodes, and longer ones, so that a method has something to crop."""
    yield {name: x[:n_rows] for name, x in sample._asdict().items()}
    yield {name: torch.cat([x.flip(1), x], 1)[:n_rows] for name, x in sample._asdict().items()}
