"""Lets gradients flow through results that the engine computed, for loops that leave them on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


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
        ctx.arguments = [(x, x.clone()) for x in inputs[:n_arguments]]
        ctx.recompute, ctx.weights = recompute, inputs[n_arguments:]
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *at_results: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, is_differentiated = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        arguments = []
        for (given, copy), is_needed in zip(ctx.arguments, needed, strict=False):
            if not (is_needed and is_differentiated):
                arguments.append(copy.detach().requires_grad_(is_needed))
            elif given.is_leaf and given.equal(copy):
                arguments.append(given)
            else:  # the gradients below would also flow through its history, and so count twice
                raise RuntimeError(
                    "fastdt cannot give second derivatives through this call's computed arguments. "
                    "Undo it first, with fastdt.accelerate(model, enabled=False)"
                )
        with torch.enable_grad():
            pairs = zip(ctx.recompute(arguments), at_results, strict=True)
            results, factors = zip(*((x, at) for x, at in pairs if at is not None), strict=True)
        inputs = [x for x, on in zip([*arguments, *ctx.weights], needed, strict=True) if on]
        with _without_hooks(inputs):
            found = torch.autograd.grad(
                results, inputs, factors, create_graph=is_differentiated, allow_unused=True
            )
        gradients = iter(found)
        return None, None, None, *(next(gradients) if on else None for on in needed)


@contextmanager
def _without_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """The outer backward pass calls them, once it has all of a tensor's gradient."""
    tables = [(x._backward_hooks, dict(x._backward_hooks)) for x in tensors if x._backward_hooks]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
