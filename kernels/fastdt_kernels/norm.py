"""Layer normalisation, for where it cannot be part of the product that follows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import (
    as_parts,
    await_inputs,
    block_range,
    launch_options,
    load_sum,
    normalise,
    scale_and_shift,
)


@triton.jit(do_not_specialize=["n_rows"])
def _norm_kernel(
    source_ptr: tl.tensor,  # [n_parts, n_rows, width]
    gain_ptr: tl.tensor,  # [width] or None
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [n_rows, width]
    part_stride: tl.tensor,
    source_stride: tl.tensor,
    n_rows: tl.tensor,
    n_parts: tl.constexpr,
    width: tl.constexpr,
    eps: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), tile_rows)[:, None]
    columns = tl.arange(0, tile_width)[None, :]
    inside = columns < width
    mask = (rows < n_rows) & inside
    await_inputs()
    x = load_sum(source_ptr + rows * source_stride + columns, mask, part_stride, n_parts)
    x = scale_and_shift(normalise(x, inside, width, eps), gain_ptr, bias_ptr, columns, inside)
    tl.store(out_ptr + rows * width + columns, x, mask)


def norm(
    source: Tensor, eps: float, gain: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Normalises each row of `source`, [rows, width] or the parts of that, into float32."""
    source = as_parts(source)
    n_parts, n_rows, width = source.shape
    out = source.new_empty((n_rows, width), dtype=torch.float32)
    tile_width = triton.next_power_of_2(width)
    tile_rows = max(1, 1024 // tile_width)
    _norm_kernel[(triton.cdiv(n_rows, tile_rows),)](
        source_ptr=source,
        gain_ptr=gain,
        bias_ptr=bias,
        out_ptr=out,
        part_stride=source.stride(0),
        source_stride=source.stride(1),
        n_rows=n_rows,
        n_parts=n_parts,
        width=width,
        eps=eps,
        tile_rows=tile_rows,
        tile_width=tile_width,
        **launch_options(),
    )
    return out
