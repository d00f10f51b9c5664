"""Lets gradients flow through results that the engine computed, for loops that leave them on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class Recomputed(torch.autograd.Function):
    """Only a backward pass runs the model's own code, as activation checkpointing does."""

    @staticmethod
    def forward(
        ctx: Any,
        results: Sequence[Tensor],
        recompute: Callable[[Sequence[Tensor]], Sequence[Tensor]],  # from the arguments
        n_arguments: int,
        *inputs: Tensor,  # the arguments, and then the weights
    ) -> tuple[Tensor, ...]:
        # A loop goes on writing into its buffers, so the arguments are copied.
        ctx.arguments = [x.clone() for x in inputs[:n_arguments]]
        ctx.recompute = recompute
        ctx.save_for_backward(*inputs[n_arguments:])  # a change to one of these is then an error
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *at_results: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        with torch.enable_grad():
            arguments = [
                x.detach().requires_grad_(on) for x, on in zip(ctx.arguments, needed, strict=False)
            ]
            pairs = zip(ctx.recompute(arguments), at_results, strict=True)
            results, weights = zip(*((x, at) for x, at in pairs if at is not None), strict=True)
        inputs = [x for x, on in zip([*arguments, *ctx.saved_tensors], needed, strict=True) if on]
        gradients = iter(torch.autograd.grad(results, inputs, weights, allow_unused=True))
        return None, None, None, *(next(gradients) if on else None for on in needed)
