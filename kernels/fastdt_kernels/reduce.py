"""The sum or maximum of each group of neighbouring columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import await_inputs, block_range, launch_options

_TILE = 1024  # values that a block holds


@triton.jit(do_not_specialize=["size"])
def _reduce_kernel(
    source_ptr: tl.tensor,  # [rows, n_groups * group_size]
    out_ptr: tl.tensor,  # [rows, n_groups]
    source_stride: tl.tensor,
    size: tl.tensor,  # of the result
    n_groups: tl.constexpr,
    group_size: tl.constexpr,
    function: tl.constexpr,
    tile_groups: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    index = block_range(tl.program_id(0), tile_groups)[:, None]
    live = index < size
    group_ptrs = source_ptr + index // n_groups * source_stride + index % n_groups * group_size
    neutral: tl.constexpr = 0.0 if function == "sum" else float("-inf")
    total = tl.full((tile_groups, tile_width), neutral, tl.float32)
    await_inputs()
    for first in range(0, group_size, tile_width):
        columns = first + tl.arange(0, tile_width)[None, :]
        x = tl.load(group_ptrs + columns, live & (columns < group_size), neutral).to(tl.float32)
        total = total + x if function == "sum" else tl.where((x > total) | (x != x), x, total)
    if function == "sum":
        result = tl.sum(total, 1)
    else:  # `max` skips a NaN, which must get through to be reported
        result = tl.max(total, 1) + tl.sum(tl.where(total != total, total, 0.0), 1)
    tl.store(out_ptr + index, result[:, None], live)


def reduce(source: Tensor, n_groups: int, function: str) -> Tensor:
    """[rows, n_groups * group size] -> [rows, n_groups] in float32, by "sum" or "max"."""
    out = source.new_empty((len(source), n_groups), dtype=torch.float32)
    group_size = source.shape[1] // n_groups
    tile_width = min(triton.next_power_of_2(group_size), _TILE)
    tile_groups = _TILE // tile_width
    _reduce_kernel[(triton.cdiv(out.numel(), tile_groups),)](
        source_ptr=source,
        out_ptr=out,
        source_stride=source.stride(0),
        size=out.numel(),
        n_groups=n_groups,
        group_size=group_size,
        function=function,
        tile_groups=tile_groups,
        tile_width=tile_width,
        **launch_options(),
    )
    return out
