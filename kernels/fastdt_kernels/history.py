"""A delay and a linear recurrence along each sequence's tokens.

Each stores a value for every token in a `history`, which has the slots of a window's cache, and
from which the next pass goes on. A pass reads only the slots before its own.
A token without a slot is skipped, and gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import await_inputs, block_range, launch_options, tile_size

_TILE = 512


@triton.jit(do_not_specialize=["size"])
def _delay_kernel(
    source_ptr: tl.tensor,  # [n * n_tokens, width]
    slots_ptr: tl.tensor,  # [n * n_tokens]
    history_ptr: tl.tensor,
    out_ptr: tl.tensor,  # as the source, but contiguous
    source_stride: tl.tensor,
    size: tl.tensor,
    n_tokens: tl.constexpr,
    capacity: tl.constexpr,
    width: tl.constexpr,
    distance: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    index = block_range(tl.program_id(0), tile)
    rows, columns, live = index // width, index % width, index < size
    await_inputs()
    slots = tl.load(slots_ptr + rows, live, -1)
    in_window = (slots >= 0) & (slots % capacity >= distance)
    may_be_in_pass = in_window & (rows % n_tokens >= distance)
    in_pass = tl.load(slots_ptr + rows - distance, may_be_in_pass, -1) >= 0
    source_ptrs, history_ptrs = source_ptr + rows * source_stride, history_ptr + slots * width
    recent = tl.load(source_ptrs - distance * source_stride + columns, in_pass, 0.0).to(tl.float32)
    older = tl.load(history_ptrs - distance * width + columns, in_window & ~in_pass, 0.0)
    tl.store(out_ptr + index, tl.where(in_pass, recent, older), live)
    tl.store(history_ptrs + columns, tl.load(source_ptrs + columns, live, 0.0), slots >= 0)


@triton.jit
def _scan_kernel(
    decay_ptr: tl.tensor,  # [n * n_tokens, width]
    source_ptr: tl.tensor,  # [n * n_tokens, width]
    slots_ptr: tl.tensor,  # [n * n_tokens]
    history_ptr: tl.tensor,
    out_ptr: tl.tensor,  # as the source, but contiguous
    decay_stride: tl.tensor,
    source_stride: tl.tensor,
    n_tokens: tl.constexpr,
    capacity: tl.constexpr,
    width: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    columns = block_range(tl.program_id(1), tile_width)
    inside = columns < width
    state = tl.zeros((tile_width,), tl.float32)
    await_inputs()
    for token in range(n_tokens):
        row = block_range(tl.program_id(0), 1) * n_tokens + token
        slot = tl.load(slots_ptr + row)
        stored = inside & (slot >= 0)
        continues = stored & (slot % capacity > 0)
        in_pass = tl.load(slots_ptr + row - 1, row % n_tokens > 0, -1) >= 0
        history_ptrs = history_ptr + slot * width + columns
        previous = tl.load(history_ptrs - width, continues & ~in_pass, 0.0)
        previous = tl.where(in_pass, state, previous)
        decay = tl.load(decay_ptr + row * decay_stride + columns, continues, 0.0).to(tl.float32)
        state = tl.load(source_ptr + row * source_stride + columns, stored, 0.0) + decay * previous
        tl.store(history_ptrs, state, stored)
        tl.store(out_ptr + row * width + columns, state, inside)


def delay(
    source: Tensor,  # [n * tokens, width]
    distance: int,
    slots: Tensor,  # [n, tokens], contiguous: consecutive, after any that are -1
    history: Tensor,  # [sequences, capacity, width], float32 and contiguous
) -> Tensor:
    """The source of the token `distance` places back, or 0 before a sequence's first slot."""
    out = source.new_empty(source.shape, dtype=torch.float32)
    _delay_kernel[(triton.cdiv(out.numel(), _TILE),)](
        source_ptr=source,
        slots_ptr=slots,
        history_ptr=history,
        out_ptr=out,
        source_stride=source.stride(0),
        size=out.numel(),
        n_tokens=slots.shape[1],
        capacity=history.shape[1],
        width=source.shape[1],
        distance=distance,
        tile=_TILE,
        **launch_options(),
    )
    return out


def scan(decay: Tensor, source: Tensor, slots: Tensor, history: Tensor) -> Tensor:
    """source + decay * the previous token's result. The shapes are those of `delay`."""
    out = source.new_empty(source.shape, dtype=torch.float32)
    tile_width = tile_size(source.shape[1], 128)
    _scan_kernel[len(slots), triton.cdiv(source.shape[1], tile_width)](
        decay_ptr=decay,
        source_ptr=source,
        slots_ptr=slots,
        history_ptr=history,
        out_ptr=out,
        decay_stride=decay.stride(0),
        source_stride=source.stride(0),
        n_tokens=slots.shape[1],
        capacity=history.shape[1],
        width=source.shape[1],
        tile_width=tile_width,
        **launch_options(),
    )
    return out
