"""Causal attention with an online softmax, over a ring-indexed KV cache or over plain tensors.

Tensors are [batch, tokens, heads, head size], with any strides but the last. Keys and values may
have fewer heads than the queries. A cache is [rows, capacity, heads, head size], and holds the
token at position p in slot p % capacity.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels import _checks
from fastdt_kernels._tiles import add_product, await_inputs, block_range, launch_options, tile_size


@triton.jit
def _find_sequence(
    starts_ptr: tl.tensor, rows_ptr: tl.tensor, batch: tl.tensor, n_cache_rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first position, its row of the cache, and whether that row exists."""
    start = 0 if starts_ptr is None else tl.load(starts_ptr + batch)
    row = batch if rows_ptr is None else tl.load(rows_ptr + batch).to(tl.int64)
    return start, row, (row >= 0) & (row < n_cache_rows)


@triton.jit(do_not_specialize=["n_cache_rows"])
def _append_kernel(
    new_ptr: tl.tensor,  # [batch, n_tokens, n_heads, head_size]
    cache_ptr: tl.tensor,  # [n_cache_rows, capacity, n_heads, head_size]
    starts_ptr: tl.tensor,  # [batch] or None
    rows_ptr: tl.tensor,  # [batch] or None
    new_strides: tl.tensor,
    cache_strides: tl.tensor,
    n_cache_rows: tl.tensor,
    n_tokens: tl.tensor,
    capacity: tl.constexpr,
    n_heads: tl.constexpr,
    head_size: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    await_inputs()
    batch, token = tl.program_id(0).to(tl.int64) // n_tokens, tl.program_id(0) % n_tokens
    start, row, row_exists = _find_sequence(starts_ptr, rows_ptr, batch, n_cache_rows)
    columns = block_range(tl.program_id(1), tile_width)
    heads, features = columns // head_size, columns % head_size
    mask = heads < tl.where(row_exists & (start + token >= 0), n_heads, 0)
    new_ptr += batch * new_strides[0] + token.to(tl.int64) * new_strides[1]
    slot = ((start + token) % capacity).to(tl.int64)
    cache_ptr += row * cache_strides[0] + slot * cache_strides[1]
    new = tl.load(new_ptr + heads * new_strides[2] + features, mask)
    tl.store(cache_ptr + heads * cache_strides[2] + features, new, mask)


@triton.jit
def _oldest_in_reach(
    position: tl.tensor, capacity: tl.tensor, window: tl.constexpr, per_step: tl.constexpr
) -> tl.tensor:
    if window is None:
        oldest = position - capacity + 1
    else:
        oldest = (position // per_step - window + 1) * per_step
    return tl.maximum(oldest, 0)


@triton.jit(do_not_specialize=["n_cache_rows", "n_tokens", "capacity"])
def _attention_kernel(
    queries_ptr: tl.tensor,  # [batch, n_tokens, n_heads, head_size]
    keys_ptr: tl.tensor,  # [n_cache_rows, capacity, n_heads / heads_per_key, head_size]
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,  # as the queries, but contiguous
    residual_ptr: tl.tensor,  # as the queries, or None
    starts_ptr: tl.tensor,  # [batch] or None
    rows_ptr: tl.tensor,  # [batch] or None
    query_strides: tl.tensor,
    key_strides: tl.tensor,
    value_strides: tl.tensor,
    residual_strides: tl.tensor,
    n_cache_rows: tl.tensor,
    n_tokens: tl.tensor,
    capacity: tl.tensor,
    scale: tl.constexpr,
    n_heads: tl.constexpr,
    heads_per_key: tl.constexpr,
    head_size: tl.constexpr,
    window: tl.constexpr,
    per_step: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_inner: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    n_tiles = (n_tokens + tile_queries - 1) // tile_queries
    batch, tile = (tl.program_id(0) // n_tiles).to(tl.int64), tl.program_id(0) % n_tiles
    head = tl.program_id(1).to(tl.int64)
    # A head wider than a tile is shared out among blocks, each of which works out the scores.
    features = tl.program_id(2) * tile_width + tl.arange(0, tile_width)
    await_inputs()
    start, row, row_exists = _find_sequence(starts_ptr, rows_ptr, batch, n_cache_rows)
    tokens = block_range(tile, tile_queries)[:, None]
    live = tokens < n_tokens
    queries_ptr += batch * query_strides[0] + head * query_strides[2]
    keys_ptr += row * key_strides[0] + head // heads_per_key * key_strides[2]
    values_ptr += row * value_strides[0] + head // heads_per_key * value_strides[2]

    # Only keys that some query sees are read: zero times a stale NaN would still be NaN.
    lowest = start + tile * tile_queries
    begin = _oldest_in_reach(lowest, capacity, window, per_step)
    end = tl.minimum(lowest + tile_queries, start + n_tokens)
    n_keys = tl.where(row_exists & (end > begin), end - begin, 0).to(tl.int32)
    first_slot = (begin % capacity).to(tl.int32)
    positions = lowest + tl.arange(0, tile_queries)[:, None]
    newest = (positions - begin).to(tl.int32)  # these two count from `begin`
    oldest = (_oldest_in_reach(positions, capacity, window, per_step) - begin).to(tl.int32)

    # One query's softmax runs down a column and a tile's along its rows, so that in both cases the
    # scores stay in the threads that worked them out.
    alone: tl.constexpr = tile_queries == 1
    key_axis: tl.constexpr = 0 if alone else 1
    mask = live & (features[None, :] < head_size)
    if residual_ptr is not None:
        residual_ptr += batch * residual_strides[0] + head * residual_strides[2]
        residual_ptrs = residual_ptr + tokens * residual_strides[1] + features[None, :]
        if alone:  # small enough to hold while the rest arrives
            residual = tl.load(residual_ptrs, mask, 0.0)
    peak = tl.full((tile_queries, 1), -1e30, tl.float32)  # finite, for rows that see nothing yet
    mass = tl.zeros((tile_queries, 1), tl.float32)
    mixed = tl.zeros((tile_queries, tile_width), tl.float32)
    for first in range(0, n_keys, tile_keys):
        index = first + tl.arange(0, tile_keys)[:, None]
        wanted = index < n_keys
        slots = first_slot + index  # which is under three times the capacity
        slots = tl.where(slots >= capacity, slots - capacity, slots)
        slots = tl.where(slots >= capacity, slots - capacity, slots).to(tl.int64)
        value_ptrs = values_ptr + slots * value_strides[1] + features[None, :]
        values = tl.load(value_ptrs, wanted & (features[None, :] < head_size), 0.0)
        scores = tl.zeros((tile_keys, 1) if alone else (tile_queries, tile_keys), tl.float32)
        for offset in range(0, head_size, tile_inner):
            columns = offset + tl.arange(0, tile_inner)[None, :]
            inside = columns < head_size
            queries = tl.load(queries_ptr + tokens * query_strides[1] + columns, live & inside, 0.0)
            keys = tl.load(keys_ptr + slots * key_strides[1] + columns, wanted & inside, 0.0)
            if alone:
                scores += tl.sum(keys.to(tl.float32) * queries.to(tl.float32), 1)[:, None]
            else:
                scores = add_product(scores, queries, keys)
        if alone:
            seen = wanted
        else:
            across = first + tl.arange(0, tile_keys)[None, :]
            seen = (across < n_keys) & (across <= newest) & (across >= oldest)
        scores = tl.where(seen, scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, key_axis, keep_dims=True))
        weights, decay = tl.exp(scores - higher), tl.exp(peak - higher)
        mass, peak = mass * decay + tl.sum(weights, key_axis, keep_dims=True), higher
        if alone:
            mixed = mixed * decay + tl.sum(weights * values.to(tl.float32), 0)[None, :]
        else:
            mixed = add_product(mixed * decay, weights, tl.trans(values))

    mixed /= tl.where(mass == 0, 1.0, mass)
    if residual_ptr is not None:
        mixed += residual if alone else tl.load(residual_ptrs, mask, 0.0)
    out_ptr += (batch * n_tokens * n_heads + head) * head_size
    tl.store(out_ptr + tokens * (n_heads * head_size) + features[None, :], mixed, mask)


class _Tiles(NamedTuple):
    queries: int
    keys: int
    inner: int  # features, in the product of queries and keys
    width: int  # features of the values
    n_warps: int
    n_stages: int = 1


def _choose_tiles(
    n_sequences: int, n_tokens: int, capacity: int, head_size: int, dtype: torch.dtype
) -> _Tiles:
    width = tile_size(head_size, 128)
    # A block for each query: as far as possible, all its keys arrive in one round trip.
    if n_tokens <= 4 or (n_sequences * n_tokens <= 1024 and capacity <= 128):
        return _Tiles(1, tile_size(capacity, 8192 // width), width, width, 8 if width > 32 else 4)
    n_keys = 16 if dtype == torch.float32 and width > 32 else 32  # more would spill registers
    return _Tiles(64, n_keys, min(width, 32), width, 4)


def append_to_cache(
    cache: Tensor, new: Tensor, starts: Tensor | None, *, cache_rows: Tensor | None = None
) -> None:
    """Stores keys or values. `cached_attention` describes `starts` and `cache_rows`."""
    _checks.check_heads(cache=cache, new=new)
    _checks.check_places(new, cache, starts, cache_rows)
    batch, n_tokens, n_heads, head_size = new.shape
    if n_heads != cache.shape[2]:
        raise ValueError(f"the cache has {cache.shape[2]} heads, not {n_heads}")
    tile_width = tile_size(n_heads * head_size, 1024)
    with torch.cuda.device_of(cache):
        _append_kernel[batch * n_tokens, triton.cdiv(n_heads * head_size, tile_width)](
            new_ptr=new,
            cache_ptr=cache,
            starts_ptr=starts,
            rows_ptr=cache_rows,
            new_strides=new.stride()[:3],
            cache_strides=cache.stride()[:3],
            n_cache_rows=len(cache),
            n_tokens=n_tokens,
            capacity=cache.shape[1],
            n_heads=n_heads,
            head_size=head_size,
            tile_width=tile_width,
            **launch_options(),
        )


def cached_attention(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    starts: Tensor | None,
    *,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    cache_rows: Tensor | None = None,
    window: int | None = None,
    tokens_per_step: int = 1,
    scale: float | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Each query attends to its own position and those before it. There is no backward pass.

    Nothing waits for the GPU, so a call can be captured in a CUDA graph. No value in `starts` or
    `cache_rows` leads to a read or write outside the caches.

    Args:
        starts: [batch], the position of each sequence's first query. None stands for zeros.
            A token at a negative position is not stored, and its result is zero.
        keys, values: the queries' own, to be stored first, if the caches do not hold them yet.
        cache_rows: [batch], each sequence's own row of the caches. One out of range, such as -1,
            marks a spare sequence, which stores nothing and gives zeros.
        window: how many steps a query sees, its own included. Without one, a sequence must not
            outgrow the cache.
        tokens_per_step: the window moves this many tokens at a time.
        scale: of the scores; by default 1 / sqrt(head size).
        residual: is added to the result, which takes its dtype.
    """
    _checks.check_heads(queries=queries, key_cache=key_cache, value_cache=value_cache)
    _checks.check_pair(key_cache, value_cache, queries.shape[2])
    _checks.check_places(queries, key_cache, starts, cache_rows)
    _checks.check_window(window, tokens_per_step)
    batch, n_tokens, n_heads, head_size = queries.shape
    capacity = key_cache.shape[1]
    if window and starts is not None and window * tokens_per_step + n_tokens - 1 > capacity:
        raise ValueError(
            f"{n_tokens} new tokens would overwrite part of the window: the cache needs a capacity "
            f"of {window * tokens_per_step + n_tokens - 1}, not {capacity}"
        )
    if residual is not None:
        _checks.check_heads(residual=residual)
        if (residual.shape, residual.device) != (queries.shape, queries.device):
            raise ValueError("residual must have the queries' shape and device")
    if keys is not None or values is not None:
        if keys is None or values is None:
            raise ValueError("pass both keys and values, or neither")
        _checks.check_self_attention(queries, keys, values, window, tokens_per_step)
        # Launches of their own, since one block's queries see another's tokens.
        append_to_cache(key_cache, keys, starts, cache_rows=cache_rows)
        append_to_cache(value_cache, values, starts, cache_rows=cache_rows)

    out = (queries if residual is None else residual).new_empty(queries.shape)
    tiles = _choose_tiles(batch * n_heads, n_tokens, capacity, head_size, queries.dtype)
    grid = (
        batch * triton.cdiv(n_tokens, tiles.queries),
        n_heads,
        triton.cdiv(head_size, tiles.width),
    )
    with torch.cuda.device_of(queries):
        _attention_kernel[grid](
            queries_ptr=queries,
            keys_ptr=key_cache,
            values_ptr=value_cache,
            out_ptr=out,
            residual_ptr=residual,
            starts_ptr=starts,
            rows_ptr=cache_rows,
            query_strides=queries.stride()[:3],
            key_strides=key_cache.stride()[:3],
            value_strides=value_cache.stride()[:3],
            residual_strides=(0, 0, 0) if residual is None else residual.stride()[:3],
            n_cache_rows=len(key_cache),
            n_tokens=n_tokens,
            capacity=capacity,
            scale=head_size**-0.5 if scale is None else float(scale),
            n_heads=n_heads,
            heads_per_key=n_heads // key_cache.shape[2],
            head_size=head_size,
            window=window,
            per_step=tokens_per_step,
            **launch_options(tiles),
            maxnreg=128 if tiles.queries == 1 else None,  # or ptxas spills, to stay within 80
        )
    return out


def causal_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    window: int | None = None,
    tokens_per_step: int = 1,
    scale: float | None = None,
) -> Tensor:
    """Tiled attention over whole sequences. `cached_attention` describes the options."""
    _checks.check_self_attention(queries, keys, values, window, tokens_per_step)
    return cached_attention(
        queries, keys, values, None, window=window, tokens_per_step=tokens_per_step, scale=scale
    )
