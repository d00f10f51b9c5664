"""Attention whose mask, bias and scale are tables over the slots of the query and of the key."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import await_inputs, launch_options, online_softmax, tile_size


@triton.jit
def _slot_attention_kernel(
    queries_ptr: tl.tensor,  # [n * n_tokens, n_heads * head_size]
    cache_ptr: tl.tensor,  # [cache rows, capacity, 2, n_cache_heads, head_size]
    rows_ptr: tl.tensor,  # [n]
    starts_ptr: tl.tensor,  # [n]
    bias_ptr: tl.tensor,  # [n_tables, n_slots, n_slots]
    scale_ptr: tl.tensor,  # as the bias, or None
    residual_ptr: tl.tensor,  # as the queries, or None
    out_ptr: tl.tensor,  # as the queries, but contiguous
    query_stride: tl.tensor,
    residual_stride: tl.tensor,
    n_tokens: tl.constexpr,
    capacity: tl.constexpr,
    n_heads: tl.constexpr,
    n_cache_heads: tl.constexpr,
    head_size: tl.constexpr,
    n_tables: tl.constexpr,
    n_slots: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    features = tl.arange(0, tile_width)[None, :]
    inside, columns = features < head_size, head * head_size + features
    await_inputs()
    query = tl.load(queries_ptr + row * query_stride + columns, inside, 0.0).to(tl.float32)
    cache_row = tl.load(rows_ptr + row // n_tokens).to(tl.int64)
    start = tl.load(starts_ptr + row // n_tokens)
    own_slot = start + row % n_tokens
    n_keys = tl.where((cache_row >= 0) & (own_slot >= 0), start + n_tokens, 0).to(tl.int32)
    table_row = (head % n_tables * n_slots + own_slot) * n_slots
    to_values: tl.constexpr = n_cache_heads * head_size
    cache_ptr += cache_row * capacity * (2 * to_values) + head % n_cache_heads * head_size

    peak = tl.full((1, 1), -1e30, tl.float32)  # finite, for a query that sees nothing
    mass = tl.zeros((1, 1), tl.float32)
    mixed = tl.zeros((1, tile_width), tl.float32)
    for first in range(0, n_keys, tile_keys):
        slots = first + tl.arange(0, tile_keys)[:, None]
        bias = tl.load(bias_ptr + table_row + slots, slots < n_keys, float("-inf"))
        seen = bias != float("-inf")  # nothing else is read: zero times a stale NaN is still NaN
        key_ptrs = cache_ptr + slots.to(tl.int64) * (2 * to_values) + features
        scores = tl.sum(tl.load(key_ptrs, seen & inside, 0.0).to(tl.float32) * query, 1)[:, None]
        if scale_ptr is not None:
            scores *= tl.load(scale_ptr + table_row + slots, seen, 0.0)
        values = tl.load(key_ptrs + to_values, seen & inside, 0.0).to(tl.float32)
        peak, mass, mixed = online_softmax(peak, mass, mixed, scores + bias, values)

    mixed /= tl.where(mass == 0, 1.0, mass)
    if residual_ptr is not None:
        mixed += tl.load(residual_ptr + row * residual_stride + columns, inside, 0.0)
    tl.store(out_ptr + row * (n_heads * head_size) + columns, mixed, inside)


def slot_attention(
    queries: Tensor,  # [n * tokens, heads * head size], already scaled
    cache: Tensor,  # [cache rows, capacity, 2, heads or 1, head size], contiguous
    cache_rows: Tensor,  # [n]; -1 for a spare sequence
    starts: Tensor,  # [n], the slot of each first query; a query at a negative one sees nothing
    bias: Tensor,  # [heads or 1, slots, slots], contiguous
    scale: Tensor | None = None,  # as the bias
    residual: Tensor | None = None,  # as the queries
) -> Tensor:
    """Each score is multiplied by the scale, and then gains the bias. The result is float32.

    A query sees every key up to its sequence's last query, unless the bias is minus infinity.
    """
    (_, capacity, _, n_cache_heads, head_size), n_slots = cache.shape, bias.shape[1]
    n_heads, tile_width = queries.shape[1] // head_size, triton.next_power_of_2(head_size)
    out = queries.new_empty(queries.shape, dtype=torch.float32)
    _slot_attention_kernel[len(queries), n_heads](
        queries_ptr=queries,
        cache_ptr=cache,
        rows_ptr=cache_rows,
        starts_ptr=starts,
        bias_ptr=bias,
        scale_ptr=scale,
        residual_ptr=residual,
        out_ptr=out,
        query_stride=queries.stride(0),
        residual_stride=0 if residual is None else residual.stride(0),
        n_tokens=len(queries) // len(starts),
        capacity=capacity,
        n_heads=n_heads,
        n_cache_heads=n_cache_heads,
        head_size=head_size,
        n_tables=len(bias),
        n_slots=n_slots,
        tile_keys=tile_size(n_slots, min(max(2048 // tile_width, 1), 128)),
        tile_width=tile_width,
        **launch_options(),
    )
    return out
