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
    normalise,
    options,
    tile_size,
)
from fastdt_kernels.halves import add_remainders, halves, halves_pay
from fastdt_kernels.linear import linear

_MAX_WIDTH = 128  # a block keeps whole rows, in and out, in its registers


@triton.jit
def _load_weights(
    pointers: tl.tensor,  # of both matrices
    half: tl.constexpr,
    units: tl.tensor,
    features: tl.tensor,
    width: tl.constexpr,
    n_hidden: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    exists, inside, start = units < n_hidden, features < width, half * width * n_hidden
    expand_ptrs = pointers[0] + start + units[:, None] * width + features[None, :]
    contract_ptrs = pointers[1] + start + features[:, None] * n_hidden + units[None, :]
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
    expand_scales_ptr: tl.tensor,  # these two are None unless the weights are `halves`
    contract_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [parts, n_rows, width]
    source_stride: tl.tensor,
    n_rows: tl.tensor,
    width: tl.constexpr,
    n_hidden: tl.constexpr,
    part_size: tl.constexpr,  # hidden units
    norm_eps: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    tile_hidden: tl.constexpr,
) -> None:
    rows, part = block_range(tl.program_id(0), tile_rows)[:, None], tl.program_id(1)
    features = tl.arange(0, tile_width)
    columns = features[None, :]
    inside = columns < width
    mask = (rows < n_rows) & inside
    source_ptrs = source_ptr + rows * source_stride + columns
    weights = expand_ptr, contract_ptr
    # A short tile with one round of hidden units has the registers to load everything at once.
    early: tl.constexpr = tile_rows <= 16 and part_size == tile_hidden
    if early:
        last_bias = tl.load(contract_bias_ptr + columns, inside, 0.0)
        units = part * part_size + tl.arange(0, tile_hidden)
        expand, contract = _load_weights(weights, 0, units, features, width, n_hidden)
        bias = tl.load(expand_bias_ptr + units, units < n_hidden, 0.0)

    await_inputs()
    stream = tl.load(source_ptrs, mask, 0.0).to(tl.float32)
    x = stream if norm_eps is None else normalise(stream, inside, width, norm_eps)
    total = tl.zeros((tile_rows, tile_width), tl.float32)
    for first in range(0, part_size, tile_hidden):
        units = part * part_size + first + tl.arange(0, tile_hidden)
        if not early:
            expand, contract = _load_weights(weights, 0, units, features, width, n_hidden)
            bias = tl.load(expand_bias_ptr + units, units < n_hidden, 0.0)
        hidden = add_product(tl.zeros((tile_rows, tile_hidden), tl.float32), x, expand)
        if expand_scales_ptr is not None:
            expand_low, contract_low = _load_weights(weights, 1, units, features, width, n_hidden)
            hidden = add_remainders(hidden, x, expand, expand_low)
            hidden *= tl.load(expand_scales_ptr + units, units < n_hidden, 0.0)[None, :]
        hidden = activate(hidden + bias[None, :], activation)
        if contract_scales_ptr is not None:
            total = add_remainders(total, hidden, contract, contract_low)
        total = add_product(total, hidden, contract)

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
    most_parts: int
    n_warps: int
    n_stages: int = 1


def _choose_tiles(n_rows: int, width: int, n_hidden: int) -> _Tiles:
    hidden = tile_size(n_hidden, 4096 // width)
    if n_rows <= FEW_ROWS:
        return _Tiles(1, hidden, 16, 8)
    if n_rows < MANY_ROWS:
        return _Tiles(16, hidden, 16 if n_rows <= 128 else 8, 4)
    return _Tiles(32, hidden, 1, 4, 2)


def mlp(
    source: Tensor,  # [rows, width]
    expand: Tensor,  # [hidden, width], contiguous
    expand_bias: Tensor,
    contract: Tensor,  # [width, hidden], contiguous
    contract_bias: Tensor,
    *,
    activation: str,
    norm_eps: float | None = None,
) -> Tensor:
    """source + contract(activation(expand(norm(source)))), as [parts, rows, width] to be summed.

    With few rows, blocks share out the hidden units, so that no block reads all the weights. The
    next kernel adds up their parts: that needs no atomics, and gives the same bits on every run.
    Rows that do not fit in registers take two `linear` launches instead.
    """
    (n_rows, width), n_hidden = source.shape, len(expand)
    normalised, tall = norm_eps is not None, halves_pay(expand, n_rows)
    # TF32 takes two registers a value, which leaves no room for a tall tile.
    if width > _MAX_WIDTH or (tall and not normalised):
        hidden = linear(
            source,
            expand,
            expand_bias,
            norm_eps=norm_eps,
            activation=activation,
            dtype=contract.dtype,
        )
        return linear(hidden, contract, contract_bias, near_one=normalised, residual=source)[None]

    scales: tuple[Tensor | None, ...] = None, None
    if tall:
        (expand, contract), scales = zip(halves(expand), halves(contract), strict=True)
    tile_width = tile_size(width, _MAX_WIDTH)
    tiles = _choose_tiles(n_rows, tile_width, n_hidden)
    part_size = triton.cdiv(n_hidden, tiles.most_parts * tiles.hidden) * tiles.hidden
    n_parts = triton.cdiv(n_hidden, part_size)
    out = source.new_empty((n_parts, n_rows, width), dtype=torch.float32)
    _mlp_kernel[triton.cdiv(n_rows, tiles.rows), n_parts](
        source, expand, expand_bias, contract, contract_bias, *scales, out, source.stride(0),
        n_rows, width, n_hidden, part_size, norm_eps, activation, tiles.rows, tile_width,
        tiles.hidden, **options(*tiles[3:]),
    )  # fmt: skip
    return out
