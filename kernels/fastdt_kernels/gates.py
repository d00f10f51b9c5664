"""A GRU gate in two launches and an LSTM's step in one, each with its products.

A gate cannot be one launch: its candidate needs the whole reset, which many blocks work out.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import (
    ProductTiles,
    activate,
    add_product,
    await_inputs,
    block_range,
    launch_options,
    product_tiles,
)


@triton.jit
def _find_tile(
    n_outputs: tl.constexpr, tile_rows: tl.constexpr, tile_outputs: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This block's rows [M, 1] and outputs [N]."""
    n_tiles: tl.constexpr = (n_outputs + tile_outputs - 1) // tile_outputs
    rows = block_range(tl.program_id(0) // n_tiles, tile_rows)
    return rows[:, None], block_range(tl.program_id(0) % n_tiles, tile_outputs)


@triton.jit
def _add_map(
    total: tl.tensor,  # [M, N]
    row_ptrs: tl.tensor,  # [M, 1]
    live: tl.tensor,  # [M, 1]
    weight_ptr: tl.tensor,  # [n_outputs, width]
    outputs: tl.tensor,  # [N]; those past the last get nothing
    n_outputs: tl.constexpr,
    width: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> tl.tensor:
    for first in range(0, width, tile_inputs):
        inputs = first + tl.arange(0, tile_inputs)[None, :]
        inside = inputs < width
        weight_ptrs = weight_ptr + outputs[:, None] * width + inputs
        weight = tl.load(weight_ptrs, (outputs[:, None] < n_outputs) & inside, 0.0)
        total = add_product(total, tl.load(row_ptrs + inputs, live & inside, 0.0), weight)
    return total


@triton.jit(do_not_specialize=["n_rows"])
def _gate_sums_kernel(
    stream_ptr: tl.tensor,  # [n_rows, width]
    update_ptr: tl.tensor,  # [n_rows, width]
    from_update_ptr: tl.tensor,  # [3 * width, width]
    from_stream_ptr: tl.tensor,  # [2 * width, width]
    bias_ptr: tl.tensor,  # [3 * width]
    sums_ptr: tl.tensor,  # [n_rows, 3 * width]: the stream after its reset, opening, candidate
    stream_stride: tl.tensor,
    update_stride: tl.tensor,
    n_rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    await_inputs()
    rows, outputs = _find_tile(3 * width, tile_rows, tile_outputs)
    live, columns = rows < n_rows, outputs[None, :]
    streams, updates = stream_ptr + rows * stream_stride, update_ptr + rows * update_stride
    total = tl.zeros((tile_rows, tile_outputs), tl.float32)
    total = _add_map(total, updates, live, from_update_ptr, outputs, 3 * width, width, tile_inputs)
    total = _add_map(total, streams, live, from_stream_ptr, outputs, 2 * width, width, tile_inputs)
    total += tl.load(bias_ptr + columns, columns < 3 * width, 0.0)
    stream = tl.load(streams + columns, live & (columns < width), 0.0)
    total = tl.where(columns < width, activate(total, "sigmoid") * stream, total)
    tl.store(sums_ptr + rows * (3 * width) + columns, total, live & (columns < 3 * width))


@triton.jit(do_not_specialize=["n_rows"])
def _gate_blend_kernel(
    stream_ptr: tl.tensor,  # [n_rows, width]
    sums_ptr: tl.tensor,  # [n_rows, 3 * width]
    from_reset_ptr: tl.tensor,  # [width, width]
    out_ptr: tl.tensor,  # [n_rows, width]
    stream_stride: tl.tensor,
    n_rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    await_inputs()
    rows, outputs = _find_tile(width, tile_rows, tile_outputs)
    live, columns = rows < n_rows, outputs[None, :]
    mask, sums = live & (columns < width), sums_ptr + rows * (3 * width)
    total = tl.zeros((tile_rows, tile_outputs), tl.float32)
    total = _add_map(total, sums, live, from_reset_ptr, outputs, width, width, tile_inputs)
    candidate = activate(total + tl.load(sums + 2 * width + columns, mask, 0.0), "tanh")
    opening = activate(tl.load(sums + width + columns, mask, 0.0), "sigmoid")
    stream = tl.load(stream_ptr + rows * stream_stride + columns, mask, 0.0)
    tl.store(out_ptr + rows * width + columns, stream + opening * (candidate - stream), mask)


@triton.jit(do_not_specialize=["n_rows", "steps_stride"])
def _lstm_kernel(
    source_ptr: tl.tensor,  # [n_rows, width]
    steps_ptr: tl.tensor,  # [2, n_rows]
    states_ptr: tl.tensor,  # [sequences, even and odd steps, output and cell, width]
    weight_ptr: tl.tensor,  # [source and output, 4, width, width]
    bias_ptr: tl.tensor,  # [4, width]
    out_ptr: tl.tensor,  # [n_rows, width]
    source_stride: tl.tensor,
    steps_stride: tl.tensor,
    n_rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    await_inputs()
    rows, outputs = _find_tile(width, tile_rows, tile_outputs)
    live, columns = rows < n_rows, outputs[None, :]
    inside, sources = columns < width, source_ptr + rows * source_stride
    sequence = tl.load(steps_ptr + rows, live, -1)
    step = tl.load(steps_ptr + steps_stride + rows, live, 0)
    goes_on = (sequence >= 0) & (step > 0)
    old = states_ptr + (2 * sequence + 1 - (step & 1)) * (2 * width)
    new = states_ptr + (2 * sequence + (step & 1)) * (2 * width)

    cell = tl.load(old + width + columns, goes_on & inside, 0.0)
    for gate in tl.static_range(4):  # in PyTorch's order
        of_source = weight_ptr + gate * width * width
        of_output = of_source + 4 * width * width
        total = tl.zeros((tile_rows, tile_outputs), tl.float32)
        total = _add_map(total, sources, live, of_source, outputs, width, width, tile_inputs)
        total = _add_map(total, old, goes_on, of_output, outputs, width, width, tile_inputs)
        total += tl.load(bias_ptr + gate * width + columns, inside, 0.0)
        if gate == 0:
            admitted = activate(total, "sigmoid")
        elif gate == 1:
            cell *= activate(total, "sigmoid")
        elif gate == 2:
            cell += admitted * activate(total, "tanh")
        else:
            output = activate(total, "sigmoid") * activate(cell, "tanh")
    tl.store(out_ptr + rows * width + columns, output, live & inside)
    tl.store(new + columns, output, (sequence >= 0) & inside)
    tl.store(new + width + columns, cell, (sequence >= 0) & inside)


def _choose_tiles(n_rows: int, n_outputs: int, width: int) -> ProductTiles:
    """Narrower than a plain product's, since these kernels hold more beside the sums."""
    tiles = product_tiles(n_rows, n_outputs, width)
    return tiles._replace(outputs=min(tiles.outputs, 32))


def gru_gate(
    stream: Tensor,  # [rows, width]
    update: Tensor,  # [rows, width]
    from_update: Tensor,  # [3 * width, width]: to the reset, the opening and the candidate
    from_stream: Tensor,  # [2 * width, width]: to the first two
    from_reset: Tensor,  # [width, width]: from sigmoid(reset) * stream to the candidate
    bias: Tensor,  # [3 * width]
) -> Tensor:
    """stream + sigmoid(opening) * (tanh(candidate) - stream). The weights are contiguous."""
    n_rows, width = stream.shape
    sums = stream.new_empty((n_rows, 3 * width), dtype=torch.float32)
    tiles = _choose_tiles(n_rows, 3 * width, width)
    _gate_sums_kernel[tiles.grid(n_rows, 3 * width)](
        stream_ptr=stream,
        update_ptr=update,
        from_update_ptr=from_update,
        from_stream_ptr=from_stream,
        bias_ptr=bias,
        sums_ptr=sums,
        stream_stride=stream.stride(0),
        update_stride=update.stride(0),
        n_rows=n_rows,
        width=width,
        **launch_options(tiles),
    )
    out = sums.new_empty((n_rows, width))
    tiles = _choose_tiles(n_rows, width, width)
    _gate_blend_kernel[tiles.grid(n_rows, width)](
        stream, sums, from_reset, out, stream.stride(0), n_rows, width, **launch_options(tiles)
    )
    return out


def lstm_step(
    source: Tensor,  # [n, width]
    steps: Tensor,  # [2, n], int64: each row's own sequence (-1 if spare), and its step
    states: Tensor,  # [sequences, 2, 2, width], float32 and contiguous
    weight: Tensor,  # [2, 4 * width, width], contiguous: of the source, and of the last output
    bias: Tensor,  # [4 * width]
) -> Tensor:
    """The new output. Step 0 starts from zeros.

    Even and odd steps store their states apart. So no block reads what another writes, and a step
    that is given again starts from the same state.
    """
    n_rows, width = source.shape
    out = source.new_empty((n_rows, width), dtype=torch.float32)
    tiles = _choose_tiles(n_rows, width, width)
    tiles = tiles._replace(rows=min(tiles.rows, 64))  # taller ones spill registers
    _lstm_kernel[tiles.grid(n_rows, width)](
        source_ptr=source,
        steps_ptr=steps,
        states_ptr=states,
        weight_ptr=weight,
        bias_ptr=bias,
        out_ptr=out,
        source_stride=source.stride(0),
        steps_stride=steps.stride(0),
        n_rows=n_rows,
        width=width,
        **launch_options(tiles),
    )
    return out
