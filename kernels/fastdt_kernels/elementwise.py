"""An activation, a gate and a residual sum, for where none can be part of a product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import activate, await_inputs, block_range, launch_options

_TILE = 512


@triton.jit(do_not_specialize=["size"])
def _elementwise_kernel(
    source_ptr: tl.tensor,  # [rows, width]
    gate_ptr: tl.tensor,  # as the source, or None
    residual_ptr: tl.tensor,  # as the source, or None
    out_ptr: tl.tensor,  # as the source, but contiguous
    source_stride: tl.tensor,
    gate_stride: tl.tensor,
    residual_stride: tl.tensor,
    size: tl.tensor,
    width: tl.constexpr,
    activation: tl.constexpr,
    blend: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    index = block_range(tl.program_id(0), tile)
    rows, columns, live = index // width, index % width, index < size
    await_inputs()
    x = tl.load(source_ptr + rows * source_stride + columns, live, 0.0).to(tl.float32)
    x = activate(x, activation)
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + rows * gate_stride + columns, live, 0.0).to(tl.float32)
        gate = activate(gate, "sigmoid")
        x *= gate
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + rows * residual_stride + columns, live, 0.0)
        x += residual * (1 - gate) if blend else residual
    tl.store(out_ptr + index, x, live)


def elementwise(
    source: Tensor,  # [rows, width]
    activation: str = "identity",
    *,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    blend: bool = False,
) -> Tensor:
    """g * activation(source) + residual in float32, where g = sigmoid(gate), or 1 without a gate.

    With `blend`, the residual is multiplied by 1 - g.
    """
    out = source.new_empty(source.shape, dtype=torch.float32)
    _elementwise_kernel[(triton.cdiv(out.numel(), _TILE),)](
        source_ptr=source,
        gate_ptr=gate,
        residual_ptr=residual,
        out_ptr=out,
        source_stride=source.stride(0),
        gate_stride=0 if gate is None else gate.stride(0),
        residual_stride=0 if residual is None else residual.stride(0),
        size=out.numel(),
        width=source.shape[1],
        activation=activation,
        blend=blend,
        tile=_TILE,
        **launch_options(),
    )
    return out
