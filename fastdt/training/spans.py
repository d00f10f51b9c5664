"""What training does for learned attention spans (Sukhbaatar et al., 2019)."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from fastdt.models import DecisionTransformer


def span_cost(model: DecisionTransformer) -> Tensor | float:
    """The sum over layers of the heads' mean span, in steps."""
    return sum(shares.mean() for shares in _shares(model)) * model.spec.context


def span_metrics(model: DecisionTransformer) -> dict[str, float]:
    """Each layer's mean span, in steps."""
    means = (shares.mean().item() * model.spec.context for shares in _shares(model))
    return {f"span_{layer}": mean for layer, mean in enumerate(means)}


@torch.no_grad()
def clamp_spans(parameters: Mapping[str, Tensor]) -> None:
    """Beyond these bounds a span would get no gradient from the task."""
    for shares in (x for name, x in parameters.items() if name.endswith(".spans")):
        shares.clamp_(0, 1)


def _shares(model: DecisionTransformer) -> list[Tensor]:
    return [cast(Tensor, block.spans) for block in model.blocks if block.spans is not None]
