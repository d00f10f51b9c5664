"""The layouts of a KV cache: how a product writes to each, and how attention reads it."""

from itertools import accumulate

import torch
from torch import Tensor

from fastdt.compiler import ops
from fastdt.compiler.program import CacheShape
from fastdt.engines.cuda.stage_run import StageRun
from fastdt_kernels import cached_attention, flash
from fastdt_kernels.decode_attention import Distances, Rings, listed_attention, ring_attention
from fastdt_kernels.linear import CacheWrite
from fastdt_kernels.slot_attention import slot_attention
from fastdt_kernels.timeline import Timeline


class WindowCache:
    """A whole window for each environment, the same for every head."""

    def __init__(self, like: Tensor, num_envs: int, shape: CacheShape, timeline: Timeline) -> None:
        self.memory = like.new_zeros(num_envs, timeline.capacity, 2, *shape[:2])
        self._timeline = timeline

    def write(self, run: StageRun, n_outputs: int) -> CacheWrite:
        return CacheWrite(self.memory.flatten(2).flatten(0, 1), run.places.slots, n_outputs)

    def attend(self, run: StageRun, op: ops.Attend) -> Tensor:
        timeline, (keys, values) = self._timeline, self.memory.unbind(2)
        queries = run.read_heads(op.queries, op.n_heads).to(keys.dtype)
        residual = run.read_heads(op.target, op.n_heads) if op.accumulate else None
        if run.prefix and (package := flash.flash_attn_for(self.memory)):
            mixed = flash.flash_prefix_attention(
                package, queries, keys, values, run.places.cache_rows
            )
            mixed = mixed if residual is None else residual + mixed
        else:
            mixed = cached_attention(
                queries, keys, values, run.places.starts,
                cache_rows=run.places.cache_rows,
                window=timeline.context if timeline.sliding else None,
                tokens_per_step=timeline.per_step,
                scale=1.0,
                residual=residual,
            )  # fmt: skip
        return mixed.reshape(-1, op.target.width)

    def attend_by_slot(
        self, run: StageRun, op: ops.Attend, bias: Tensor, scale: Tensor | None
    ) -> Tensor:
        queries, places = run.read(op.queries), run.places
        residual = run.read(op.target) if op.accumulate else None
        return slot_attention(
            queries, self.memory, places.cache_rows, places.starts, bias, scale, residual
        )


class RingCache:
    """For scores that depend on distance. Each head keeps only the tokens that it can see."""

    def __init__(self, like: Tensor, num_envs: int, shape: CacheShape, timeline: Timeline) -> None:
        reaches = shape.reaches or [timeline.window_steps * timeline.per_step] * shape.n_heads
        bounds = [0, *accumulate(reach + timeline.per_step - 1 for reach in reaches)]
        self.memory = like.new_zeros(num_envs, bounds[-1], 2, shape.head_size)
        self._bounds = torch.tensor(bounds, dtype=torch.int32, device=like.device)
        self._timeline = timeline

    def write(self, run: StageRun, n_outputs: int) -> CacheWrite:
        return CacheWrite(self.memory, run.places.tokens, n_outputs, self._bounds)

    def attend_in_parts(
        self, run: StageRun, op: ops.Attend, distances: Distances
    ) -> tuple[Tensor, Tensor | None]:
        timeline = self._timeline
        rings = Rings(run.places.tokens, self._bounds, timeline.window_steps, timeline.per_step)
        return ring_attention(run.read(op.queries), self.memory, rings, distances)


class PoolCache:
    """For a beam search. Every token has a slot, and lists the slots that it sees."""

    def __init__(self, like: Tensor, n_slots: int, shape: CacheShape) -> None:
        self.memory = like.new_zeros(n_slots, 2, *shape[:2])

    def write(self, run: StageRun, n_outputs: int) -> CacheWrite:
        return CacheWrite(self.memory.flatten(1), run.beam_slots.slots, n_outputs)

    def attend(self, run: StageRun, op: ops.Attend) -> Tensor:
        residual = run.read(op.target) if op.accumulate else None
        return listed_attention(run.read(op.queries), self.memory, run.beam_slots.visible, residual)


Cache = WindowCache | RingCache | PoolCache
