"""The parts that models are assembled from."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastdt.models import fused
from fastdt.models.dropout import add_dropped, dropped
from fastdt.models.long_memory import GRUGate, RelativePositions, log_span_mask
from fastdt.spec import EMBED_NORM_EPS, Activation, ModelSpec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "silu": functional.silu,
}

# Mixes queries, keys and values, each [B, N, heads, D / heads], into one more of that shape.
# If scores depend on distance, it also takes the keyword `bias`.
Attend = Callable[..., Tensor]


EVERY_TOKEN = slice(None)
_FEW_KEYS = 256


def masked_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    dropout: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """visible: [B or 1, 1, N queries, N keys], true where a key is seen. `bias` adds to scores."""
    if bias is None and keys.shape[1] <= _FEW_KEYS and fused.suits(queries, keys.shape[-1]):
        return fused.Attention.apply(*fused.contiguous(queries, keys, values), visible, dropout)
    mask = torch.where(visible, 0.0 if bias is None else bias, -math.inf).to(queries.dtype)
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    # PyTorch's fused CPU kernel has no dropout, and a backward pass that is slow on few keys.
    if queries.is_cpu and (dropout or (queries.requires_grad and keys.shape[2] <= _FEW_KEYS)):
        scores = (queries / math.sqrt(queries.shape[-1])) @ keys.mT
        weights = scores.add_(mask).softmax(-1)
        mixed = dropped(weights, dropout) @ values
    else:
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, dropout)
    return mixed.transpose(1, 2)


class StateEncoder(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.convs = nn.ModuleList(
            nn.Conv2d(source[0], conv.channels, conv.kernel, conv.stride)
            for conv, source in zip(spec.convs, spec.feature_shapes, strict=False)
        )
        sizes = [math.prod(spec.feature_shapes[-1]), *(layer.width for layer in spec.dense)]
        self.dense = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        self.project = nn.Linear(sizes[-1], spec.width)

    def forward(self, states: Tensor) -> Tensor:
        """[B, T, *state_shape] -> [B, T, D]"""
        x = states.flatten(0, 1)
        for conv, conv_spec in zip(self.convs, self.spec.convs, strict=True):
            assert isinstance(conv, nn.Conv2d)
            widths = conv_spec.kernel * conv.in_channels, conv.out_channels
            fusable = conv_spec.activation == "relu" and fused.can_bypass(conv)
            if fusable and fused.suits(conv.weight, *widths):
                x = fused.ReluConv.apply(x, conv.weight, conv.bias, conv_spec.stride)
            else:
                x = ACTIVATIONS[conv_spec.activation](conv(x))
        x = x.reshape(*states.shape[:2], -1)
        for dense, dense_spec in zip(self.dense, self.spec.dense, strict=True):
            x = ACTIVATIONS[dense_spec.activation](dense(x))
            if dense_spec.norm:
                x = functional.layer_norm(x, x.shape[-1:], eps=EMBED_NORM_EPS)
        return ACTIVATIONS[self.spec.state_activation](self.project(x))


class Block(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.attention_norm = nn.LayerNorm(spec.width, spec.norm_eps)
        self.qkv = nn.Linear(spec.width, 3 * spec.width)
        self.attention_out = nn.Linear(spec.width, spec.width)
        self.mlp_norm = nn.LayerNorm(spec.width, spec.norm_eps)
        self.mlp_in = nn.Linear(spec.width, spec.hidden_width)
        self.mlp_out = nn.Linear(spec.hidden_width, spec.width)
        self.positions = RelativePositions(spec) if spec.relative_positions else None
        # Shares of the context. A key past its head's ramp gives no gradient, so they start wide.
        self.spans = nn.Parameter(torch.ones(spec.n_heads)) if spec.span_ramp else None
        self.attention_gate = GRUGate(spec.width) if spec.gated else None
        self.mlp_gate = GRUGate(spec.width) if spec.gated else None

    def forward(
        self,
        x: Tensor,  # [B, N, D]
        mix: Attend,
        dropout: float = 0.0,
        wanted: slice = EVERY_TOKEN,  # every token is attended to, but only these get an output
        both_ways: bool = False,  # `mix` also lets tokens see later ones
    ) -> Tensor:
        def merge(gate: GRUGate | None, stream: Tensor, update: Tensor) -> Tensor:
            if gate is None:
                return add_dropped(stream, update, dropout)
            return gate(stream, dropped(update.relu(), dropout))

        if self.spec.post_norm:
            x = self.attention_norm(
                merge(None, x[:, wanted], self.attend(x, mix, wanted, both_ways))
            )
            return self.mlp_norm(merge(None, x, self.mlp(x)))
        attended = self.attend(self.attention_norm(x), mix, wanted, both_ways)
        x = merge(self.attention_gate, x[:, wanted], attended)
        return merge(self.mlp_gate, x, self.mlp(self.mlp_norm(x)))

    def attend(
        self, x: Tensor, mix: Attend, wanted: slice = EVERY_TOKEN, both_ways: bool = False
    ) -> Tensor:
        spec, asking = self.spec, x[:, wanted].contiguous()
        if self.training and spec.n_heads == 1 and x.is_cpu and not spec.scores_by_distance:
            return self._attend_folded(asking, x, mix)
        # Three products, since the thirds of one would have to be copied apart and back.
        weights, biases = self.qkv.weight.chunk(3), self.qkv.bias.chunk(3)
        qkv = map(fused.linear, (asking, x, x), weights, biases)
        queries, keys, values = (part.unflatten(-1, (spec.n_heads, -1)) for part in qkv)
        if spec.scores_by_distance:
            mix = partial(mix, bias=self._distance_scores(queries, x.shape[1], wanted, both_ways))
        if self.positions is not None:
            queries = queries + self.positions.content_bias.to(queries.dtype)
        return self.attention_out(mix(queries, keys, values).flatten(2))

    def _distance_scores(
        self, queries: Tensor, n_keys: int, wanted: slice, both_ways: bool
    ) -> Tensor:
        """[B or 1, heads, N queries, N keys]. Keys that `mix` hides get any score."""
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

    def _attend_folded(self, asking: Tensor, x: Tensor, mix: Attend) -> Tensor:
        """The same function of the same weights, with two products a token rather than four.

        The key's bias adds one number to all of a query's scores, which the softmax ignores.
        """
        (query, key, value), out = self.qkv.weight.chunk(3), self.attention_out
        query_bias, _, value_bias = self.qkv.bias.chunk(3)
        queries = fused.linear(asking, key.T @ query, query_bias @ key)
        values = fused.linear(x, out.weight @ value, out.weight @ value_bias)
        return mix(*(part.unsqueeze(2) for part in (queries, x, values))).squeeze(2) + out.bias

    def mlp(self, x: Tensor) -> Tensor:
        rows, activation = x.flatten(0, 1), self.spec.activation
        first, second = self.mlp_in, self.mlp_out
        fusable = activation == "relu" and fused.can_bypass(first) and fused.can_bypass(second)
        if fusable and fused.suits_product(x, first.weight):
            inputs = fused.contiguous(rows, first.weight, first.bias, second.weight, second.bias)
            return fused.ReluMlp.apply(*inputs).view(x.shape)
        hidden = first(rows)
        hidden = hidden.relu_() if activation == "relu" else ACTIVATIONS[activation](hidden)
        return second(hidden).view(x.shape)
