"""The losses on a head's actions, and on learned attention spans (Sukhbaatar et al., 2019)."""

import math
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from fastdt.models import DecisionTransformer
from fastdt.models.choices import Choices
from fastdt.spec import Head

_INSIDE = 1 - 1e-6  # An action on the bound has no likelihood under a squashed Gaussian.


def action_loss(head: Head, outputs: Tensor, actions: Tensor, choices: Choices) -> Tensor:
    """[..., n_outputs] and [..., n_actions] -> [...]

    It is the negative log-probability if the head is a distribution, or else the squared error.
    The values of a discrete action are independent, so theirs add up.
    """
    if head == "categorical":
        return -(choices.log_softmax(outputs) * actions).sum(-1)
    if head == "gaussian":
        return -_squashed_log_density(outputs, actions.clamp(-_INSIDE, _INSIDE).atanh())
    return ((outputs.tanh() if head == "tanh" else outputs) - actions).square().mean(-1)


def entropy(head: Head, outputs: Tensor, choices: Choices, seed: int) -> Tensor:
    """[..., n_outputs] -> [...]. A squashed Gaussian's is estimated from one draw."""
    if head == "categorical":
        chances = [part.softmax(-1) for part in outputs.split(list(choices.counts), -1)]
        return action_loss(head, outputs, torch.cat(chances, -1), choices)
    mean, log_std = _gaussian(outputs)
    noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(seed)).to(mean)
    return -_squashed_log_density(outputs, mean + log_std.exp() * noise)


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, raw_log_std = outputs.chunk(2, -1)
    return mean, -5 + 3.5 * (raw_log_std.tanh() + 1)


def _squashed_log_density(outputs: Tensor, unsquashed: Tensor) -> Tensor:
    """The log-density of tanh(unsquashed) in the distribution that `Policy.act` samples."""
    mean, log_std = _gaussian(outputs)
    deviation = (unsquashed - mean) * torch.exp(-log_std)
    log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
    return (-deviation.square() / 2 - log_std - math.log(2 * math.pi) / 2 - log_slope).sum(-1)


def span_cost(model: DecisionTransformer) -> Tensor | float:
    """The sum over layers of the heads' mean span, in steps."""
    return sum(shares.mean() for shares in _shares(model)) * model.spec.context


def span_metrics(model: DecisionTransformer) -> dict[str, float]:
    """Each layer's mean span, in steps."""
    means = (shares.mean().item() * model.spec.context for shares in _shares(model))
    return {f"span_{layer}": mean for layer, mean in enumerate(means)}


def _shares(model: DecisionTransformer) -> list[Tensor]:
    return [cast(Tensor, block.spans) for block in model.blocks if block.spans is not None]
