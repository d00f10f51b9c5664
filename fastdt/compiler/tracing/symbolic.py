"""What an operator's rule takes and gives in place of a tensor."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from fastdt.compiler import ops
from fastdt.compiler.tracing.trace import (
    DONT_CARE,
    Ids,
    Line,
    Trace,
    UnsupportedError,
    constant_ids,
    constant_values,
)


class Symbolic:
    """A tensor's IDs, with arithmetic that adds to their trace."""

    def __init__(self, trace: Trace, ids: Ids | None, tensor: torch.Tensor | None = None) -> None:
        """A constant tensor needs no ids."""
        self.trace, self.tensor = trace, tensor
        self.is_constant = ids is None or not (ids > DONT_CARE).any()
        if ids is not None:
            self.ids = ids

    @cached_property
    def ids(self) -> Ids:
        return constant_ids(self.constant("a value"))

    def constant(self, role: str) -> ops.Floats:
        if not self.is_constant:
            raise UnsupportedError(f"{role} depends on its inputs", Line.running(), self.ids)
        if self.tensor is None:
            return constant_values(self.ids)
        return self.tensor.detach().to("cpu", torch.float32, copy=True).numpy()

    def new(self, ids: Ids) -> "Symbolic":
        return Symbolic(self.trace, np.asarray(ids))

    def __call__(self, function: ops.Function, *other: Any) -> "Symbolic":
        operands = (x.ids if isinstance(x, Symbolic) else constant_ids(x) for x in other)
        return self.new(self.trace.pointwise(function, self.ids, *operands))

    def __add__(self, other: Any) -> "Symbolic":
        return self("add", other)

    def __mul__(self, other: Any) -> "Symbolic":
        return self if type(other) is int and other == 1 else self("multiply", other)

    def __invert__(self) -> "Symbolic":
        return self("equal", 0)
