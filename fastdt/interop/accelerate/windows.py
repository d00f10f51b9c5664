"""A checkpoint on the CPU engine, called with whole windows as other codebases call theirs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import nn

from fastdt._engine import WindowEngine
from fastdt._util.instruction_set import instruction_set
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_windows
from fastdt.compiler.binary import encode
from fastdt.compiler.ops import Floats
from fastdt.compiler.program import Program
from fastdt.compiler.rules import EpisodeRules
from fastdt.engines import Precision
from fastdt.spec import ActingSpec, ModelSpec

MAX_STEPS = 4096  # in one call, over all rows. The caches for more would take gigabytes.
_MAX_THREADS = 4  # one window has too little work for more

Array = NDArray[Any]
Tokens = Literal["state", "state, action", "return, state, action"]


class DeclinedError(Exception):
    """The model's own code must answer this call, be it with a result or with its own error."""


def n_threads() -> int:
    return min(torch.get_num_threads(), _MAX_THREADS)


class WindowRunner:
    """A token's outputs are its `features` if asked for, the action head's, and `more_heads`'.

    A tanh head's outputs have passed their tanh.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        usual: int | None = None,  # steps in a window, if not the context
        longest: int = MAX_STEPS,  # the most steps that the model's own code takes
        features: bool = False,
        more_heads: Sequence[nn.Linear] = (),
        units: ActingSpec | None = None,  # of the inputs, if they are not the model's
    ) -> None:
        self.spec = checkpoint.spec(ModelSpec)
        self.timesteps = 0, 0  # the range of them that the last call read
        self._longest = longest
        self.precision: Precision = "float32"
        self._units = encode(EpisodeRules.of(self.spec, units or ActingSpec()))
        self._program = _compile_with_heads(checkpoint, features, more_heads)
        self._create_engine(usual or self.spec.context)

    def limit(self, n_steps: int) -> None:
        """Declines longer windows from now on."""
        self._longest = n_steps
        self._create_engine(n_steps)

    def use(self, precision: Precision) -> None:
        if precision != self.precision:
            self.precision = precision
            self._create_engine(self.capacity)

    def _create_engine(self, n_steps: int) -> None:
        program = replace(self._program, context=n_steps, window_steps=n_steps)
        self.engine = WindowEngine.create(
            encode(program), self._units, n_threads(), self.precision, instruction_set()
        )
        self.capacity = n_steps  # the longest window that this engine takes

    def __call__(
        self,
        returns: Array,  # [B, T, 1]
        states: Array,  # [B, T, state size]
        actions: Array,  # [B, T, n_actions], one-hot if discrete
        timesteps: Array | None = None,  # [B, T]
        mask: Array | None = None,  # [B, T], 0 on padding
        *,
        tokens: Tokens = "state",
    ) -> Floats:
        """The outputs at these tokens of each step: [B, T, tokens, n], zero on padding."""
        steps = returns.shape[:2]
        shapes = returns.shape[2:], states.shape, actions.shape
        if shapes != ((1,), (*steps, self.spec.state_size), (*steps, self.spec.n_actions)) or any(
            x is not None and x.shape != steps for x in (timesteps, mask)
        ):
            raise DeclinedError
        n_rows, n_steps = steps
        inputs = returns, states, actions, timesteps, mask
        return self._run(inputs, n_rows, n_steps, tokens, newest_only=False)

    def on_episodes(
        self,
        *histories: Array,  # returns, states, actions and timesteps, in any shape
        n_rows: int = 1,
        context: int | None,
        tokens: Tokens = "state",
        newest_only: bool = True,
    ) -> Floats:
        """As a call on their last `context` steps, or on all: [B, T or 1, tokens, n]."""
        n_steps = histories[0].size // max(n_rows, 1)
        n_steps = min(n_steps, context or n_steps)
        return self._run((*histories, None), n_rows, n_steps, tokens, newest_only)

    def _run(
        self, inputs: Any, n_rows: int, n_steps: int, tokens: Tokens, newest_only: bool
    ) -> Floats:
        capacity = self.capacity if n_steps <= self.capacity else max(n_steps, 2 * self.capacity)
        if n_steps > self._longest or n_rows * min(capacity, self._longest) > MAX_STEPS:
            raise DeclinedError
        if n_steps > self.capacity:
            self._create_engine(min(capacity, self._longest))
        options: Any = n_rows, n_steps, "return" in tokens, "action" in tokens, newest_only
        result = self.engine.run(*inputs, *options)
        if result is None:
            raise DeclinedError
        outputs, self.timesteps = result
        return outputs


def _compile_with_heads(
    checkpoint: Checkpoint, features: bool, more_heads: Sequence[nn.Linear]
) -> Program:
    names = ["head", *(f"head.{i}" for i in range(len(more_heads)))]
    weights = dict(checkpoint.weights)
    for name, head in zip(names[1:], more_heads, strict=True):
        weights |= {f"{name}.{part}": x.numpy() for part, x in head.state_dict().items()}
    return compile_windows(checkpoint.spec(ModelSpec), weights, names, features)
