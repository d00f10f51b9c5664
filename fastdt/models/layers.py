"""The parts that models are assembled from."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastdt.models.choices import Choices
from fastdt.models.long_memory import GRUGate, RelativePositions, log_span_mask
from fastdt.spec import EMBED_NORM_EPS, Activation, ConvLayer, ModelSpec, StatePart

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "silu": functional.silu,
}

ALL_TOKENS = slice(None)


def masked_attention(
    queries: Tensor,  # [B, N queries, heads, head size], as is the result
    keys: Tensor,  # [B, N keys, heads, head size]
    values: Tensor,
    visible: Tensor,  # [B or 1, 1, N queries, N keys], true where the query sees the key
    dropout: float = 0.0,
    bias: Tensor | None = None,  # is added to the scores
) -> Tensor:
    mask = torch.where(visible, 0.0 if bias is None else bias, -math.inf).to(queries.dtype)
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    attended = functional.scaled_dot_product_attention(queries, keys, values, mask, dropout)
    return attended.transpose(1, 2)


def block_norm(spec: ModelSpec) -> nn.Module:
    return (nn.RMSNorm if spec.rms_norm else nn.LayerNorm)(spec.width, spec.norm_eps)


class StateEncoder(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.convs = nn.ModuleList(
            nn.Conv2d(source[0], conv.channels, conv.kernel, conv.stride)
            for conv, source in spec.conv_layers
        )
        sizes = [spec.n_state_features, *(layer.width for layer in spec.dense)]
        self.dense = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        self.project = nn.Linear(sizes[-1], spec.width)

    def forward(self, states: Tensor) -> Tensor:
        """[B, T, *state_shape] -> [B, T, D]"""
        parts, convs, rows = self.spec.state_parts, iter(self.convs), states.flatten(0, 1)
        pieces = rows.split([part.size for part in parts], 1) if self.spec.parts else [rows]
        features = [self._features(*each, convs) for each in zip(pieces, parts, strict=True)]
        x = torch.cat(features, 1) if len(features) > 1 else features[0]
        x = x.unflatten(0, states.shape[:2])
        for dense, dense_spec in zip(self.dense, self.spec.dense, strict=True):
            x = ACTIVATIONS[dense_spec.activation](dense(x))
            if dense_spec.norm:
                x = functional.layer_norm(x, x.shape[-1:], eps=EMBED_NORM_EPS)
        return ACTIVATIONS[self.spec.state_activation](self.project(x))

    def _features(self, x: Tensor, part: StatePart, convs: Iterator[nn.Module]) -> Tensor:
        """[N, ...] -> [N, part.n_features]. It takes as many of `convs` as the part has."""
        if part.choices:
            return Choices(part.choices, [0] * part.size).one_hot(x).to(x.dtype)
        if part.convs and x.ndim == 2:
            x = x.unflatten(1, part.shape).movedim(-1, 2).flatten(1, 2)  # [N, channels, H, W]
        for layer in part.convs:
            x = self.convolve(x, next(convs), layer)
        return x.flatten(1)

    def convolve(self, x: Tensor, conv: nn.Module, layer: ConvLayer) -> Tensor:
        return ACTIVATIONS[layer.activation](conv(x))


class Block(nn.Module):
    """Self-attention and then an MLP, each with its norm and its residual connection."""

    # A subclass may compute these in another way.
    linear: Callable[..., Tensor] = staticmethod(functional.linear)
    attention: Callable[..., Tensor] = staticmethod(masked_attention)

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.attention_norm = block_norm(spec)
        self.qkv = nn.Linear(spec.width, 3 * spec.width)
        self.attention_out = nn.Linear(spec.width, spec.width)
        self.mlp_norm = block_norm(spec)
        self.mlp_in = nn.Linear(spec.width, spec.hidden_width * (1 + spec.gated_mlp))
        self.mlp_out = nn.Linear(spec.hidden_width, spec.width)
        self.positions = RelativePositions(spec) if spec.relative_positions else None
        # Each head's span is a share of the context. It starts at the whole, because keys beyond
        # the span give no gradient that could widen it.
        self.spans = nn.Parameter(torch.ones(spec.n_heads)) if spec.span_ramp else None
        self.attention_gate = GRUGate(spec.width) if spec.gated else None
        self.mlp_gate = GRUGate(spec.width) if spec.gated else None

    def forward(
        self,
        x: Tensor,  # [B, N, D]
        visible: Tensor,  # [B or 1, 1, N wanted, N], true where a wanted token sees another
        dropout: float = 0.0,
        wanted: slice = ALL_TOKENS,  # the tokens that get an output
        both_ways: bool = False,  # whether `visible` lets tokens see later ones
    ) -> Tensor:
        if self.spec.post_norm:
            attended = self.self_attention(x, visible, dropout, wanted, both_ways)
            x = self.attention_norm(self.residual(None, x[:, wanted], attended, dropout))
            return self.mlp_norm(self.residual(None, x, self.mlp(x), dropout))
        attended = self.self_attention(self.attention_norm(x), visible, dropout, wanted, both_ways)
        x = self.residual(self.attention_gate, x[:, wanted], attended, dropout)
        return self.residual(self.mlp_gate, x, self.mlp(self.mlp_norm(x)), dropout)

    def self_attention(
        self,
        x: Tensor,
        visible: Tensor,
        dropout: float = 0.0,
        wanted: slice = ALL_TOKENS,
        both_ways: bool = False,
    ) -> Tensor:
        queries, keys, values, bias = self._attention_inputs(x, wanted, both_ways)
        attended = self.attention(queries, keys, values, visible, dropout, bias)
        return self.attention_out(attended.flatten(2))

    def attention_weights(self, x: Tensor, visible: Tensor) -> Tensor:
        """From the block's input: [B, heads, N queries, N keys]."""
        queries, keys, _, bias = self._attention_inputs(
            x if self.spec.post_norm else self.attention_norm(x), ALL_TOKENS, both_ways=False
        )
        # If each key's value is its own one-hot row, attention returns its weights.
        rows = torch.eye(x.shape[1]).to(x)[:, None].expand(len(x), -1, self.spec.n_heads, -1)
        return masked_attention(queries, keys, rows, visible, bias=bias).transpose(1, 2)

    def mlp(self, x: Tensor) -> Tensor:
        activation, hidden = ACTIVATIONS[self.spec.activation], self.mlp_in(x)
        if self.spec.gated_mlp:
            gate, values = hidden.chunk(2, -1)
            return self.mlp_out(activation(gate) * values)
        return self.mlp_out(activation(hidden))

    def residual(self, gate: nn.Module | None, x: Tensor, update: Tensor, dropout: float) -> Tensor:
        if gate is None:
            return x + functional.dropout(update, dropout)
        return gate(x, functional.dropout(update.relu(), dropout))

    def _attention_inputs(
        self, x: Tensor, wanted: slice, both_ways: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The queries, keys, values and bias of `masked_attention`."""
        # Every token gives a key and a value, but only the wanted ones need a query.
        inputs = x[:, wanted].contiguous(), x, x
        qkv = map(self.linear, inputs, self.qkv.weight.chunk(3), self.qkv.bias.chunk(3))
        queries, keys, values = (part.unflatten(-1, (self.spec.n_heads, -1)) for part in qkv)
        bias = None
        if self.spec.scores_by_distance:
            bias = self._distance_scores(queries, x.shape[1], wanted, both_ways)
        if self.positions is not None:
            queries = queries + self.positions.content_bias.to(queries.dtype)
        return queries, keys, values, bias

    def _distance_scores(
        self, queries: Tensor, n_keys: int, wanted: slice, both_ways: bool
    ) -> Tensor:
        """[B or 1, heads, N queries, N keys]. A key that is not visible gets any score."""
        farthest = min(n_keys, self.spec.window_steps * self.spec.tokens_per_step) - 1
        lowest = -farthest if both_ways else 0
        distances = torch.arange(lowest, farthest + 1, device=queries.device)
        scores = queries.new_zeros(())
        if self.positions is not None:
            scores = self.positions(queries, distances)
        if self.spans is not None:
            scores = scores + log_span_mask(self.spec, self.spans, distances)[None]
        token = torch.arange(n_keys, device=queries.device)
        index = (token[wanted, None] - token).clamp(lowest, farthest) - lowest
        rows = (*scores.shape[:2], len(index), -1)
        return scores.expand(rows).gather(-1, index.expand(rows))
