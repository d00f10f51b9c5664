"""Layers and their gradients in fastdt's own kernels, for training on one CPU thread."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fastdt._engine import TrainingKernels, instruction_sets
from fastdt.models.dropout import draw_noise, last_dropped

_LANES = 16  # every width must be a multiple
_kernels = TrainingKernels.create(instruction_sets()[0])


def suits(x: Tensor, *widths: int) -> bool:
    """Where an op has several threads, PyTorch's kernels share them and these would not."""
    return (
        x.requires_grad
        and torch.is_grad_enabled()
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.get_num_threads() == 1
        and all(size % _LANES == 0 for size in widths)
        and x.numel() > 0
    )


def _view(x: Tensor | None) -> Any:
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
    arrays = _view(result), _view(left), _view(right), _view(bias), _view(gate)
    _kernels.multiply(*arrays, relu, sparse)
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if suits(x, *weight.shape):
        return _Linear.apply(x.flatten(0, -2).contiguous(), weight, bias).unflatten(0, x.shape[:-1])
    return functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """Unlike a BLAS call, it makes no pass over the result to clear it or to add the bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, at_output: Tensor) -> tuple[Tensor, ...]:
        (x, weight), at_output = ctx.saved_tensors, at_output.contiguous()
        return _product(at_output, weight), _product(at_output.T, x), at_output.sum(0)


class ReluMlp(torch.autograd.Function):
    """Four of its six products skip the hidden values that are zero: half at first, more later."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight_in: Tensor,
        bias_in: Tensor,
        weight_out: Tensor,
        bias_out: Tensor,
    ) -> Tensor:
        """x: [tokens, D], contiguous."""
        hidden = _product(x, weight_in.T, bias_in, relu=True)
        ctx.save_for_backward(x, hidden, weight_in, weight_out)
        return _product(hidden, weight_out.T, bias_out, sparse=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, at_output: Tensor) -> tuple[Tensor, ...]:
        (x, hidden, weight_in, weight_out), at_output = ctx.saved_tensors, at_output.contiguous()
        at_hidden = _product(at_output, weight_out, gate=hidden)
        return (
            _product(at_hidden, weight_in, sparse=True),
            _product(at_hidden.T, x, sparse=True),
            at_hidden.sum(0),
            _product(hidden.T, at_output, sparse=True).T.contiguous(),
            at_output.sum(0),
        )


class ReluConv(torch.autograd.Function):
    """A convolution and its ReLU. The products skip the zeros of this ReLU and the one before."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        inputs = _channels_last(images), _channels_last(weight)
        if images.requires_grad:
            sizes = ((size - weight.shape[-1]) // stride + 1 for size in images.shape[2:])
            output = images.new_empty(len(images), *sizes, len(weight))
            _kernels.relu_conv([*map(_view, (*inputs, output))], stride, _view(bias))
        else:  # the observations, which need have no zeros
            output = _channels_last(torch.conv2d(images, weight, bias, stride).relu_())
        ctx.save_for_backward(*inputs, output)
        ctx.stride = stride
        return output.movedim(-1, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, at_output: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, _ = saved = ctx.saved_tensors
        at_images = torch.zeros_like(images) if ctx.needs_input_grad[0] else None
        at_weight, at_bias = torch.zeros_like(weight), weight.new_zeros(len(weight))
        gradients = map(_view, (at_images, at_weight, _channels_last(at_output), at_bias))
        _kernels.relu_conv_backward([*map(_view, saved)], ctx.stride, *gradients)
        if at_images is not None:
            at_images = at_images.movedim(-1, 1)
        return at_images, at_weight.movedim(-1, 1), at_bias, None


class Attention(torch.autograd.Function):
    """`masked_attention`, one head at a time in the cache, and only as far as each query sees."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, dropout: float
    ) -> Tensor:
        """The first three are contiguous."""
        (n_rows, n_queries, n_heads, _), n_keys = queries.shape, keys.shape[1]
        visible = visible.expand(n_rows, 1, n_queries, n_keys).contiguous()
        noise = None
        if dropout:  # the same as PyTorch's path would draw, and a vector of slack
            noise = np.append(draw_noise(n_heads * visible.numel()), np.zeros(_LANES, np.int16))
        mixed = torch.empty_like(queries)
        weights = queries.new_empty(n_rows, n_heads, n_queries, n_keys + -n_keys % _LANES)
        ctx.save_for_backward(queries, keys, values, mixed, weights)
        ctx.n_reached, ctx.scale = np.empty((n_rows, n_queries), np.int32), 1 / (1 - dropout)
        *arrays, saved = map(_view, (queries, keys, values, mixed, weights))
        _kernels.attend(
            arrays, saved, ctx.n_reached, ctx.scale, _view(visible), noise, last_dropped(dropout)
        )
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, at_mixed: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [torch.empty_like(x) for x in ctx.saved_tensors[:3]]
        *arrays, saved = map(_view, ctx.saved_tensors)
        views = [_view(x) for x in (*gradients, at_mixed.contiguous())]
        _kernels.attend_backward(arrays, saved, ctx.n_reached, ctx.scale, views)
        return *gradients, None, None
