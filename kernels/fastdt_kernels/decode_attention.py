"""Attention in which each query walks back through keys of its own, nearest first.

It serves where queries cannot share a tile of keys: scores that depend on distance, heads that
reach unequally far, and beams whose tokens lie scattered through a pool.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import (
    FEW_ROWS,
    await_inputs,
    find_ring,
    launch_options,
    online_softmax,
    tile_size,
)

_MOST_PARTS = 16  # the next product reads them all, in every block
_MOST_REGISTERS = 128  # left alone, ptxas spills to stay within 64


class Rings(NamedTuple):
    """Each head has a ring of its own in every row of a cache [rows, slots, 2, head size].

    A ring holds position p in its slot p % size. It has room for the tokens that a query reaches,
    its own included, and for the `per_step` - 1 others that a step brings.
    """

    places: Tensor  # [queries, 2], int64: the cache row (negative: it sees nothing) and position
    bounds: Tensor  # [heads + 1], int32: where each ring begins, and the last ends
    window: int  # no query sees further than this many steps, its own included
    per_step: int


class Distances(NamedTuple):
    """The key d tokens back gains keys[head, d], and its score bias[head, d]. Both contiguous."""

    bias: Tensor  # [heads, the longest reach]
    keys: Tensor | None = None  # [heads, the longest reach, head size]


@triton.jit(do_not_specialize=["n_distances"])
def _decode_attention_kernel(
    queries_ptr: tl.tensor,  # [n_rows, n_heads * head_size]
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [n_parts, n_rows, n_heads * head_size]
    query_stride: tl.tensor,
    n_distances: tl.tensor,
    n_heads: tl.constexpr,
    head_size: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_width: tl.constexpr,
    # For `listed_attention`:
    slots_ptr: tl.tensor = None,  # [n_rows, n_distances]
    residual_ptr: tl.tensor = None,  # as the queries
    residual_stride: tl.tensor = 0,
    # For `ring_attention`:
    log_masses_ptr: tl.tensor = None,  # [n_parts, n_rows, n_heads]
    places_ptr: tl.tensor = None,  # [n_rows, 2]
    places_stride: tl.tensor = 0,
    bounds_ptr: tl.tensor = None,  # [n_heads + 1]
    bias_ptr: tl.tensor = None,  # [n_heads, n_distances]
    distance_keys_ptr: tl.tensor = None,  # [n_heads, n_distances, head_size]
    window: tl.constexpr = None,
    per_step: tl.constexpr = None,
) -> None:
    row, head, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    features = tl.arange(0, tile_width)[None, :]
    inside, columns = features < head_size, head * head_size + features
    await_inputs()
    query = tl.load(queries_ptr + row * query_stride + columns, inside, 0.0).to(tl.float32)
    if slots_ptr is None:
        cache_row = tl.load(places_ptr + row * places_stride)
        position = tl.load(places_ptr + row * places_stride + 1)
        ring, size = find_ring(bounds_ptr, cache_row, head, n_heads)
        in_window = tl.minimum(position, (window - 1) * per_step + position % per_step) + 1
        n_keys = tl.where(cache_row < 0, 0, tl.minimum(in_window, size - per_step + 1)).to(tl.int32)
        own_slot = (position % size).to(tl.int32)
        to_values: tl.constexpr = head_size
    else:
        n_keys = n_distances
        to_values: tl.constexpr = n_heads * head_size  # type: ignore[no-redef]

    peak = tl.full((1, 1), -1e30, tl.float32)  # finite, for a part that sees nothing
    mass = tl.zeros((1, 1), tl.float32)
    mixed = tl.zeros((1, tile_width), tl.float32)
    for first in range(part * tile_keys, n_keys, tl.num_programs(2) * tile_keys):
        distances = first + tl.arange(0, tile_keys)[:, None]
        seen = distances < n_keys  # nothing else is read: zero times a stale NaN is still NaN
        if slots_ptr is None:
            slots = ring + (own_slot - distances + tl.where(distances > own_slot, size, 0))
            key_ptrs = cache_ptr + slots * (2 * to_values) + features
        else:
            slots = tl.load(slots_ptr + row * n_distances + distances, seen, -1).to(tl.int64)
            key_ptrs, seen = cache_ptr + slots * (2 * to_values) + columns, slots >= 0
        keys = tl.load(key_ptrs, seen & inside, 0.0).to(tl.float32)
        values = tl.load(key_ptrs + to_values, seen & inside, 0.0).to(tl.float32)
        entries = head * n_distances + distances
        if distance_keys_ptr is not None:
            keys += tl.load(distance_keys_ptr + entries * head_size + features, seen & inside, 0.0)
        scores = tl.sum(keys * query, 1)[:, None]
        if bias_ptr is not None:
            scores += tl.load(bias_ptr + entries, seen, 0.0)
        scores = tl.where(seen, scores, float("-inf"))
        peak, mass, mixed = online_softmax(peak, mass, mixed, scores, values)

    mass = tl.where(mass == 0, 1.0, mass)
    mixed /= mass
    if residual_ptr is not None:
        mixed += tl.load(residual_ptr + row * residual_stride + columns, inside, 0.0)
    out_row = part * tl.num_programs(0) + row
    tl.store(out_ptr + out_row * (n_heads * head_size) + columns, mixed, inside)
    if log_masses_ptr is not None:
        tl.store(log_masses_ptr + out_row * n_heads + head, tl.sum(peak + tl.log(mass)))


class _Tiles(NamedTuple):
    keys: int
    width: int
    n_warps: int = 8


def _choose_tiles(n_distances: int, head_size: int) -> _Tiles:
    width = triton.next_power_of_2(head_size)
    return _Tiles(tile_size(n_distances, min(max(4096 // width, 1), 256)), width)


def ring_attention(
    queries: Tensor,  # [rows, heads * head size], already scaled
    cache: Tensor,  # contiguous
    rings: Rings,
    distances: Distances,
) -> tuple[Tensor, Tensor | None]:
    """Results [parts, rows, heads * head size], and their `log_masses` for `linear` to merge them.

    A few queries would leave a GPU idle while they read a long memory, so blocks share out the
    keys. With one part there is nothing to merge, and there are no masses.
    """
    (n_heads, n_distances), n_rows, head_size = distances.bias.shape, len(queries), cache.shape[3]
    tiles = _choose_tiles(n_distances, head_size)
    n_tiles = triton.cdiv(n_distances, tiles.keys) if n_rows <= FEW_ROWS else 1
    n_parts = min(triton.next_power_of_2(n_tiles), _MOST_PARTS)  # few choices, few compilations
    out = queries.new_empty((n_parts, *queries.shape), dtype=torch.float32)
    log_masses = out.new_empty((n_parts, n_rows, n_heads)) if n_parts > 1 else None
    _decode_attention_kernel[n_rows, n_heads, n_parts](
        queries_ptr=queries,
        cache_ptr=cache,
        out_ptr=out,
        query_stride=queries.stride(0),
        n_distances=n_distances,
        n_heads=n_heads,
        head_size=head_size,
        log_masses_ptr=log_masses,
        places_ptr=rings.places,
        places_stride=rings.places.stride(0),
        bounds_ptr=rings.bounds,
        bias_ptr=distances.bias,
        distance_keys_ptr=distances.keys,
        window=rings.window,
        per_step=rings.per_step,
        **launch_options(tiles),
        maxnreg=_MOST_REGISTERS,
    )
    return out, log_masses


def listed_attention(
    queries: Tensor,  # [rows, heads * head size], already scaled
    cache: Tensor,  # [slots, 2, heads, head size], contiguous
    slots: Tensor,  # [rows, keys], contiguous: those that each query sees, or -1
    residual: Tensor | None = None,  # as the queries
) -> Tensor:
    """The result is as the queries, in float32. A query that sees nothing adds nothing."""
    (n_rows, n_keys), (n_heads, head_size) = slots.shape, cache.shape[2:]
    out = queries.new_empty(queries.shape, dtype=torch.float32)
    tiles = _choose_tiles(n_keys, head_size)
    _decode_attention_kernel[n_rows, n_heads, 1](
        queries_ptr=queries,
        cache_ptr=cache,
        out_ptr=out,
        query_stride=queries.stride(0),
        n_distances=n_keys,
        n_heads=n_heads,
        head_size=head_size,
        slots_ptr=slots,
        residual_ptr=residual,
        residual_stride=0 if residual is None else residual.stride(0),
        **launch_options(tiles),
        maxnreg=_MOST_REGISTERS,
    )
    return out
