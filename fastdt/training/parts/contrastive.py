"""CoBERL's auxiliary loss (Banino et al., 2022): tell masked steps from their surroundings."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastdt._util.memory import check_fits_in_memory
from fastdt.models import DecisionTransformer

_MASKED_SHARE = 0.15


class MaskedContrast(nn.Module):
    """It runs the blocks a second time, without the causal mask. Acting never does that."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mask_token = nn.Parameter(torch.zeros(width))
        self.project = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(
        self, model: DecisionTransformer, x: Tensor, real: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The loss, and the share of masked steps whose output lies nearest their own input.

        x: [B, N, D], from the model's `embed`. real: [B, T], false on padding.
        """
        n_real = int(real.sum())
        drawn = rng.choice(n_real, math.ceil(_MASKED_SHARE * n_real), replace=False)
        # The loss and its gradient hold about this many matrices of all similarities.
        advice = ": raise minibatches, or lower segment"
        check_fits_in_memory("the contrastive loss", 16 * 4 * len(drawn) * n_real, advice)
        chosen = torch.from_numpy(drawn).to(x.device)  # among the real steps
        masked = torch.zeros_like(real)
        masked[tuple(real.nonzero()[chosen].T)] = True
        steps = x.unflatten(1, (real.shape[1], -1))  # [B, T, tokens a step, D], the state first
        hidden = steps.where(~masked[..., None, None], self.mask_token).flatten(1, 2)
        outputs = bidirectional(model, hidden, real).view_as(steps)
        predictions, targets = (
            functional.normalize(self.project(each[:, :, 0][real]), dim=-1)
            for each in (outputs, steps)
        )
        return contrastive_loss(predictions, targets, chosen)


def bidirectional(model: DecisionTransformer, x: Tensor, real: Tensor) -> Tensor:
    """The blocks without their causal mask: x [B, N, D] and real [B, T] -> [B, N, D]."""
    step = torch.arange(x.shape[1], device=x.device) // model.spec.tokens_per_step
    apart = (step[:, None] - step).abs()
    # Padding sees itself, so that no softmax is empty.
    visible = (apart < model.spec.context) & (real[:, None, None, step] | (apart == 0))
    for block in model.blocks:
        x = block(x, visible, both_ways=True)
    return model.final_norm(x)


def contrastive_loss(x: Tensor, y: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """InfoNCE both ways plus RELIC's invariance penalty, at the `chosen` rows; and the hit rate.

    x, y: [N, D] unit vectors. Row i of each is the other's positive, and all the rest negatives.
    """
    similarities = [one[chosen] @ other.T for one in (x, y) for other in (x, y)]
    xx, xy, yx, yy = (each.log_softmax(-1) for each in similarities)
    invariance = sum(
        functional.kl_div(moved, fixed.detach(), reduction="batchmean", log_target=True)
        for fixed, moved in ((xx, yy), (xy, yy), (yx, xx), (xy, yx))
    )
    xx, xy, yx, yy = similarities
    nce = sum(
        functional.cross_entropy(
            torch.cat([across, within.scatter(1, chosen[:, None], -math.inf)], 1), chosen
        )
        for across, within in ((xy, xx), (yx, yy))
    )
    return torch.as_tensor(nce + invariance / 4), (xy.argmax(1) == chosen).float().mean()
