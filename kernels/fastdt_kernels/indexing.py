"""Picks columns by fixed indices, or the rows of a table by computed ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import await_inputs, block_range, launch_options

_TILE = 512


@triton.jit(do_not_specialize=["size"])
def _gather_kernel(
    source_ptr: tl.tensor,  # [rows, any width]
    indices_ptr: tl.tensor,  # [width]
    fill_ptr: tl.tensor,  # [width]
    out_ptr: tl.tensor,  # [rows, width]
    source_stride: tl.tensor,
    size: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    index = block_range(tl.program_id(0), tile)
    rows, columns, live = index // width, index % width, index < size
    await_inputs()
    picked = tl.load(indices_ptr + columns, live, -1)
    x = tl.load(source_ptr + rows * source_stride + picked, picked >= 0, 0.0).to(tl.float32)
    tl.store(out_ptr + index, tl.where(picked >= 0, x, tl.load(fill_ptr + columns)), live)


@triton.jit(do_not_specialize=["size"])
def _lookup_kernel(
    indices_ptr: tl.tensor,  # [rows, 1]
    table_ptr: tl.tensor,  # [n_entries, width]
    out_ptr: tl.tensor,  # [rows, width]
    indices_stride: tl.tensor,
    size: tl.tensor,
    n_entries: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    index = block_range(tl.program_id(0), tile)
    rows, columns, live = index // width, index % width, index < size
    await_inputs()
    given = tl.load(indices_ptr + rows * indices_stride, live, -1.0).to(tl.float32)
    found = (given >= 0) & (given < n_entries)
    entries = tl.where(found, given, 0.0).to(tl.int64)
    x = tl.load(table_ptr + entries * width + columns, found, float("nan"))
    tl.store(out_ptr + index, x, live)


def gather(source: Tensor, indices: Tensor, fill: Tensor) -> Tensor:
    """source[:, indices] in float32, with fill[i] in each column i whose index is -1."""
    out = source.new_empty((len(source), len(indices)), dtype=torch.float32)
    _gather_kernel[(triton.cdiv(out.numel(), _TILE),)](
        source_ptr=source,
        indices_ptr=indices,
        fill_ptr=fill,
        out_ptr=out,
        source_stride=source.stride(0),
        size=out.numel(),
        width=len(indices),
        tile=_TILE,
        **launch_options(),
    )
    return out


def lookup(indices: Tensor, table: Tensor) -> Tensor:
    """The rows of a contiguous `table` at the floats `indices` [rows, 1], or NaN outside it."""
    out = table.new_empty((len(indices), table.shape[1]))
    _lookup_kernel[(triton.cdiv(out.numel(), _TILE),)](
        indices_ptr=indices,
        table_ptr=table,
        out_ptr=out,
        indices_stride=indices.stride(0),
        size=out.numel(),
        n_entries=len(table),
        width=table.shape[1],
        tile=_TILE,
        **launch_options(),
    )
    return out
