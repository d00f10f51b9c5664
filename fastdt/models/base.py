"""What every model has: its spec, its stack of blocks, and a way into and out of a `Checkpoint`."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor, nn

from fastdt.bins import EMPTY_LOGIT
from fastdt.checkpoint import Checkpoint, Weights
from fastdt.spec import PolicySpec

_TOLERANCE = 2e-5  # as a share of the largest output, or of 1: sums in another order stay within it
_MOST_EXAMPLE_STEPS = 64


class BaseTransformer[Spec: PolicySpec](nn.Module, ABC):
    spec_type: type[Spec]
    blocks: nn.ModuleList

    def __init__(self, spec: Spec, dropout: float = 0.0) -> None:
        super().__init__()
        self.spec, self.dropout = spec, dropout
        self.embed_dropout = nn.Dropout(dropout)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, dropout: float = 0.0) -> Self:
        # The random initial weights must not advance the user's generator. The meta device would
        # avoid them too, but takes seconds to import.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model = cls(checkpoint.spec(cls.spec_type), dropout)
        weights = {name: torch.tensor(weight) for name, weight in checkpoint.weights.items()}
        model.load_state_dict(weights, assign=True)
        return model.eval()

    def weights(self) -> Weights:
        """A copy of the parameters, for a `Checkpoint`.

        A checkpoint holds no code, so this refuses a module that gives other outputs than fastdt's
        own model with these weights. A subclass or a hook can cause that.
        """
        weights, shapes = self.unchecked_weights(), self.spec.weight_shapes()
        # A checkpoint itself refuses weights that do not fit.
        if all(name in weights and weights[name].shape == shapes[name] for name in shapes):
            self._compare_with_stock({name: torch.from_numpy(weights[name]) for name in shapes})
        return weights

    def unchecked_weights(self) -> Weights:
        """`weights` without the comparison, for trainers, which know what their module computes."""
        return {
            name: value.float().cpu().numpy().copy() for name, value in self.state_dict().items()
        }

    def run_blocks(self, x: Tensor, visible: Tensor, wanted: slice) -> Tensor:
        """[B, N, D] -> [B, N wanted, D]. `visible` is [B or 1, 1, N, N]."""
        dropout = self.dropout if self.training else 0.0
        x, (*lower, last) = self.embed_dropout(x), self.blocks
        for block in lower:
            x = block(x, visible, dropout)
        return last(x, visible[:, :, wanted], dropout, wanted)

    @abstractmethod
    def _example_inputs(self, n_steps: int) -> tuple[Tensor, ...]:
        """Random arguments for `forward`."""

    @torch.no_grad()
    def _compare_with_stock(self, weights: dict[str, Tensor]) -> None:
        kind = next(base for base in type(self).__mro__ if BaseTransformer in base.__bases__)
        like = next(self.parameters())
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            stock = kind(self.spec)
            inputs = stock._example_inputs(min(self.spec.context, _MOST_EXAMPLE_STEPS))
        stock.load_state_dict(weights, assign=True)
        inputs = tuple(x.to(like if x.is_floating_point() else like.device) for x in inputs)
        modes = {module: module.training for module in self.modules()}
        try:
            with torch.autocast(like.device.type, enabled=False):
                stored, live = stock.to(like).eval()(*inputs), self.eval()(*inputs)
        finally:
            for module, mode in modes.items():
                module.training = mode

        if not isinstance(live, Tensor) or live.shape != stored.shape:
            difference = "outputs of another form"
        else:
            size = stored.abs().masked_fill(stored <= EMPTY_LOGIT / 2, 0).max().clamp(min=1)
            error = (live - stored).abs().nan_to_num(torch.inf).max()
            limit = size * max(_TOLERANCE, 4 * torch.finfo(like.dtype).eps)
            if error <= limit or not stored.isfinite().all():
                return
            difference = f"outputs that differ by {error:.2g}"
        raise ValueError(
            f"this {type(self).__name__} cannot be saved: a checkpoint holds no code, and with the "
            f"same spec and weights fastdt's own {kind.__name__} gives {difference}. Describe the "
            "change in its ModelSpec, or use fastdt.trace"
        )


def initialize_as_gpt2(part: nn.Module) -> None:
    for module in part.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
