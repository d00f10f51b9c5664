"""What the launches of one run through a stage hand to each other."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastdt.compiler.ops import Columns
from fastdt_kernels import beams, embed


@dataclass
class StageRun:
    """One run through a stage. No kernel works in place, so its matrix is a set of tensors."""

    steps: Tensor  # [2, n]: environments (-1 for a spare row) and their timesteps
    prefix: bool = False  # the rows are the next window's known tokens, not the step's new ones
    places: embed.Places = field(init=False)
    beam_slots: beams.BeamSlots = field(init=False)  # a beam search has this instead of `places`
    is_known: Tensor | None = None  # [rows, 1], once an op of a prefix has needed it
    # [rows, width], or the parts of that, as an MLP leaves them for the next kernel to add up.
    values: dict[Columns, Tensor] = field(default_factory=dict)
    destinations: dict[Columns, Tensor] = field(default_factory=dict)  # for results, if given

    @property
    def n_tokens(self) -> int:
        """How many rows each environment has."""
        return next(iter(self.values.values())).shape[-2] // self.steps.shape[1]

    def write(self, columns: Columns, value: Tensor) -> None:
        self.values = {
            rest: _narrow(tensor, held, rest)
            for held, tensor in self.values.items()
            for rest in held.without(columns)
        } | {columns: value[0] if value.ndim == 3 and len(value) == 1 else value}

    def read_parts(self, columns: Columns) -> Tensor:
        pieces = {held: tensor for held, tensor in self.values.items() if held.overlaps(columns)}
        for held, tensor in pieces.items():
            if not columns.without(held):
                return _narrow(tensor, held, columns)
        # Several ops wrote these columns. Any that none wrote are only handed on, and never used.
        like, start, joined = next(iter(self.values.values())), columns.offset, []
        for held in [*sorted(pieces), Columns(columns.end, 0)]:
            if held.offset > start:
                joined.append(like.new_zeros(like.shape[-2], held.offset - start))
            first, start = max(held.offset, start), min(held.end, columns.end)
            if first < start:
                joined.append(self.read(Columns(first, start - first)))
        return torch.cat(joined, 1)

    def read(self, columns: Columns) -> Tensor:
        value = self.read_parts(columns)
        return value.sum(0) if value.ndim == 3 else value

    def read_heads(self, columns: Columns, n_heads: int) -> Tensor:
        """[n, tokens, heads, head size]"""
        return (
            self.read(columns).unflatten(0, (self.steps.shape[1], -1)).unflatten(2, (n_heads, -1))
        )


def _narrow(tensor: Tensor, held: Columns, wanted: Columns) -> Tensor:
    return (
        tensor if held == wanted else tensor.narrow(-1, wanted.offset - held.offset, wanted.width)
    )
