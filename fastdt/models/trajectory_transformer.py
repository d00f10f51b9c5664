"""The Trajectory Transformer (Janner et al., 2021): one token for each value of a step."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastdt.bins import EMPTY_LOGIT
from fastdt.models.base import BaseTransformer, initialize_as_gpt2
from fastdt.models.layers import ALL_TOKENS, Block
from fastdt.spec import UNBOUNDED, TrajectorySpec

_EMBEDDING_SIZE = 0.1


class TrajectoryTransformer(BaseTransformer[TrajectorySpec]):
    """The specification of every token engine.

    A step's tokens are its state, its action, its reward and its value: the discounted rewards
    after it. A value tells of the future, so no token attends to one. Positions repeat after
    `context` steps, which lets sliding attention go on for ever.
    """

    spec_type = TrajectorySpec
    bin_starts: Tensor
    bin_values: Tensor

    def __init__(self, spec: TrajectorySpec, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        per_step, width = spec.tokens_per_step, spec.width
        for name in ("bin_starts", "bin_values"):
            self.register_buffer(name, torch.zeros(per_step, spec.bins))
        self.embeddings = nn.Parameter(_EMBEDDING_SIZE * _smooth(per_step, spec.bins, width))
        positions = torch.randn(spec.context, 1, width) + torch.randn(per_step, width)
        self.positions = nn.Parameter(_EMBEDDING_SIZE / 2 * positions.flatten(0, 1))
        self.blocks = nn.ModuleList(Block(spec.backbone) for _ in range(spec.n_layers))
        self.final_norm = nn.LayerNorm(width, spec.norm_eps)
        self.head = nn.Linear(width, per_step * spec.bins)  # each dimension has its own part
        initialize_as_gpt2(self)
        with torch.no_grad():
            self.head.weight.copy_(_smooth(per_step, spec.bins, width).flatten(0, 1) / width)

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, steps, tokens a step] -> [B, steps, tokens a step, bins]: the next token's logits.

        With `window` attention the steps are at most the context.
        """
        x = self._features(tokens.flatten(1), ALL_TOKENS).unflatten(1, tokens.shape[1:])
        weight, bias = (part.roll(-1, 0) for part in self.heads())
        return torch.einsum("bstd,tnd->bstn", x, weight) + bias

    def next_logits(self, tokens: Tensor) -> Tensor:
        """[B, N] -> [B, bins]: for the token that follows these."""
        weight, bias = (part[tokens.shape[1] % len(part)] for part in self.heads())
        return functional.linear(self._features(tokens, slice(-1, None))[:, 0], weight, bias)

    def heads(self) -> tuple[Tensor, Tensor]:
        """By the dimension that each predicts: [tokens a step, bins, D], [tokens a step, bins]."""
        empty = self.bin_starts >= UNBOUNDED
        bias = self.head.bias.view_as(empty).masked_fill(empty, EMPTY_LOGIT)
        return self.head.weight.unflatten(0, empty.shape), bias

    def _example_inputs(self, n_steps: int) -> tuple[Tensor, ...]:
        return (torch.randint(self.spec.bins, (2, n_steps, self.spec.tokens_per_step)),)

    def _features(self, tokens: Tensor, wanted: slice) -> Tensor:
        spec, n_tokens, per_step = self.spec, tokens.shape[1], self.spec.tokens_per_step
        if spec.attention == "window" and n_tokens > len(self.positions):
            raise ValueError(f"got {n_tokens} tokens, but the context holds {len(self.positions)}")
        position = torch.arange(n_tokens, device=tokens.device)
        step, dimension = position // per_step, position % per_step
        x = functional.embedding(tokens + dimension * spec.bins, self.embeddings.flatten(0, 1))
        x = x + functional.embedding(position % len(self.positions), self.positions)
        in_reach = (position[:, None] >= position) & (step[:, None] - step < spec.context)
        visible = (in_reach & (dimension != per_step - 1))[None, None]
        return self.final_norm(self.run_blocks(x, visible, wanted))


def _smooth(n_dimensions: int, n_bins: int, width: int) -> Tensor:
    """Random waves along the bins, so that neighbouring bins start with similar vectors."""
    turns = torch.randn(n_dimensions, 1, width) * torch.linspace(0, 1, n_bins)[:, None]
    return math.sqrt(2) * torch.cos(2 * math.pi * (turns + torch.rand(n_dimensions, 1, width)))
