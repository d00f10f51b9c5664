"""A transformer's whole MLP sublayer in one launch, so that no hidden value reaches memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import (
    FEW_ROWS,
    MANY_ROWS,
    activate,
    add_product,
    await_inputs,
    block_range,
    launch_options,
    normalise,
    tile_size,
)
from fastdt_kernels.linear import linear
from fastdt_kernels.split_fp16 import SplitWeight, split_product

_MAX_WIDTH = 128  # a block keeps whole rows, in and out, in its registers


@triton.jit
def _load_weights(
    pointers: tl.tensor,  # of both matrices
    split_part: tl.constexpr,  # 0 or 1 for the parts of a `SplitWeight`, otherwise None
    units: tl.tensor,
    features: tl.tensor,
    width: tl.constexpr,
    n_hidden: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    exists, inside = units < n_hidden, features < width
    expand_rows = units if split_part is None else 2 * units + split_part
    contract_rows = features if split_part is None else 2 * features + split_part
    expand_ptrs = pointers[0] + expand_rows[:, None] * width + features[None, :]
    contract_ptrs = pointers[1] + contract_rows[:, None] * n_hidden + units[None, :]
    return (
        tl.load(expand_ptrs, exists[:, None] & inside[None, :], 0.0),
        tl.load(contract_ptrs, inside[:, None] & exists[None, :], 0.0),
    )


@triton.jit(do_not_specialize=["n_rows"])
def _mlp_kernel(
    source_ptr: tl.tensor,  # [n_rows, width]
    expand_ptr: tl.tensor,  # [n_hidden, width]
    expand_bias_ptr: tl.tensor,  # [n_hidden]
    contract_ptr: tl.tensor,  # [width, n_hidden]
    contract_bias_ptr: tl.tensor,  # [width]
    expand_scales_ptr: tl.tensor,  # these two are None unless the weights are split
    contract_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [parts, n_rows, width]
    source_stride: tl.tensor,
    n_rows: tl.tensor,
    width: tl.constexpr,
    n_hidden: tl.constexpr,
    norm_eps: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    tile_hidden: tl.constexpr,
    tile_part: tl.constexpr,
) -> None:
    tl.static_assert(tile_part % tile_hidden == 0)
    rows, part = block_range(tl.program_id(0), tile_rows)[:, None], tl.program_id(1)
    features = tl.arange(0, tile_width)
    columns = features[None, :]
    inside = columns < width
    mask = (rows < n_rows) & inside
    source_ptrs = source_ptr + rows * source_stride + columns
    weights = expand_ptr, contract_ptr
    high: tl.constexpr = None if expand_scales_ptr is None else 0
    # A short tile with one round of hidden units has the registers to load everything at once.
    early: tl.constexpr = tile_rows <= 16 and tile_part == tile_hidden
    if early:
        last_bias = tl.load(contract_bias_ptr + columns, inside, 0.0)
        units = part * tile_part + tl.arange(0, tile_hidden)
        expand, contract = _load_weights(weights, high, units, features, width, n_hidden)
        bias = tl.load(expand_bias_ptr + units, units < n_hidden, 0.0)

    await_inputs()
    stream = tl.load(source_ptrs, mask, 0.0).to(tl.float32)
    x = stream if norm_eps is None else normalise(stream, inside, width, norm_eps)
    total = tl.zeros((tile_rows, tile_width), tl.float32)
    for first in range(0, tile_part, tile_hidden):
        units = part * tile_part + first + tl.arange(0, tile_hidden)
        if not early:
            expand, contract = _load_weights(weights, high, units, features, width, n_hidden)
            bias = tl.load(expand_bias_ptr + units, units < n_hidden, 0.0)
        if expand_scales_ptr is None:
            hidden = add_product(tl.zeros((tile_rows, tile_hidden), tl.float32), x, expand)
            total = add_product(total, activate(hidden + bias[None, :], activation), contract)
        else:
            expand_low, contract_low = _load_weights(weights, 1, units, features, width, n_hidden)
            scales = tl.load(expand_scales_ptr + units, units < n_hidden, 0.0)
            hidden = split_product(x, expand, expand_low) * scales[None, :] + bias[None, :]
            total += split_product(activate(hidden, activation), contract, contract_low)

    if contract_scales_ptr is not None:
        total *= tl.load(contract_scales_ptr + columns, inside, 0.0)
    if not early:
        last_bias = tl.load(contract_bias_ptr + columns, inside, 0.0)
        stream = tl.load(source_ptrs, mask, 0.0).to(tl.float32)
    total += tl.where(part == 0, stream + last_bias, 0.0)
    tl.store(out_ptr + (part.to(tl.int64) * n_rows + rows) * width + columns, total, mask)


class _Tiles(NamedTuple):
    rows: int
    hidden: int
    part: int  # the hidden units of one block, a multiple of `hidden`
    n_warps: int
    n_stages: int = 1


def _choose_tiles(n_rows: int, width: int, n_hidden: int) -> _Tiles:
    hidden = tile_size(n_hidden, 4096 // width)

    def part(most_parts: int) -> int:
        return triton.cdiv(n_hidden, most_parts * hidden) * hidden

    if n_rows <= FEW_ROWS:
        return _Tiles(1, hidden, part(16), 8)
    if n_rows < MANY_ROWS:
        return _Tiles(16, hidden, part(16 if n_rows <= 128 else 8), 4)
    return _Tiles(32, hidden, part(1), 4, 2)


def mlp(
    source: Tensor,  # [rows, width]
    expand: Tensor,  # [hidden, width], contiguous
    expand_bias: Tensor,
    contract: Tensor,  # [width, hidden], contiguous
    contract_bias: Tensor,
    *,
    activation: str,
    norm_eps: float | None = None,
    splits: tuple[SplitWeight, SplitWeight] | None = None,  # of both weights; only with a norm
) -> Tensor:
    """source + contract(activation(expand(norm(source)))), as [parts, rows, width] to be summed.

    With few rows, blocks share out the hidden units, so that no block reads all the weights. The
    next kernel adds up their parts: that needs no atomics, and gives the same bits on every run.
    Rows that do not fit in registers take two `linear` launches instead.
    """
    (n_rows, width), n_hidden = source.shape, len(expand)
    first, second = splits if splits and n_rows >= MANY_ROWS else (None, None)
    # TF32 takes two registers a value, which leaves no room for a tall tile.
    tall_tf32 = n_rows >= MANY_ROWS and expand.dtype == torch.float32 and not splits
    if width > _MAX_WIDTH or tall_tf32:
        hidden = linear(
            source,
            expand,
            expand_bias,
            norm_eps=norm_eps,
            split=first,
            activation=activation,
            dtype=contract.dtype,
        )
        return linear(hidden, contract, contract_bias, split=second, residual=source)[None]

    tile_width = tile_size(width, _MAX_WIDTH)
    tiles = _choose_tiles(n_rows, tile_width, n_hidden)
    n_parts = triton.cdiv(n_hidden, tiles.part)
    out = source.new_empty((n_parts, n_rows, width), dtype=torch.float32)
    _mlp_kernel[triton.cdiv(n_rows, tiles.rows), n_parts](
        source_ptr=source,
        expand_ptr=first.parts if first else expand,
        expand_bias_ptr=expand_bias,
        contract_ptr=second.parts if second else contract,
        contract_bias_ptr=contract_bias,
        expand_scales_ptr=first and first.scales,
        contract_scales_ptr=second and second.scales,
        out_ptr=out,
        source_stride=source.stride(0),
        n_rows=n_rows,
        width=width,
        n_hidden=n_hidden,
        norm_eps=norm_eps,
        activation=activation,
        tile_width=tile_width,
        **launch_options(tiles),
    )
    return out
