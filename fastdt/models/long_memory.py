"""The parts that give a transformer a long memory: GTrXL's, adaptive span and CoBERL's LSTM."""

import math

import torch
from torch import Tensor, nn

from fastdt.spec import SINUSOID_BASE, ModelSpec

_GATE_BIAS = 2.0  # the gate starts 12% open, so a block starts near the identity


class GRUGate(nn.Module):
    """Takes the place of a residual sum (Parisotto et al., 2020)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_update = nn.Linear(width, 3 * width, bias=False)  # reset, opening, candidate
        self.from_stream = nn.Linear(width, 2 * width, bias=False)  # reset, opening
        self.from_reset = nn.Linear(width, width, bias=False)
        self.bias = nn.Parameter(torch.full((width,), _GATE_BIAS))

    def forward(self, stream: Tensor, update: Tensor) -> Tensor:
        reset, opening, candidate = self.from_update(update).chunk(3, -1)
        own_reset, own_opening = self.from_stream(stream).chunk(2, -1)
        candidate = candidate + self.from_reset((reset + own_reset).sigmoid() * stream)
        return stream + (opening + own_opening - self.bias).sigmoid() * (candidate.tanh() - stream)


def sinusoids(distances: Tensor, width: int) -> Tensor:
    """[n] -> [n, width], in float64: float32 would put an angle of 4,000 out by 1e-4."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device=distances.device) / width
    angles = distances[:, None] * SINUSOID_BASE**-exponents
    return torch.cat([angles.sin(), angles.cos()], -1)[:, :width]


class RelativePositions(nn.Module):
    """Transformer-XL's scores (Dai et al., 2019), which depend on how far back a key lies."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.project = nn.Linear(spec.width, spec.width, bias=False)
        by_head = spec.n_heads, spec.width // spec.n_heads
        self.content_bias = nn.Parameter(torch.zeros(by_head))  # u
        self.position_bias = nn.Parameter(torch.zeros(by_head))  # v

    def forward(self, queries: Tensor, distances: Tensor) -> Tensor:
        """queries [B, N, heads, size], distances [n] -> scaled scores [B, heads, N, n]"""
        width, (n_heads, size) = self.project.in_features, self.position_bias.shape
        table = sinusoids(distances, width).to(self.project.weight.dtype)
        keys = self.project(table).unflatten(-1, (n_heads, size))
        queries = queries + self.position_bias
        return torch.einsum("bqhd,khd->bhqk", queries, keys / math.sqrt(size))


def log_span_mask(spec: ModelSpec, spans: Tensor, distances: Tensor) -> Tensor:
    """Adaptive span (Sukhbaatar et al., 2019): spans [heads], distances [n] -> [heads, 1, n].

    Adding a mask's logarithm to the scores multiplies the softmax by it, and renormalises.
    """
    assert spec.span_ramp is not None
    steps = distances.abs() / spec.tokens_per_step
    span_steps = spans.clamp(0, 1)[:, None, None] * spec.context
    mask = ((span_steps - steps) / spec.span_ramp + 1).clamp(max=1)
    return mask.where(mask > 0, 1).log().where(mask > 0, -math.inf)


class Recurrence(nn.Module):
    """CoBERL's gate and LSTM (Banino et al., 2022). With no blocks before it, a plain LSTM."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.gate = GRUGate(spec.width) if spec.n_layers else None
        self.lstm = nn.LSTM(spec.width, spec.width, batch_first=True)

    def forward(
        self, embedded: Tensor, transformed: Tensor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """[B, T, D] each, and the state [B, 2, D] -> the head's input [B, T, 2D], the new state"""
        x = embedded if self.gate is None else self.gate(embedded, transformed)
        start = None if state is None else state.transpose(0, 1).contiguous().chunk(2)
        outputs, end = self.lstm(x, start)
        return torch.cat([outputs, embedded], -1), torch.cat(end).transpose(0, 1)
