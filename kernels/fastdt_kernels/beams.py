"""The launch that begins a pass over a beam search's tokens: embeds them, and lists what each sees.

Keys and values are stored once, in a pool: first a ring for each sequence's prefix, then a level
for each depth of the search, with a slot for every beam. A beam is only a list of slots. Lists of
even and odd depths lie apart, so that a child can copy its parent's while others are written.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastdt_kernels._tiles import await_inputs, block_range, launch_options, tile_size
from fastdt_kernels.timeline import Timeline


class Pool(NamedTuple):
    n_sequences: int
    ring_size: int  # a window, and the most tokens that one call adds to a prefix
    n_levels: int  # the deepest search, or a window if that is less
    n_beams: int

    @property
    def n_slots(self) -> int:
        return self.n_sequences * self.ring_size + self.n_levels * self.n_beams


class BeamSlots(NamedTuple):
    slots: Tensor  # [rows], as in `CacheWrite`
    visible: Tensor  # [rows, window], for `listed_attention`
    next_kind: Tensor  # [1]: the place in its step of the token after the first row's


@triton.jit(do_not_specialize=["n_rows", "n_sequences", "n_beams"])
def _branch_kernel(
    given_ptr: tl.tensor,  # [n_rows, 5]
    embeddings_ptr: tl.tensor,  # [per_step, n_choices, width]
    positions_ptr: tl.tensor,  # [context * per_step, width]
    lists_ptr: tl.tensor,  # [2, n_beams, n_levels], newest first
    out_ptr: tl.tensor,  # [n_rows, width]
    slots_ptr: tl.tensor,
    visible_ptr: tl.tensor,
    next_kind_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_sequences: tl.tensor,
    ring_size: tl.constexpr,
    n_levels: tl.constexpr,
    n_beams: tl.tensor,
    per_step: tl.constexpr,
    context: tl.constexpr,
    n_choices: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    window: tl.constexpr = context * per_step
    rows = block_range(tl.program_id(0), tile_rows)[:, None]
    live = rows < n_rows
    await_inputs()
    sequence = tl.load(given_ptr + 5 * rows, live, -1)
    position = tl.load(given_ptr + 5 * rows + 1, live, 0)
    token = tl.load(given_ptr + 5 * rows + 2, live, 0)
    depth = tl.load(given_ptr + 5 * rows + 3, live, 0)
    parent = tl.load(given_ptr + 5 * rows + 4, live, 0)
    used, kind = sequence >= 0, (position % per_step).to(tl.int32)

    columns = tl.arange(0, tile_width)[None, :]
    inside = columns < width
    x = tl.load(embeddings_ptr + (kind * n_choices + token) * width + columns, used & inside, 0.0)
    x += tl.load(positions_ptr + position % window * width + columns, used & inside, 0.0)
    tl.store(out_ptr + rows * width + columns, x, live & inside)

    ring, in_ring = sequence * ring_size, (position % ring_size).to(tl.int32)
    in_level = n_sequences.to(tl.int64) * ring_size + depth % n_levels * n_beams + rows
    own = tl.where(depth < 0, ring + in_ring, in_level)
    tl.store(slots_ptr + rows, tl.where(used & (kind != per_step - 1), own, -1), live)
    tl.store(next_kind_ptr + rows, (kind + 1) % per_step, rows == 0)

    parent_list = lists_ptr + ((1 - (depth & 1)) * n_beams + parent) * n_levels
    own_list = lists_ptr + ((depth & 1) * n_beams + rows) * n_levels
    furthest = tl.minimum(position, window - per_step + kind)
    for first in range(0, window, tile_keys):
        distances = first + tl.arange(0, tile_keys)[None, :]
        exists = distances < window
        in_beam = used & exists & (distances <= depth)
        inherited = tl.load(parent_list + distances - 1, in_beam & (distances > 0), 0)
        in_prefix = ring + (in_ring - distances + tl.where(distances > in_ring, ring_size, 0))
        slots = tl.where(distances == 0, own, tl.where(in_beam, inherited, in_prefix))
        tl.store(own_list + distances, slots, in_beam)
        hidden = distances % per_step == (kind + 1) % per_step  # the last token of a step
        slots = tl.where(used & (distances <= furthest) & ~hidden, slots, -1)
        tl.store(visible_ptr + rows * window + distances, slots, live & exists)


def branch(
    given: Tensor,  # [rows, 5], int64 and contiguous
    embeddings: Tensor,  # [per_step, choices, width], contiguous
    positions: Tensor,  # [context * per_step, width], contiguous; they repeat
    lists: Tensor,  # [2, pool.n_beams, pool.n_levels], int64 and contiguous
    pool: Pool,
    timeline: Timeline,
) -> tuple[Tensor, BeamSlots]:
    """The tokens' embeddings, [rows, width]. No token sees the last one of any step.

    A row is its sequence (-1 if spare), position, token, depth and parent. At depth -1 it extends
    its sequence's prefix. Otherwise all rows are at one depth, and row i becomes beam i: its
    `parent` of the depth before, or at depth 0 the prefix, followed by its token.
    """
    n_rows, (window, width) = len(given), positions.shape
    out = positions.new_empty(n_rows, width)
    beam_slots = BeamSlots(
        given.new_empty(n_rows), given.new_empty(n_rows, window), given.new_empty(1)
    )
    tile_width = triton.next_power_of_2(width)
    tile_rows = max(1, min(4, 1024 // tile_width))
    _branch_kernel[(triton.cdiv(n_rows, tile_rows),)](
        given_ptr=given,
        embeddings_ptr=embeddings,
        positions_ptr=positions,
        lists_ptr=lists,
        out_ptr=out,
        slots_ptr=beam_slots.slots,
        visible_ptr=beam_slots.visible,
        next_kind_ptr=beam_slots.next_kind,
        n_rows=n_rows,
        **pool._asdict(),
        per_step=timeline.per_step,
        context=timeline.context,
        n_choices=embeddings.shape[1],
        width=width,
        tile_rows=tile_rows,
        tile_keys=tile_size(window, 256),
        tile_width=tile_width,
        **launch_options(),
    )
    return out, beam_slots
