"""What the compiler produces and a runtime runs: ops and their weights, sorted into stages."""

from dataclasses import dataclass
from typing import NamedTuple

from fastdt.compiler.ops import Columns, Floats, Linear, Op


class CacheShape(NamedTuple):
    n_heads: int
    head_size: int
    # With `sliding` attention, the most tokens that each head sees, its own included. Older ones
    # are neither read nor kept. None: the whole window.
    reaches: tuple[int, ...] | None = None


class Stage(NamedTuple):
    ops: list[Op]
    width: int  # of the matrix that they work on


@dataclass(frozen=True)
class Program:
    """One step of a policy, as four stages. Each is a list of ops on a scratch matrix.

    `encode` has a row for each environment. It starts as [last action, return-to-go, state] and
    ends with the step's new tokens, in that order, in the columns `tokens`.

    `token` has a row for each new token, starting with its embedding, and runs once in a token's
    life. Its first `n_kept` columns are kept for as long as the token is in the window.

    `window` starts from those kept columns. It holds what depends on where the window begins, so
    it runs again on every token when the window moves. With `sliding` attention it is empty.

    `final` has a row for each environment, starting as the first `n_carried` columns of its newest
    token. It ends with the head's raw outputs in the columns `outputs`.

    An op reads only columns that were written before it. One `Append` fills each cache, ahead of
    the `Attend` ops that read it, which all have distances or all have none. In the token stage
    they need `sliding` attention. `Delay` and `Scan` belong to the window stage. The other rules
    are in csrc/program/check.cpp.
    """

    caches: list[CacheShape]
    encode: Stage
    token: Stage
    window: Stage
    final: Stage
    padding: Floats | None  # [tokens a step, n_kept]: what fills the window before the real steps
    n_inputs: int
    tokens: list[Columns]
    n_kept: int
    n_carried: int
    outputs: Columns
    context: int
    window_steps: int  # more than `context` only with `padding`
    sliding: bool
    n_action_tokens: int = 1  # this many of `tokens` come first, and embed the previous action
    # Whether the padding always has `window_steps` - `context` steps, however full the window is.
    # That makes room for a prompt, whose values the ops look up by slot. This is not the prefix
    # that a runtime rebuilds between steps.
    prefix: bool = False

    @property
    def stages(self) -> dict[str, Stage]:
        return {name: getattr(self, name) for name in ("encode", "token", "window", "final")}

    def __str__(self) -> str:
        lines = []
        for name, stage in self.stages.items():
            lines += [f"{name}: {stage.width} columns", *(f"  {op}" for op in stage.ops)]
        return "\n".join(lines)


@dataclass(frozen=True)
class TokenProgram:
    """A Trajectory Transformer's computation for one token: from its embedding to logits.

    `blocks` has a row for each token, and counts its `context` in tokens. Its `token` stage starts
    from the embedding and fills every cache. Its `final` stage goes on in the same columns, for
    the tokens whose logits are wanted, and ends with the heads' input in the columns `outputs`.

    A token attends to itself and to the earlier tokens of its own and the `spec.context` - 1 steps
    before, but never to a value estimate. So that token adds nothing to the caches, and a
    prefix can leave it out.
    """

    blocks: Program
    embeddings: Floats  # [tokens a step, bins, D], by the token's dimension
    positions: Floats  # [blocks.context, D]: added to it, by its position modulo that
    heads: list[Linear]  # by the dimension that each predicts
