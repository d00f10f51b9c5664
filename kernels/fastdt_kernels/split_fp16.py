"""Float32 products on float16 tensor cores, for many rows of values near 1.

Each operand becomes a float16 and a float16 remainder, which together keep 22 bits, as two TF32
values do. Weights are scaled into float16's range. Sources are not, so they must come from a norm.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_LARGEST_SCALED_WEIGHT = 8192


class SplitWeight(NamedTuple):
    parts: Tensor  # [outputs, 2, inputs], float16 and contiguous: the rounded value and the rest
    scales: Tensor  # [outputs]: what to multiply each output by


def split_fp16(weight: Tensor) -> SplitWeight:
    """`weight` is [outputs, inputs], in float32."""
    scales = weight.abs().amax(1).clamp(min=1e-30) / _LARGEST_SCALED_WEIGHT
    scaled = weight / scales[:, None]
    high = scaled.half()
    return SplitWeight(torch.stack([high, (scaled - high).half()], 1), scales)


@triton.jit
def split_product(a: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """a [M, K] @ (b_high + b_low) [N, K].T

    The caller adds this to its running sum. Tensor cores round towards zero, so a long sum inside
    them drifts. Triton 3.6 would also overwrite `a`'s registers while they are still being read.
    """
    a_high = a.to(tl.float16)
    a_low = (a - a_high.to(tl.float32)).to(tl.float16)
    remainders = tl.dot(a_high, tl.trans(b_low), tl.dot(a_low, tl.trans(b_high)))
    return tl.dot(a_high, tl.trans(b_high), remainders)
