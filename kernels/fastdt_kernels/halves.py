"""Float32 products at the speed of float16 tensor cores, for many rows of values near 1.

Each operand becomes a float16 and a remainder, which together keep 22 bits, as two TF32 values do.
Weights are scaled into float16's range. Sources are not, so they must come from a norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import MANY_ROWS, await_inputs, options


@triton.jit
def _halve(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def add_remainders(
    total: tl.tensor, a: tl.tensor, b_high: tl.tensor, b_low: tl.tensor
) -> tl.tensor:
    """What `add_product(total, a, b_high)` leaves out."""
    a_high, a_low = _halve(a)
    return tl.dot(a_high, tl.trans(b_low), tl.dot(a_low, tl.trans(b_high), total))


@triton.jit
def _halves_kernel(
    weight_ptr: tl.tensor,  # [n_outputs, n_inputs]
    halves_ptr: tl.tensor,  # [2, n_outputs, n_inputs]
    scales_ptr: tl.tensor,  # [n_outputs]
    n_inputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    await_inputs()
    row, inputs = tl.program_id(0).to(tl.int64), tl.arange(0, tile_inputs)
    weight = tl.load(weight_ptr + row * n_inputs + inputs, inputs < n_inputs, 0.0)
    scale = tl.maximum(tl.max(tl.abs(weight)), 1e-30) / 8192
    high, low = _halve(weight / scale)
    tl.store(halves_ptr + row * n_inputs + inputs, high, inputs < n_inputs)
    tl.store(halves_ptr + (tl.num_programs(0) + row) * n_inputs + inputs, low, inputs < n_inputs)
    tl.store(scales_ptr + row, scale)


def halves_pay(weight: Tensor, n_rows: int) -> bool:
    return weight.dtype == torch.float32 and n_rows >= MANY_ROWS


def halves(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] -> [2, outputs, inputs] in float16, and what to multiply each output by."""
    n_outputs, n_inputs = weight.shape
    both = weight.new_empty((2, n_outputs, n_inputs), dtype=torch.float16)
    scales = weight.new_empty(n_outputs)
    _halves_kernel[(n_outputs,)](
        weight, both, scales, n_inputs, triton.next_power_of_2(n_inputs), **options()
    )
    return both, scales
