"""Layers and their gradients in fastdt's own kernels, for training on one CPU thread."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fastdt._engine import TrainingKernels
from fastdt._util.instruction_set import instruction_set
from fastdt.training.parts.dropout import draw_noise, last_dropped, mask_of

_LANES = 16  # Every width must be a multiple of this.
_FEWEST_ROWS = 128  # With fewer rows, packing the weights on each call costs more than it saves.


def suits(x: Tensor, *widths: int) -> bool:
    """Whether the kernels can take x. They use one thread, so with more PyTorch's are faster."""
    return (
        x.requires_grad
        and torch.is_grad_enabled()
        and not _is_transformed()
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.get_num_threads() == 1
        and all(size % _LANES == 0 for size in widths)
        and x.numel() > 0
    )


def suits_product(x: Tensor, *widths: int) -> bool:
    return suits(x, *widths) and x.numel() >= _FEWEST_ROWS * x.shape[-1]


def can_bypass(layer: nn.Module) -> bool:
    """Whether a call uses only the layer's weight and bias, with no hook or adapter."""
    hooked = layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks
    return type(layer) in (nn.Linear, nn.Conv2d, nn.LayerNorm) and not hooked


def _is_transformed() -> bool:
    """torch.compile and torch.func pass tensors that have no memory to give a kernel."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def _kernels() -> TrainingKernels:
    return TrainingKernels.create(instruction_set())


def _array(x: Tensor | None) -> Any:
    return None if x is None else x.detach().numpy()


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def _product(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    sparse: bool = False,
    gate: Tensor | None = None,
) -> Tensor:
    result = left.new_empty(len(left), right.shape[1])
    arrays = _array(result), _array(left), _array(right), _array(bias), _array(gate)
    _kernels().multiply(*arrays, relu, sparse)
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if suits_product(x, *weight.shape):
        return _Linear.apply(*contiguous(x.flatten(0, -2), weight, bias)).unflatten(0, x.shape[:-1])
    return functional.linear(x, weight, bias)


def contiguous(*tensors: Tensor) -> list[Tensor]:
    return [x.contiguous() for x in tensors]


class _Fused(torch.autograd.Function):
    """A layer whose `forward` saves its `n_inputs` differentiable inputs before anything else.

    `gradients(ctx, grad_output, *saved)` is its backward pass in the kernels. That cannot be
    differentiated again, so `plain(ctx, *other_saved, *inputs)` gives the layer in PyTorch's ops.
    """

    n_inputs: int
    gradients: Callable[..., tuple[Tensor | None, ...]]
    plain: Callable[..., Tensor]

    @classmethod
    def backward(cls, ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # Activation checkpointing hands them out only once.
        if torch.is_grad_enabled():  # The caller passed create_graph=True.
            plain = partial(cls.plain, ctx, *saved[cls.n_inputs :])
            gradients = torch.func.vjp(plain, *saved[: cls.n_inputs])[1](grad_output)
        else:
            gradients = cls.gradients(ctx, grad_output, *saved)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - cls.n_inputs)


class _Linear(_Fused):
    """Unlike a BLAS call, it makes no pass over the result to clear it or to add the bias."""

    n_inputs = 3

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        return _product(x, weight.T, bias)

    @staticmethod
    def gradients(ctx: Any, grad_output: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        (x, weight, _), grad_output = saved, grad_output.contiguous()
        return _product(grad_output, weight), _product(grad_output.T, x), grad_output.sum(0)

    @staticmethod
    def plain(ctx: Any, *inputs: Tensor) -> Tensor:
        return functional.linear(*inputs)


class ReluMlp(_Fused):
    """An MLP. Four of its six products, forward and backward, skip the ReLU's zeros."""

    n_inputs = 5

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        x, weight_in, bias_in, weight_out, bias_out = inputs  # contiguous, and x is [tokens, D]
        hidden = _product(x, weight_in.T, bias_in, relu=True)
        ctx.save_for_backward(*inputs, hidden)
        return _product(hidden, weight_out.T, bias_out, sparse=True)

    @staticmethod
    def gradients(ctx: Any, grad_output: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        (x, weight_in, _, weight_out, _, hidden), grad_output = saved, grad_output.contiguous()
        grad_hidden = _product(grad_output, weight_out, gate=hidden)
        return (
            _product(grad_hidden, weight_in, sparse=True),
            _product(grad_hidden.T, x, sparse=True),
            grad_hidden.sum(0),
            _product(hidden.T, grad_output, sparse=True).T.contiguous(),
            grad_output.sum(0),
        )

    @staticmethod
    def plain(ctx: Any, hidden: Tensor, *inputs: Tensor) -> Tensor:
        return functional.linear(functional.linear(*inputs[:3]).relu(), *inputs[3:])


class ReluConv(_Fused):
    """A convolution and its ReLU. The products skip the zeros of this ReLU and the one before."""

    n_inputs = 3

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        if ctx.needs_input_grad[0]:
            sizes = ((size - weight.shape[-1]) // stride + 1 for size in images.shape[2:])
            output = images.new_empty(len(images), *sizes, len(weight))
            arrays = _channels_last(images), _channels_last(weight), output
            _kernels().relu_conv([*map(_array, arrays)], stride, _array(bias.contiguous()))
        else:  # These are the observations, which may have no zeros to skip.
            output = _channels_last(torch.conv2d(images, weight, bias, stride).relu_())
        ctx.save_for_backward(images, weight, bias, output)
        ctx.stride = stride
        return output.movedim(-1, 1)

    @staticmethod
    def gradients(ctx: Any, grad_output: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, _ = arrays = *map(_channels_last, saved[:2]), saved[-1]
        grad_images = torch.zeros_like(images) if ctx.needs_input_grad[0] else None
        grad_weight, grad_bias = torch.zeros_like(weight), weight.new_zeros(len(weight))
        gradients = map(_array, (grad_images, grad_weight, _channels_last(grad_output), grad_bias))
        _kernels().relu_conv_backward([*map(_array, arrays)], ctx.stride, *gradients)
        if grad_images is not None:
            grad_images = grad_images.movedim(-1, 1)
        return grad_images, grad_weight.movedim(-1, 1), grad_bias

    @staticmethod
    def plain(ctx: Any, output: Tensor, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.conv2d(images, weight, bias, ctx.stride).relu()


def _weight_noise(size: int) -> NDArray[np.int16]:
    """The noise that `dropped` would draw, padded by one vector."""
    return np.append(draw_noise(size), np.zeros(_LANES, np.int16))


class Attention(_Fused):
    """`masked_attention`, one head at a time in the cache, and only as far as each query sees."""

    n_inputs = 3

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, dropout: float
    ) -> Tensor:
        """The queries, keys and values must be contiguous."""
        (n_rows, n_queries, n_heads, _), n_keys = queries.shape, keys.shape[1]
        visible = visible.expand(n_rows, 1, n_queries, n_keys).contiguous()
        noise = _weight_noise(n_heads * visible.numel()) if dropout else None
        attended = torch.empty_like(queries)
        weights = queries.new_empty(n_rows, n_heads, n_queries, n_keys + -n_keys % _LANES)
        ctx.save_for_backward(queries, keys, values, attended, weights, visible)
        ctx.n_reached, ctx.scale = np.empty((n_rows, n_queries), np.int32), 1 / (1 - dropout)
        *arrays, saved = map(_array, (queries, keys, values, attended, weights))
        _kernels().attend(
            arrays, saved, ctx.n_reached, ctx.scale, _array(visible), noise, last_dropped(dropout)
        )
        return attended

    @staticmethod
    def gradients(ctx: Any, grad_attended: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        gradients = [torch.empty_like(x) for x in saved[:3]]
        *arrays, weights, _ = map(_array, saved)
        views = [_array(x) for x in (*gradients, grad_attended.contiguous())]
        _kernels().attend_backward(arrays, weights, ctx.n_reached, ctx.scale, views)
        return tuple(gradients)

    @staticmethod
    def plain(
        ctx: Any, attended: Tensor, weights: Tensor, visible: Tensor, *inputs: Tensor
    ) -> Tensor:
        queries, keys, values = (x.transpose(1, 2) for x in inputs)
        scores = (queries @ keys.mT / math.sqrt(keys.shape[-1])).where(visible, -math.inf)
        kept = weights[..., : keys.shape[2]] > 0
        return (scores.softmax(-1) * kept * ctx.scale @ values).transpose(1, 2)


class OneHeadBlock(_Fused):
    """A whole block with layer norms first, one head and a ReLU, in one call each way."""

    n_inputs = 13

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """Takes x [B, N, D] and the block's parameters, all contiguous, and then its settings.

        `wanted` must pick evenly spaced tokens, even from one window to the next.
        """
        *inputs, visible, ctx.dropout, ctx.wanted, ctx.eps = arguments
        x, hidden_width = inputs[0], inputs[-2].shape[1]
        (n_rows, n_tokens, width), n_wanted = x.shape, visible.shape[2]
        visible = visible.expand(n_rows, 1, n_wanted, n_tokens).contiguous()
        output = x.new_empty(n_rows, n_wanted, width)
        ctx.noise, ctx.scale = None, 1 / (1 - ctx.dropout)
        if ctx.dropout:
            sizes = [output.numel()] * 2
            ctx.noise = [_weight_noise(visible.numel()), *map(draw_noise, sizes)]
        shapes = [  # of what the forward pass saves, as csrc/simd/training.h lists it
            (2, width, width),
            *[x.shape] * 2,
            *[output.shape] * 3,
            (n_rows, n_wanted, hidden_width),
            (n_rows, 1, n_wanted, n_tokens + -n_tokens % _LANES),
        ]
        saved = *inputs, *map(x.new_empty, shapes), visible
        ctx.save_for_backward(*saved)
        ctx.n_reached = np.empty((n_rows, n_wanted), np.int32)
        _kernels().run_block(OneHeadBlock._described(ctx, saved), _array(visible), _array(output))
        return output

    @staticmethod
    def gradients(ctx: Any, grad_output: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        gradients = tuple(map(torch.empty_like, saved[: OneHeadBlock.n_inputs]))
        grad_x, *grad_layers = map(_array, gradients)
        block = OneHeadBlock._described(ctx, saved)
        _kernels().run_block_backward(block, _array(grad_output.contiguous()), grad_x, grad_layers)
        return gradients

    @staticmethod
    def _described(ctx: Any, saved: tuple[Tensor, ...]) -> tuple[Any, ...]:
        x, *arrays = map(_array, saved[:-1])
        layers, left = arrays[:12], [*arrays[12:], ctx.n_reached]
        dropout = ctx.noise, last_dropped(ctx.dropout), ctx.scale
        return x, layers, left, *dropout, ctx.eps, range(x.shape[1])[ctx.wanted].start

    @staticmethod
    def plain(ctx: Any, *tensors: Tensor) -> Tensor:
        *_, weights, visible, x = tensors[:-12]
        norm, qkv, out, mlp_norm, mlp_in, mlp_out = zip(
            tensors[-12::2], tensors[-11::2], strict=True
        )

        def dropped(update: Tensor, index: int) -> Tensor:
            return update * mask_of(ctx.noise[index], update, ctx.dropout) if ctx.noise else update

        normed = functional.layer_norm(x, x.shape[-1:], *norm, ctx.eps)
        queries, *rest = functional.linear(normed, *qkv).unsqueeze(2).chunk(3, -1)
        attended = Attention.plain(ctx, x, weights, visible, queries[:, ctx.wanted], *rest)
        x = x[:, ctx.wanted] + dropped(functional.linear(attended.squeeze(2), *out), 1)
        normed = functional.layer_norm(x, x.shape[-1:], *mlp_norm, ctx.eps)
        return x + dropped(ReluMlp.plain(ctx, x, normed, *mlp_in, *mlp_out), 2)
