"""A Trajectory Transformer's `TokenEngine`: one graph replay extends every beam by a token."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.cuda import CUDAGraph

from fastdt._util.memory import TooLargeError, check_fits_in_memory
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_tokens, ops
from fastdt.engines import EngineOptions
from fastdt.engines.cuda.caches import PoolCache
from fastdt.engines.cuda.gpu import Gpu, batch_sizes
from fastdt.engines.cuda.launches import Launcher
from fastdt.engines.cuda.stage_run import StageRun
from fastdt.engines.tokens import Limits, Prefix
from fastdt.spec import TrajectorySpec
from fastdt_kernels.beams import Pool, branch
from fastdt_kernels.linear import linear
from fastdt_kernels.timeline import Timeline

_GROUP_BEAMS = 8192  # these fill a GPU: more environments at once would only take more memory
_HOST_COPIES = 13  # of the logits: the pinned one, and the room that a search takes to rank them


class TokenNetwork:
    """The weights, the pool of keys and values, and the launches of one pass."""

    def __init__(
        self, checkpoint: Checkpoint, pool: Pool, device: torch.device, dtype: torch.dtype
    ) -> None:
        spec = checkpoint.spec(TrajectorySpec)
        program = compile_tokens(spec, checkpoint.weights)
        *blocks, norm = program.blocks.token.ops + program.blocks.final.ops
        assert isinstance(norm, ops.Norm) and norm.gain is None  # it is fused with the heads
        self._pool, self._norm = pool, norm
        self._timeline = Timeline(
            spec.tokens_per_step, spec.context, spec.context, False, program.blocks.sliding
        )
        like = torch.empty(0, dtype=dtype, device=device)
        self.caches = [PoolCache(like, pool.n_slots, shape) for shape in program.blocks.caches]
        self._lists = like.new_zeros(2, pool.n_beams, pool.n_levels, dtype=torch.int64)
        launcher = Launcher(device, dtype, pool.n_sequences, self.caches, self._timeline)
        self._blocks = launcher.stage(blocks, [norm])
        self._tables = launcher.upload(program.embeddings), launcher.upload(program.positions)
        self._head_weights = launcher.upload(np.concatenate([op.weight for op in program.heads]))
        self._head_biases = launcher.upload(np.concatenate([op.bias for op in program.heads]))

    def extend(self, given: Tensor, logits: Tensor) -> None:
        """The rows of `branch` -> [rows, bins], by the head that follows the first row's token."""
        run, x = StageRun(given.T[:2]), self._norm.source
        tokens, run.beam_slots = branch(
            given, *self._tables, self._lists, self._pool, self._timeline
        )
        run.write(x, tokens)
        for launch in self._blocks:
            launch(run)
        linear(
            run.read_parts(x), self._head_weights, self._head_biases,
            norm_eps=self._norm.eps, choice=run.beam_slots.next_kind, out=logits,
        )  # fmt: skip


def _pool_for(spec: TrajectorySpec, limits: Limits, num_envs: int, group_size: int) -> Pool:
    window = spec.context * spec.tokens_per_step
    n_levels = min(limits.beam_tokens, window)
    return Pool(num_envs, window + limits.prefix_tokens, n_levels, group_size * limits.n_beams)


def _group_size(spec: TrajectorySpec, options: EngineOptions, limits: Limits, gpu: Gpu) -> int:
    """As many environments as help, and as fit in half of the free memory, but at least one."""
    slot_bytes = 2 * spec.n_layers * spec.width * getattr(torch, options.precision).itemsize
    # A pass's scratch, generously, and the beams' lists.
    row_bytes = 4 * (16 * spec.width + 2 * spec.hidden_width + spec.bins)
    row_bytes += 3 * 8 * spec.context * spec.tokens_per_step
    prefixes = _pool_for(spec, limits, options.num_envs, 0).n_slots * slot_bytes
    prefixes += limits.prefix_tokens * row_bytes
    beams = _pool_for(spec, limits, 0, 1).n_slots * slot_bytes + limits.n_beams * row_bytes
    free = gpu.free_bytes()
    if prefixes + beams > free:
        raise TooLargeError(
            f"the beams would take {(prefixes + beams) / 1e9:,.1f} GB, but {gpu.device} has "
            f"{free / 1e9:,.1f} GB free: lower beam_width, samples, horizon or num_envs"
        )
    most = min((free // 2 - prefixes) // beams, _GROUP_BEAMS // limits.n_beams, options.num_envs)
    return max(most, 1)


class _Buffers(NamedTuple):
    given: Tensor  # [rows, 5], for `branch`
    logits: Tensor  # [rows, bins]
    chosen: Tensor  # [rows, tokens a step]: the latest greedy tokens, by their depth modulo that


class _Graphs(NamedTuple):
    extend: CUDAGraph  # from the host's rows to the host's logits
    advance: CUDAGraph  # extends the same beams by their likeliest tokens, all on the GPU
    fetch: CUDAGraph  # copies the results of `advance` to the host


class CudaTokenEngine:
    kernels = "triton"

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, limits: Limits, gpu: Gpu
    ) -> None:
        self.checkpoint, self.options, self.limits, self._gpu = checkpoint, options, limits, gpu
        spec = checkpoint.spec(TrajectorySpec)
        self.group_size = _group_size(spec, options, limits, gpu)
        pool = _pool_for(spec, limits, options.num_envs, self.group_size)
        n_rows = max(pool.n_beams, limits.prefix_tokens)
        self.batch_sizes = batch_sizes(n_rows)
        advice = ": lower beam_width, samples or num_envs"
        check_fits_in_memory("the beams", _HOST_COPIES * 4 * n_rows * spec.bins, advice)
        with gpu.working():
            dtype = getattr(torch, options.precision)
            self.network = TokenNetwork(checkpoint, pool, gpu.device, dtype)
            self._host = _Buffers(
                gpu.pinned((n_rows, 5), torch.int64),
                gpu.pinned((n_rows, spec.bins), torch.float32),
                gpu.pinned((n_rows, spec.tokens_per_step), torch.int64),
            )
            self._host.given[:, 0] = -1
            self._resident = _Buffers(*(x.to(gpu.device, copy=True) for x in self._host))
            self._indices = torch.arange(n_rows, device=gpu.device)
            # Largest first, so that the others fit in its scratch memory.
            self._graphs = [self._capture(size) for size in self.batch_sizes[::-1]][::-1]
        self._given, self._logits, self._chosen = (x.numpy() for x in self._host)
        self._beams = np.zeros((0, 2), np.int64)  # the environment of each, and its prefix's length
        self._depth = 0

    def extend_prefixes(self, prefixes: Sequence[Prefix]) -> NDArray[np.float32]:
        counts = np.array([len(prefix.tokens) for prefix in prefixes])
        tokens = np.concatenate([prefix.tokens for prefix in prefixes])
        envs, n_kept = np.array([prefix[:2] for prefix in prefixes]).T
        if (
            len(prefixes) > self.group_size
            or counts.max() > self.limits.prefix_tokens
            or n_kept.min() < 0
            or _any_outside(envs, self.options.num_envs)
            or _any_outside(tokens, self.checkpoint.spec(TrajectorySpec).bins)
        ):
            raise ValueError("the GPU engine got bad prefixes")
        self._beams, self._depth = np.column_stack([envs, n_kept + counts]), 0
        if not len(tokens):
            return np.zeros_like(self._logits[: len(prefixes)])

        ends, per_step = counts.cumsum(), self.checkpoint.spec(TrajectorySpec).tokens_per_step
        rows = np.full((len(tokens), 5), -1)
        rows[:, 0], rows[:, 2] = envs.repeat(counts), tokens
        rows[:, 1] = np.arange(len(tokens)) + (n_kept + counts - ends).repeat(counts)
        is_earlier = rows[:, 1] % per_step != per_step - 1  # no token reads a value
        is_earlier[ends - 1] = False
        # A pass fills each cache before it reads it, so only the order of the passes matters.
        earlier, last, room = rows[is_earlier], rows[ends - 1], len(self._given)
        while len(last) + len(earlier) > room:
            self._pass(earlier[:room])
            earlier = earlier[room:]
        return self._pass(np.concatenate([last, earlier]))[: len(last)]

    def extend_beams(
        self, parents: NDArray[np.int64], tokens: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        return self._pass(self._branch(parents, tokens, 1))

    def extend_greedily(
        self, parents: NDArray[np.int64], tokens: NDArray[np.int64], count: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        per_step, n = self.checkpoint.spec(TrajectorySpec).tokens_per_step, len(parents)
        if not 0 <= count < per_step:
            raise ValueError("the GPU engine got bad greedy tokens")
        graphs = self._stage(self._branch(parents, tokens, 1 + count))
        self._gpu.run(graphs.extend, *[graphs.advance] * count, graphs.fetch)
        depths = np.arange(self._depth - count, self._depth)
        return self._chosen[:n, depths % per_step].T, self._logits[:n]

    def _branch(
        self, parents: NDArray[np.int64], tokens: NDArray[np.int64], n_passes: int
    ) -> NDArray[np.int64]:
        """Notes the new beams, and gives the rows of their first pass."""
        if (
            not 0 < len(parents) == len(tokens) <= self.group_size * self.limits.n_beams
            or self._depth + n_passes > self.limits.beam_tokens
            or _any_outside(parents, len(self._beams))
            or _any_outside(tokens, self.checkpoint.spec(TrajectorySpec).bins)
        ):
            raise ValueError("the GPU engine got bad beams")
        self._beams, depth = self._beams[parents], self._depth
        self._depth += n_passes
        rows = np.empty((len(parents), 5), np.int64)
        rows[:, 0], rows[:, 1] = self._beams[:, 0], self._beams[:, 1] + depth
        rows[:, 2], rows[:, 3], rows[:, 4] = tokens, depth, parents
        return rows

    def _stage(self, rows: NDArray[np.int64]) -> _Graphs:
        n = len(rows)
        index = bisect_left(self.batch_sizes, n)
        self._given[:n], self._given[n : self.batch_sizes[index], 0] = rows, -1
        return self._graphs[index]

    def _pass(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        self._gpu.run(self._stage(rows).extend)
        return self._logits[: len(rows)]

    def _capture(self, size: int) -> _Graphs:
        host = _Buffers(*(x[:size] for x in self._host))
        given, logits, chosen = (x[:size] for x in self._resident)

        def extend() -> None:
            self.network.extend(given.copy_(host.given, non_blocking=True), logits)
            host.logits.copy_(logits, non_blocking=True)

        def advance() -> None:
            tokens = logits.argmax(1, keepdim=True)
            given[:, 1::2].add_(1)  # the position and the depth
            given[:, 2:3].copy_(tokens)
            given[:, 4].copy_(self._indices[:size])
            chosen.index_copy_(1, given[:1, 3] % chosen.shape[1], tokens)
            self.network.extend(given, logits)

        def fetch() -> None:
            host.logits.copy_(logits, non_blocking=True)
            host.chosen.copy_(chosen, non_blocking=True)

        return _Graphs(*map(self._gpu.capture, (extend, advance, fetch)))


def _any_outside(indices: NDArray[np.int64], size: int) -> bool:
    """A kernel would follow such an index out of its memory."""
    return bool(np.asarray(indices).astype(np.uint64).max(initial=0) >= size)
