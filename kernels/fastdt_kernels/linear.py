"""A linear map in one launch with its norm, activation, residual and write to a KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import (
    MANY_ROWS,
    activate,
    add_product,
    as_parts,
    await_inputs,
    block_range,
    find_ring,
    launch_options,
    load_sum,
    normalise,
    product_tiles,
)
from fastdt_kernels.norm import norm
from fastdt_kernels.split_fp16 import SplitWeight, split_product


class Patches(NamedTuple):
    """Makes a convolution: input k of an image's patch p is its value `origins[p] + offsets[k]`."""

    origins: Tensor  # int32
    offsets: Tensor  # int32


class CacheWrite(NamedTuple):
    """Sends the last `n_outputs` outputs of row r to the end of `cache[slots[r]]`.

    If the cache's rows are longer than that, they begin with the normalised source.

    With `ring_bounds`, they are keys and values for the cache of `decode_attention.Rings`, and
    `slots` are its `places`, contiguous.
    """

    cache: Tensor  # [slots, width], contiguous
    slots: Tensor  # [rows], int64 and distinct; a negative one is skipped
    n_outputs: int
    ring_bounds: Tensor | None = None


@triton.jit
def _load_merged(
    pointers: tl.tensor,
    log_mass_ptrs: tl.tensor,
    mask: tl.tensor,
    part_stride: tl.tensor,
    log_mass_stride: tl.tensor,
    n_parts: tl.constexpr,
) -> tl.tensor:
    """The mean of the parts, each weighted by its mass."""
    total, peak = tl.load(pointers, mask, 0.0), tl.load(log_mass_ptrs, mask, 0.0)
    mass = tl.full(total.shape, 1.0, tl.float32)
    for part in tl.static_range(1, n_parts):
        log_mass = tl.load(log_mass_ptrs + part * log_mass_stride, mask, 0.0)
        higher = tl.maximum(peak, log_mass)
        weight, decay = tl.exp(log_mass - higher), tl.exp(peak - higher)
        total = total * decay + weight * tl.load(pointers + part * part_stride, mask, 0.0)
        mass, peak = mass * decay + weight, higher
    return total / mass


@triton.jit(do_not_specialize=["n_rows"])
def _linear_kernel(
    source_ptr: tl.tensor,  # [n_parts, n_rows, n_inputs]
    weight_ptr: tl.tensor,  # [n_outputs, n_inputs]
    bias_ptr: tl.tensor,  # [n_outputs]
    out_ptr: tl.tensor,  # [n_rows, n_returned]. This and the other pointers may be None.
    scales_ptr: tl.tensor,  # [n_outputs], if the weight is the `parts` of a `SplitWeight`
    residual_ptr: tl.tensor,  # [n_rows, n_outputs]
    summed_ptr: tl.tensor,  # [n_rows, n_inputs]
    origins_ptr: tl.tensor,  # [n_patches]
    offsets_ptr: tl.tensor,  # [n_inputs]
    cache_ptr: tl.tensor,  # [slots, cache_width]
    slots_ptr: tl.tensor,  # [n_rows]
    ring_bounds_ptr: tl.tensor,  # [n_heads + 1]
    log_masses_ptr: tl.tensor,  # [n_parts, n_rows, n_heads]
    choice_ptr: tl.tensor,  # [1]
    part_stride: tl.tensor,
    source_stride: tl.tensor,
    residual_stride: tl.tensor,
    n_rows: tl.tensor,
    n_parts: tl.constexpr,
    n_inputs: tl.constexpr,
    n_outputs: tl.constexpr,
    n_returned: tl.constexpr,
    n_patches: tl.constexpr,
    n_heads: tl.constexpr,
    cache_width: tl.constexpr,
    norm_eps: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    # Neighbouring blocks share their rows, which then come from memory only once.
    n_tiles: tl.constexpr = (n_outputs + tile_outputs - 1) // tile_outputs
    tile = tl.program_id(0) % n_tiles
    rows = block_range(tl.program_id(0) // n_tiles, tile_rows)[:, None]
    outputs = block_range(tile, tile_outputs)
    live = rows < n_rows
    stores_source = live & (rows % n_tiles == tile)  # every block that reads a row could; one does
    if origins_ptr is None:
        row_ptrs = source_ptr + rows * source_stride
    else:
        origins = tl.load(origins_ptr + rows % n_patches)
        row_ptrs = source_ptr + rows // n_patches * source_stride + origins
    columns = outputs[None, :]
    exists = columns < n_outputs
    weight_stride: tl.constexpr = n_inputs if scales_ptr is None else 2 * n_inputs
    weight_ptrs = weight_ptr + outputs[:, None] * weight_stride + tl.arange(0, tile_inputs)[None, :]
    has_weight = outputs[:, None] < n_outputs
    # A short tile has the registers to load things long before it needs them.
    early: tl.constexpr = tile_rows <= 16 and choice_ptr is None
    weight_is_early: tl.constexpr = early and n_inputs <= tile_inputs
    if weight_is_early:
        weight = tl.load(weight_ptrs, has_weight & (tl.arange(0, tile_inputs) < n_inputs), 0.0)
    if early:
        bias = tl.load(bias_ptr + columns, exists, 0.0)

    await_inputs()
    if choice_ptr is not None:
        first_output = tl.load(choice_ptr).to(tl.int64) * n_outputs
        weight_ptrs, bias_ptr = weight_ptrs + first_output * n_inputs, bias_ptr + first_output
    if early and residual_ptr is not None:
        residual = tl.load(residual_ptr + rows * residual_stride + columns, live & exists, 0.0)
    if cache_ptr is not None and ring_bounds_ptr is None:
        slots = tl.load(slots_ptr + rows, live, -1)
        cache_ptrs = cache_ptr + slots * cache_width

    total = tl.zeros((tile_rows, tile_outputs), tl.float32)
    for first in range(0, n_inputs, tile_inputs):
        inputs = first + tl.arange(0, tile_inputs)[None, :]
        inside = inputs < n_inputs
        if not weight_is_early:
            weight = tl.load(weight_ptrs + first, has_weight & inside, 0.0)
        offsets = inputs if offsets_ptr is None else tl.load(offsets_ptr + inputs, inside, 0)
        if log_masses_ptr is None:
            x = load_sum(row_ptrs + offsets, live & inside, part_stride, n_parts)
        else:
            masses = log_masses_ptr + rows * n_heads + inputs // (n_inputs // n_heads)
            x = _load_merged(
                row_ptrs + offsets, masses, live & inside, part_stride, n_rows * n_heads, n_parts
            )
        if summed_ptr is not None:
            tl.store(summed_ptr + rows * n_inputs + inputs, x, stores_source & inside)
        if norm_eps is not None:
            tl.static_assert(n_inputs <= tile_inputs)
            x = normalise(x, inside, n_inputs, norm_eps)
        if cache_width > n_outputs - n_returned:
            tl.store(cache_ptrs + inputs, x, stores_source & (slots >= 0) & inside)
        if scales_ptr is None:
            total = add_product(total, x, weight)
        else:
            low = tl.load(weight_ptrs + first + n_inputs, has_weight & inside, 0.0)
            total += split_product(x, weight, low)

    if scales_ptr is not None:
        total *= tl.load(scales_ptr + columns, exists, 0.0)
    if not early:
        bias = tl.load(bias_ptr + columns, exists, 0.0)
    total = activate(total + bias, activation)
    if residual_ptr is not None:
        if not early:
            residual = tl.load(residual_ptr + rows * residual_stride + columns, live & exists, 0.0)
        total += residual
    if out_ptr is not None:
        tl.store(out_ptr + rows * n_returned + columns, total, live & (columns < n_returned))
    if ring_bounds_ptr is not None:
        head_size: tl.constexpr = (n_outputs - n_returned) // (2 * n_heads)
        cache_row = tl.load(slots_ptr + 2 * rows, live, -1)
        position = tl.load(slots_ptr + 2 * rows + 1, live, 0)
        index = tl.maximum(columns - n_returned, 0).to(tl.int32)  # into [2, n_heads, head_size]
        ring, size = find_ring(ring_bounds_ptr, cache_row, index // head_size % n_heads, n_heads)
        in_slot = index // (n_heads * head_size) * head_size + index % head_size
        cached = (cache_row >= 0) & exists & (columns >= n_returned)
        tl.store(cache_ptr + (ring + position % size) * (2 * head_size) + in_slot, total, cached)
    elif cache_ptr is not None:
        cached = (slots >= 0) & exists & (columns >= n_returned)
        tl.store(cache_ptrs + (cache_width - n_outputs) + columns, total, cached)


def linear(
    source: Tensor,  # [rows, inputs], or [parts, rows, inputs] to be summed; with patches, images
    weight: Tensor,  # [outputs, inputs], contiguous; its dtype is the product's precision
    bias: Tensor,  # [outputs]
    *,
    norm_eps: float | None = None,
    split: SplitWeight | None = None,  # of the weight; only if the product's source is near 1
    activation: str = "identity",
    residual: Tensor | None = None,  # [rows, outputs]
    patches: Patches | None = None,
    cache: CacheWrite | None = None,
    log_masses: Tensor | None = None,  # from `ring_attention`, whose parts the source is
    choice: Tensor | None = None,  # [1]: an index into a further, first axis of weight and bias
    summed: Tensor | None = None,  # [rows, inputs], contiguous; receives the sum of the parts
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,  # contiguous, and none of the other arguments
) -> Tensor:
    """activation(norm(source) @ weight.T + bias) + residual, less the outputs that are cached."""
    source = as_parts(source)
    n_outputs, n_inputs = weight.shape[-2:]
    n_patches = 1 if patches is None else len(patches.origins)
    n_rows = source.shape[1] * n_patches
    scales = None
    if split and n_rows >= MANY_ROWS:
        weight, scales = split
    half = weight.dtype != torch.float32
    tiles = product_tiles(n_rows, n_outputs, n_inputs, norm_eps is not None, half)
    if norm_eps is not None and n_inputs > tiles.inputs:  # no block would see a whole row
        if summed is not None:
            source, summed = torch.sum(source, 0, out=summed), None
        source, norm_eps = norm(source, norm_eps)[None], None
        tiles = product_tiles(n_rows, n_outputs, n_inputs, False, half)

    n_returned = n_outputs - (cache.n_outputs if cache else 0)
    if out is None:
        out = source.new_empty((n_rows, n_returned), dtype=dtype)
    ring_bounds, n_heads = cache.ring_bounds if cache else None, 0
    if ring_bounds is not None:
        n_heads = len(ring_bounds) - 1
        if tiles.rows > 16:  # every output has an address of its own, which takes registers
            tiles = tiles._replace(outputs=min(tiles.outputs, 32))
    elif log_masses is not None:
        n_heads = log_masses.shape[2]
    _linear_kernel[tiles.grid(n_rows, n_outputs)](
        source_ptr=source,
        weight_ptr=weight,
        bias_ptr=bias,
        out_ptr=out if n_returned else None,
        scales_ptr=scales,
        residual_ptr=residual,
        summed_ptr=summed,
        origins_ptr=patches and patches.origins,
        offsets_ptr=patches and patches.offsets,
        cache_ptr=cache and cache.cache,
        slots_ptr=cache and cache.slots,
        ring_bounds_ptr=ring_bounds,
        log_masses_ptr=log_masses,
        choice_ptr=choice,
        part_stride=source.stride(0) if len(source) > 1 else 0,
        source_stride=source.stride(1),
        residual_stride=0 if residual is None else residual.stride(0),
        n_rows=n_rows,
        n_parts=len(source),
        n_inputs=n_inputs,
        n_outputs=n_outputs,
        n_returned=n_returned,
        n_patches=n_patches,
        n_heads=n_heads,
        cache_width=cache.cache.shape[1] if cache and ring_bounds is None else 0,
        norm_eps=norm_eps,
        activation=activation,
        **launch_options(tiles),
    )
    return out
