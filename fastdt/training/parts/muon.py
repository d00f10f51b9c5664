"""Muon (Jordan et al., 2024), which steps along each matrix's orthogonalised momentum.

`torch.optim.Muon` always computes in bfloat16. On a CPU with no instructions for that, its step
takes several times as long as the forward and backward passes together.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95
_POLYNOMIAL = 3.4445, -4.775, 2.0315  # Five rounds of it bring singular values near 1.
_ROUNDS = 5
_ADAMW_RMS = 0.2  # Steps of this size let one learning rate serve both optimisers.


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            if (gradient := matrix.grad) is None:
                continue
            if not (state := self.state[matrix]):
                state["momentum_buffer"] = torch.zeros_like(matrix)
            momentum = state["momentum_buffer"].lerp_(gradient, 1 - _MOMENTUM)
            direction = _orthogonalized(gradient.lerp(momentum, _MOMENTUM))  # Nesterov's
            size = group["lr"] * _ADAMW_RMS * max(matrix.shape) ** 0.5
            matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=size)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration, on the side that has the smaller Gram matrix."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    has_bfloat16 = not matrix.is_cpu or torch.cpu.get_capabilities().get("avx512_bf16")
    x = (matrix / matrix.norm().clamp(min=1e-7)).to(torch.bfloat16 if has_bfloat16 else None)
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
