"""A chain of elementwise functions in one launch, for where none can be part of a product."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import activate, await_inputs, block_range, launch_options

_TILE = 512


@triton.jit
def _unary(x: tl.tensor, function: tl.constexpr) -> tl.tensor:
    if function == "exp":
        x = tl.exp(x)
    elif function == "log":
        x = tl.log(x)
    elif function == "log1p":  # the quotient corrects for what the sum rounds away
        rounded = (1 + x) - 1
        x = tl.where(rounded == 0, x, tl.log(1 + x) * tl.where(rounded == x, 1.0, x / rounded))
    elif function == "sqrt":
        x = tl.sqrt_rn(x)
    elif function == "reciprocal":
        x = tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)
    elif function == "abs":
        x = tl.abs(x)
    elif function == "floor":
        x = tl.floor(x)
    elif function == "sin":
        x = tl.sin(x)
    elif function == "cos":
        x = tl.cos(x)
    elif function == "erf":
        x = tl.erf(x)
    else:
        x = activate(x, function)
    return x


@triton.jit
def _power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    magnitude = tl.where((y == 0) | (x == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    sign = tl.where(y != tl.floor(y), float("nan"), 1 - 2 * (y - 2 * tl.floor(y * 0.5)))
    return tl.where(x < 0, sign * magnitude, magnitude)


@triton.jit
def _binary(x: tl.tensor, y: tl.tensor, function: tl.constexpr) -> tl.tensor:
    if function == "add":
        x = x + y
    elif function == "subtract":
        x = x - y
    elif function == "multiply":
        x = x * y
    elif function == "divide":  # `/` is approximate, so a whole quotient could floor to one less
        x = tl.div_rn(x, y)
    elif function == "power":
        x = _power(x, y)
    elif function == "max":  # unlike `maximum`, this lets a NaN through to be reported
        x = tl.where((x > y) | (x != x), x, y)
    elif function == "min":
        x = tl.where((x < y) | (x != x), x, y)
    elif function == "less":
        x = tl.where(x < y, 1.0, 0.0)
    elif function == "greater":
        x = tl.where(x > y, 1.0, 0.0)
    elif function == "equal":
        x = tl.where(x == y, 1.0, 0.0)
    elif function == "keep_where":
        x = tl.where(y != 0, x, 0.0)
    else:
        tl.static_assert(function == "gate")
        x = x * activate(y, "sigmoid")
    return x


@triton.jit(do_not_specialize=["size"])
def _elementwise_kernel(
    input_ptrs: tl.tensor,  # a tuple: the source, then the operands, each [rows, width]
    out_ptr: tl.tensor,  # as the source, but contiguous
    input_strides: tl.tensor,  # a pair for each input
    size: tl.tensor,
    width: tl.constexpr,
    functions: tl.constexpr,
    operands: tl.constexpr,  # for each function, an index into the inputs, or 0 if it is unary
    tile: tl.constexpr,
) -> None:
    index = block_range(tl.program_id(0), tile)
    rows, columns, live = index // width, index % width, index < size
    await_inputs()
    x = tl.load(input_ptrs[0] + rows * input_strides[0][0] + columns, live, 0.0).to(tl.float32)
    for i in tl.static_range(len(functions)):
        if operands[i] == 0:
            x = _unary(x, tl.constexpr(functions[i]))
        else:
            offsets = rows * input_strides[operands[i]][0] + columns * input_strides[operands[i]][1]
            y = tl.load(input_ptrs[operands[i]] + offsets, live, 0.0).to(tl.float32)
            x = _binary(x, y, tl.constexpr(functions[i]))
    tl.store(out_ptr + index, x, live)


def elementwise(source: Tensor, chain: Sequence[tuple[str, Tensor | None]]) -> Tensor:
    """Passes `source` [rows, width] through each function in turn, in float32.

    A binary function comes with its right side, which is broadcast to the source's shape.
    Comparisons give 0 or 1. "keep_where" gives its left side where the right is not 0, and else 0.
    "gate" multiplies its left side by the sigmoid of the right.
    """
    inputs, operands = [source], []
    for _, operand in chain:
        operands.append(0 if operand is None else len(inputs))
        inputs += [] if operand is None else [operand.expand_as(source)]
    out = source.new_empty(source.shape, dtype=torch.float32)
    _elementwise_kernel[(triton.cdiv(out.numel(), _TILE),)](
        input_ptrs=tuple(inputs),
        out_ptr=out,
        input_strides=tuple(x.stride() for x in inputs),
        size=out.numel(),
        width=source.shape[1],
        functions=tuple(function for function, _ in chain),
        operands=tuple(operands),
        tile=_TILE,
        **launch_options(),
    )
    return out
