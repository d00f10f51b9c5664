"""Faster ways to train the models of `fastdt.models`: the same function of the same parameters."""

import math
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fastdt.models.decision_transformer import DecisionTransformer, roll_rows
from fastdt.models.layers import ALL_TOKENS, Block, StateEncoder, masked_attention
from fastdt.spec import ConvLayer
from fastdt.training.parts import fused
from fastdt.training.parts.dropout import QuickDropout, add_dropped, dropped

_FEW_KEYS = 256


def fuse[Model: nn.Module](model: Model) -> Model:
    """Makes one of fastdt's models train as fast as it does in `fastdt.train`, and returns it.

    The model is changed in place and keeps its parameters, so its optimiser and `state_dict` still
    fit. Modules of your own subclasses are left as they are. On a CPU, dropout masks then come
    from a generator of each thread's own, which `torch.manual_seed` does not reach.
    """
    for module in model.modules():
        module.__class__ = _FUSED.get(type(module), type(module))
    return model


def fused_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    dropout: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """`masked_attention`, by the quickest route for these tensors."""
    has_few_keys = keys.shape[1] <= _FEW_KEYS
    if bias is None and has_few_keys and fused.suits(queries, keys.shape[-1]):
        return fused.Attention.apply(*fused.contiguous(queries, keys, values), visible, dropout)
    # PyTorch's own CPU kernel has no dropout, and its backward pass is slow on few keys.
    if queries.is_cpu and (dropout or (queries.requires_grad and has_few_keys)):
        mask = torch.where(visible, 0.0 if bias is None else bias, -math.inf).to(queries.dtype)
        queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
        scores = (queries / math.sqrt(queries.shape[-1])) @ keys.mT
        return (dropped(scores.add_(mask).softmax(-1), dropout) @ values).transpose(1, 2)
    return masked_attention(queries, keys, values, visible, dropout, bias)


class FusedStateEncoder(StateEncoder):
    def convolve(self, x: Tensor, conv: nn.Module, layer: ConvLayer) -> Tensor:
        if layer.activation == "relu" and isinstance(conv, nn.Conv2d) and fused.can_bypass(conv):
            widths = layer.kernel * conv.in_channels, conv.out_channels
            if fused.suits(conv.weight, *widths):
                return fused.ReluConv.apply(x, conv.weight, conv.bias, layer.stride)
        return super().convolve(x, conv, layer)


class FusedBlock(Block):
    linear = staticmethod(fused.linear)

    def forward(
        self,
        x: Tensor,
        visible: Tensor,
        dropout: float = 0.0,
        wanted: slice = ALL_TOKENS,
        both_ways: bool = False,
    ) -> Tensor:
        attention = self.attention_norm, self.qkv, self.attention_out
        layers: tuple[Any, ...] = *attention, self.mlp_norm, self.mlp_in, self.mlp_out
        if not (self._is_one_kernel(x, wanted) and all(map(fused.can_bypass, layers))):
            return super().forward(x, visible, dropout, wanted, both_ways)
        inputs = fused.contiguous(x, *(p for layer in layers for p in (layer.weight, layer.bias)))
        return fused.OneHeadBlock.apply(*inputs, visible, dropout, wanted, self.spec.norm_eps)

    def _is_one_kernel(self, x: Tensor, wanted: slice) -> bool:
        spec, tokens = self.spec, range(x.shape[1])
        return (
            (spec.n_heads, spec.activation) == (1, "relu")
            and not (spec.post_norm or spec.gated or spec.gated_mlp or spec.scores_by_distance)
            and fused.suits_product(x, spec.width, spec.hidden_width)
            and len(tokens[wanted]) * tokens[wanted].step == len(tokens) <= _FEW_KEYS
        )

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor | None,  # None asks for FlashAttention, which makes its own causal mask.
        dropout: float,
        bias: Tensor | None = None,
    ) -> Tensor:
        if visible is not None:
            return fused_attention(queries, keys, values, visible, dropout, bias)
        from fastdt_kernels import flash_attention

        window, per_step = self.spec.window_steps, self.spec.tokens_per_step
        return flash_attention(
            queries, keys, values, window=window, tokens_per_step=per_step, dropout=dropout
        )

    def self_attention(
        self,
        x: Tensor,
        visible: Tensor,
        dropout: float = 0.0,
        wanted: slice = ALL_TOKENS,
        both_ways: bool = False,
    ) -> Tensor:
        """With one head, two products a token are enough, where the plain block makes four.

        The query and key matrices fold into one, and so do the value and output matrices. The
        key's bias adds the same number to all of a query's scores, which the softmax ignores.
        """
        spec = self.spec
        if not (self.training and x.is_cpu and spec.n_heads == 1) or spec.scores_by_distance:
            return super().self_attention(x, visible, dropout, wanted, both_ways)
        (query, key, value), out = self.qkv.weight.chunk(3), self.attention_out
        query_bias, _, value_bias = self.qkv.bias.chunk(3)
        queries = fused.linear(x[:, wanted].contiguous(), key.T @ query, query_bias @ key)
        values = fused.linear(x, out.weight @ value, out.weight @ value_bias)
        queries, keys, values = (part.unsqueeze(2) for part in (queries, x, values))
        return self.attention(queries, keys, values, visible, dropout).squeeze(2) + out.bias

    def mlp(self, x: Tensor) -> Tensor:
        first, second = self.mlp_in, self.mlp_out
        if self.spec.activation != "relu" or self.spec.gated_mlp:
            return super().mlp(x)
        rows = x.flatten(0, 1)
        fusable = fused.can_bypass(first) and fused.can_bypass(second)
        if fusable and fused.suits_product(x, *first.weight.shape):
            inputs = fused.contiguous(rows, first.weight, first.bias, second.weight, second.bias)
            return fused.ReluMlp.apply(*inputs).view(x.shape)
        return second(first(rows).relu_()).view(x.shape)

    def residual(self, gate: nn.Module | None, x: Tensor, update: Tensor, dropout: float) -> Tensor:
        if gate is None:
            return add_dropped(x, update, dropout)
        return gate(x, dropped(update.relu(), dropout))


class FusedDecisionTransformer(DecisionTransformer):
    def transform(self, x: Tensor, mask: Tensor, wanted: slice) -> Tensor:
        can_flash = all(isinstance(block, FusedBlock) for block in self.blocks)
        if not (can_flash and _suits_flash_attention(x)) or self.spec.scores_by_distance:
            return super().transform(x, mask, wanted)
        # FlashAttention takes no mask, so the padding moves to the end, where no token sees it.
        n_padded = self.spec.tokens_per_step * (~mask).sum(1)
        x = roll_rows(self.embed_dropout(x), -n_padded)
        for block in self.blocks:
            x = block(x, None, self.dropout if self.training else 0.0)
        return self.final_norm(roll_rows(x, n_padded)[:, wanted])


def _suits_flash_attention(x: Tensor) -> bool:
    """It needs half precision on a GPU, and Triton, which PyTorch's Windows builds lack."""
    half = x.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled("cuda")
    return x.is_cuda and half and find_spec("triton") is not None


_FUSED: dict[type[nn.Module], type[nn.Module]] = {
    nn.Dropout: QuickDropout,
    StateEncoder: FusedStateEncoder,
    Block: FusedBlock,
    DecisionTransformer: FusedDecisionTransformer,
}
