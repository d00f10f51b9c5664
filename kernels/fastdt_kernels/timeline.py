"""Works out which tokens a pass covers, and where they lie in their episode and in its window.

A sequence is a run of steps, each of the same few tokens. A pass covers either the tokens that a
step brings, or the *prefix*: those that come before them in the next step's window. All that varies
is read from memory, so one captured launch serves every step of every sequence.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import await_inputs, block_range, launch_options

# The first four are those of `token_indices`. A short prefix is followed by blank tokens, and
# "is_known" is 0 for those and 1 for the rest of it.
INDEX_KINDS = ("timestep", "newest_timestep", "slot_from_start", "slot_from_end", "is_known")
_TILE = 128


class Timeline(NamedTuple):
    per_step: int  # tokens
    context: int  # real steps in a window
    window_steps: int  # with any padding
    padded: bool
    sliding: bool  # caches are rings; otherwise they begin with the window's first token
    n_action_tokens: int = 1  # a step's last tokens, which arrive only with the next step
    prompt: bool = False  # the padding always has `window_steps` - `context` steps

    @property
    def capacity(self) -> int:
        """One step more than a window, so that a step can be given again."""
        return (self.window_steps + 1) * self.per_step

    @property
    def prefix_tokens(self) -> int:
        return (self.window_steps - 1) * self.per_step


@triton.jit
def locate_token(
    step: tl.tensor,  # the window's last
    token: tl.tensor,  # within the pass
    prefix: tl.constexpr,
    per_step: tl.constexpr,
    context: tl.constexpr,
    window_steps: tl.constexpr,
    padded: tl.constexpr,
    n_action_tokens: tl.constexpr,
    prompt: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The positions of the token, and of the window's first, first real and first new tokens.

    Step 0 begins a window's length in, so that no position is negative, not even padding's.
    """
    arrived = (step + window_steps) * per_step - n_action_tokens
    first_real = (tl.maximum(step + 1 - context, 0) + window_steps) * per_step
    if prompt:
        first = first_real - (window_steps - context) * per_step
    else:
        first = (step + 1) * per_step if padded else first_real
    position = first + token if prefix else arrived + token
    return position, first, first_real, tl.maximum(arrived, first_real)


@triton.jit
def token_indices(
    position: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    per_step: tl.constexpr,
    window_steps: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    timestep = position // per_step - window_steps
    return timestep, step, position - first, position - (step + 1) * per_step


@triton.jit(do_not_specialize=["n_rows"])
def _position_kernel(
    steps_ptr: tl.tensor,  # [n]
    out_ptr: tl.tensor,  # [n_rows]
    n_rows: tl.tensor,
    per_step: tl.constexpr,
    context: tl.constexpr,
    window_steps: tl.constexpr,
    padded: tl.constexpr,
    sliding: tl.constexpr,
    n_action_tokens: tl.constexpr,
    prompt: tl.constexpr,
    prefix: tl.constexpr,
    n_tokens: tl.constexpr,
    kind: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), tile)
    live, token = rows < n_rows, rows % n_tokens
    await_inputs()
    step = tl.load(steps_ptr + rows // n_tokens, live, 0) + (1 if prefix else 0)
    position, first, _, first_new = locate_token(
        step, token, prefix, per_step, context, window_steps, padded, n_action_tokens, prompt
    )
    if kind < 4:
        value = token_indices(position, first, step, per_step, window_steps)[kind]
    else:
        value = position < first_new
    tl.store(out_ptr + rows, value.to(tl.float32), live)


def position(
    steps: Tensor, timeline: Timeline, kind: str, device: torch.device, prefix: bool = False
) -> Tensor:
    """One of `INDEX_KINDS` for each token of a pass, as [n, tokens]. `steps` is as for `embed`.

    The result is float32, which holds whole numbers up to 2^24 exactly.
    """
    n_tokens = timeline.prefix_tokens if prefix else timeline.per_step
    out = torch.empty((steps.shape[1], n_tokens), dtype=torch.float32, device=device)
    _position_kernel[(triton.cdiv(out.numel(), _TILE),)](
        steps_ptr=steps[1],
        out_ptr=out,
        n_rows=out.numel(),
        **timeline._asdict(),
        prefix=prefix,
        n_tokens=n_tokens,
        kind=INDEX_KINDS.index(kind),
        tile=_TILE,
        **launch_options(),
    )
    return out
