"""Copies from pinned host memory. The next kernel starts sooner after this than after a memcpy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import await_inputs, block_range, launch_options

_TILE = 512


@triton.jit
def _upload_kernel(
    host_ptr: tl.tensor, out_ptr: tl.tensor, size: tl.tensor, tile: tl.constexpr
) -> None:
    await_inputs()
    index = block_range(tl.program_id(0), tile)
    tl.store(out_ptr + index, tl.load(host_ptr + index, index < size), index < size)


def upload(host: Tensor, device: torch.device) -> Tensor:
    """`host` is pinned and contiguous."""
    out, size = torch.empty_like(host, device=device), host.numel()
    _upload_kernel[(triton.cdiv(size, _TILE),)](host, out, size, _TILE, **launch_options())
    return out
