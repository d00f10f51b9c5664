"""The launch that begins a pass: makes its tokens, and works out where each belongs in a cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import (
    activate,
    await_inputs,
    block_range,
    launch_options,
    normalise,
    scale_and_shift,
    tile_size,
)
from fastdt_kernels.timeline import INDEX_KINDS, Timeline, locate_token, token_indices


class InputProjection(NamedTuple):
    """Token j of sequence i is inputs[i] @ weight[j] + bias[j], plus `last[i]` for the last."""

    inputs: Tensor  # [n, at least n_inputs]
    weight: Tensor  # [per_step, n_inputs, width], contiguous
    bias: Tensor  # [per_step, width], contiguous
    last: Tensor | None = None  # [n, width], contiguous


class KeptTokens(NamedTuple):
    """The tokens come from where earlier passes kept them."""

    kept: Tensor  # [sequences, capacity, width], contiguous
    padding: Tensor | None = None  # [per_step, width], contiguous


class Table(NamedTuple):
    rows: Tensor  # [rows, width], contiguous; an index past the end takes the last
    kind: str  # one of the first four `INDEX_KINDS`


class LayerNorm(NamedTuple):
    eps: float
    gain: Tensor | None
    bias: Tensor | None


class Places(NamedTuple):
    """Where a pass's tokens go, in the terms of `cached_attention` and `CacheWrite`."""

    cache_rows: Tensor  # [n]
    starts: Tensor  # [n]
    newest: Tensor  # [n], the position of the last token
    slots: Tensor  # [n * tokens]
    tokens: Tensor  # [n * tokens, 2], the places of `decode_attention.Rings`


@triton.jit
def _table_rows(
    table_ptrs: tl.tensor,  # [1, tile], of the first row
    mask: tl.tensor,
    indices: tl.tensor,  # one for each kind
    kind: tl.constexpr,
    n_rows: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    index = tl.minimum(tl.maximum(indices[kind], 0), n_rows - 1)
    return tl.load(table_ptrs + index * width, mask, 0.0)


@triton.jit(do_not_specialize=["n_rows", "steps_stride"])
def _embed_kernel(
    steps_ptr: tl.tensor,  # [2, n]
    out_ptr: tl.tensor,  # [n_rows, width]
    cache_rows_ptr: tl.tensor,  # [n]
    starts_ptr: tl.tensor,  # [n]
    newest_ptr: tl.tensor,  # [n]
    slots_ptr: tl.tensor,  # [n_rows]
    tokens_ptr: tl.tensor,  # [n_rows, 2]
    steps_copy_ptr: tl.tensor,  # as the steps. This and the other pointers may be None.
    source_ptr: tl.tensor,  # [n_rows, width], or a projection's inputs
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    last_ptr: tl.tensor,
    kept_ptr: tl.tensor,  # read if there is no source, and otherwise written
    padding_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    table_ptrs: tl.tensor,  # a tuple
    steps_stride: tl.tensor,
    source_stride: tl.tensor,
    n_rows: tl.tensor,
    per_step: tl.constexpr,
    context: tl.constexpr,
    window_steps: tl.constexpr,
    padded: tl.constexpr,
    sliding: tl.constexpr,
    n_action_tokens: tl.constexpr,
    prompt: tl.constexpr,
    prefix: tl.constexpr,
    n_tokens: tl.constexpr,
    n_inputs: tl.constexpr,
    width: tl.constexpr,
    activation: tl.constexpr,
    table_kinds: tl.constexpr,
    table_sizes: tl.constexpr,
    n_before_norm: tl.constexpr,
    norm_eps: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_inputs: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    ring_steps: tl.constexpr = window_steps + 1
    capacity: tl.constexpr = ring_steps * per_step
    rows = block_range(tl.program_id(0), tile_rows)[:, None]
    columns = tl.arange(0, tile_width)[None, :]
    live, inside = rows < n_rows, columns < width
    sequence, token = rows // n_tokens, rows % n_tokens
    await_inputs()
    cache_row = tl.load(steps_ptr + sequence, live, -1)
    given_step = tl.load(steps_ptr + steps_stride + sequence, live, 0)

    x = tl.zeros((tile_rows, tile_width), tl.float32)
    if weight_ptr is not None:  # before any store, so that these loads overlap the two above
        for first_input in range(0, n_inputs, tile_inputs):
            inputs = first_input + tl.arange(0, tile_inputs)[None, :]
            used = live & (inputs < n_inputs)
            given = tl.load(source_ptr + sequence * source_stride + inputs, used, 0.0)
            offsets = ((token * n_inputs + inputs) * width)[:, :, None] + columns[:, None, :]
            weight = tl.load(weight_ptr + offsets, used[:, :, None] & inside[:, None, :], 0.0)
            x += tl.sum(given[:, :, None] * weight, 1)
        x += tl.load(bias_ptr + token * width + columns, inside, 0.0)
        if last_ptr is not None:
            is_last = live & inside & (token == n_tokens - 1)
            x += tl.load(last_ptr + sequence * width + columns, is_last, 0.0)
    elif source_ptr is not None:
        x += tl.load(source_ptr + rows * source_stride + columns, live & inside, 0.0)

    step = given_step + 1 if prefix else given_step
    position, first, first_real, first_new = locate_token(
        step, token, prefix, per_step, context, window_steps, padded, n_action_tokens, prompt
    )
    # A short prefix is followed by blank tokens. They are cached too, where the step will replace
    # them, so that attention finds nothing stale there.
    stored = cache_row >= 0
    if not prefix:  # only kept tokens can give the padding that stands before the first real one
        stored &= position >= (first if source_ptr is None else first_new)
    counted = position - (window_steps * per_step if sliding else first)
    in_cache = counted
    if sliding:  # less some whole turns of the ring, so that no episode is too long for 32 bits
        in_cache -= tl.maximum(step // ring_steps - 1, 0) * capacity

    if kept_ptr is not None:
        kept_ptrs = kept_ptr + (cache_row * capacity + position % capacity) * width + columns
    if source_ptr is None:
        known = stored & inside & (position < first_new) if prefix else stored & inside
        x += tl.load(kept_ptrs, known & (position >= first_real), 0.0)
        if padded:
            padding_ptrs = padding_ptr + position % per_step * width + columns
            x += tl.load(padding_ptrs, known & (position < first_real), 0.0)

    x = activate(x, activation)
    indices = token_indices(position, first, step, per_step, window_steps)
    for i in tl.static_range(len(table_ptrs) + 1):
        if i == n_before_norm and norm_eps is not None:
            x = normalise(x, inside, width, norm_eps)
            x = scale_and_shift(x, gain_ptr, shift_ptr, columns, inside)
        if i < len(table_ptrs):
            x += _table_rows(
                table_ptrs[i] + columns, inside, indices, table_kinds[i], table_sizes[i], width
            )
    tl.store(out_ptr + rows * width + columns, x, live & inside)
    if kept_ptr is not None and source_ptr is not None:
        tl.store(kept_ptrs, x, stored & inside)

    slot = cache_row * capacity + in_cache % capacity
    tl.store(slots_ptr + rows, tl.where(stored, slot, -1), live)
    tl.store(tokens_ptr + 2 * rows, tl.where(stored, cache_row, -1), live)
    tl.store(tokens_ptr + 2 * rows + 1, counted, live)
    leads = live & (token == 0)
    tl.store(cache_rows_ptr + sequence, cache_row, leads)
    tl.store(starts_ptr + sequence, in_cache, leads)
    tl.store(newest_ptr + sequence, in_cache + n_tokens - 1, leads)
    if steps_copy_ptr is not None:
        tl.store(steps_copy_ptr + sequence, cache_row, leads)
        tl.store(steps_copy_ptr + steps_stride + sequence, given_step, leads)


def embed(
    source: InputProjection | KeptTokens | Tensor,  # a tensor is [n * tokens, width]
    steps: Tensor,  # [2, n], int64: each sequence's cache row (-1 if spare), and its latest step
    timeline: Timeline,
    *,
    prefix: bool = False,
    activation: str = "identity",
    tables: Sequence[Table] = (),
    scaling: LayerNorm | None = None,
    tables_after: Sequence[Table] = (),
    keep: Tensor | None = None,  # receives the result, for a later `KeptTokens`
    steps_copy: Tensor | None = None,  # receives `steps`, and has its strides
) -> tuple[Tensor, Places]:
    """scaling(activation(source) + tables) + tables_after, as [n * tokens, width].

    `steps` and a projection's inputs may lie in pinned host memory.
    """
    projection, given, kept, padding = None, None, keep, None
    if isinstance(source, InputProjection):
        projection, given, like = source, source.inputs, source.weight
    elif isinstance(source, KeptTokens):
        (kept, padding), like = source, source.kept
    else:
        given = like = source
    n_inputs = projection.weight.shape[1] if projection else 0
    n, width = steps.shape[1], like.shape[-1]
    n_tokens = timeline.prefix_tokens if prefix else timeline.per_step
    n_rows = n * n_tokens
    out = like.new_empty((n_rows, width), dtype=torch.float32)
    places = Places(
        like.new_empty(n, dtype=torch.int32),
        like.new_empty(n, dtype=torch.int32),
        like.new_empty(n, dtype=torch.int32),
        like.new_empty(n_rows, dtype=torch.int64),
        like.new_empty((n_rows, 2), dtype=torch.int64),
    )
    tile_width = triton.next_power_of_2(width)
    tile_inputs = tile_size(n_inputs, max(1, 8192 // tile_width)) if n_inputs else 1
    tile_rows = max(1, min(16, 2048 // (tile_width * tile_inputs)))
    every_table = [*tables, *tables_after]
    _embed_kernel[(triton.cdiv(n_rows, tile_rows),)](
        steps_ptr=steps,
        out_ptr=out,
        **{f"{name}_ptr": tensor for name, tensor in places._asdict().items()},
        steps_copy_ptr=steps_copy,
        source_ptr=given,
        weight_ptr=projection and projection.weight,
        bias_ptr=projection and projection.bias,
        last_ptr=projection and projection.last,
        kept_ptr=kept,
        padding_ptr=padding,
        gain_ptr=scaling and scaling.gain,
        shift_ptr=scaling and scaling.bias,
        table_ptrs=tuple(table.rows for table in every_table),
        steps_stride=steps.stride(0),
        source_stride=0 if given is None else given.stride(0),
        n_rows=n_rows,
        **timeline._asdict(),
        prefix=prefix,
        n_tokens=n_tokens,
        n_inputs=n_inputs,
        width=width,
        activation=activation,
        table_kinds=tuple(INDEX_KINDS.index(table.kind) for table in every_table),
        table_sizes=tuple(len(table.rows) for table in every_table),
        n_before_norm=len(tables),
        norm_eps=scaling and scaling.eps,
        tile_rows=tile_rows,
        tile_inputs=tile_inputs,
        tile_width=tile_width,
        **launch_options(),
    )
    return out, places
