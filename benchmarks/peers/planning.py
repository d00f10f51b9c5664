"""The planning cases, and PyTorch engines that the same search runs on. They need only torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import take_turns, timed
from fastdt.bins import Floats, Tokens
from fastdt.checkpoint import Checkpoint
from fastdt.engines import EngineOptions
from fastdt.engines.create import create_token_engine
from fastdt.engines.tokens import Limits, Prefix
from fastdt.models.trajectory_transformer import TrajectoryTransformer
from fastdt.models.untrained import untrained
from fastdt.planning.engine import Plan, PlanningEngine
from fastdt.planning.self_check import random_steps
from fastdt.spec import ActingSpec, SearchSpec, TrajectorySpec
from fastdt.training.methods.trajectory_transformer import PAPER_MODEL

# Each plan is followed to its end, which fills the history. Only the steps that plan are timed.
CASES = {
    "narrow": ("window", SearchSpec(beam_width=32, horizon=5, history=5, replan_every=5)),
    "wide": ("sliding", SearchSpec(beam_width=128, horizon=15, replan_every=15)),
}
TARGETS = {"uncached": 20, "kv_cache": 2}


def checkpoint_of(case: str) -> Checkpoint:
    """Random weights spread the actions widely, so few beams coincide: the most work."""
    attention, search = CASES[case]
    hopper = TrajectorySpec((11,), 3, attention=attention, **PAPER_MODEL)
    return untrained(hopper, ActingSpec(search=search))


def timed_plans(
    checkpoint: Checkpoint, options: EngineOptions, create: Callable = create_token_engine
) -> Iterator[tuple[float, Plan]]:
    """The seconds that each plan of one episode takes, once the history is full, and the plan."""
    planner = PlanningEngine(checkpoint, options, create)
    for timestep, step in enumerate(random_steps(checkpoint)):
        seconds, _ = timed(planner.step, *step)
        if planner.plan(0).timestep == timestep > 0:
            yield seconds, planner.plan(0)


def median_plan_seconds(
    plans: dict[str, Iterator[tuple[float, Plan]]], rounds: int
) -> dict[str, float]:
    """The `timed_plans` take turns, a plan each. "fastdt" and "kv_cache" must score alike."""
    results = take_turns({name: partial(islice, each, 1) for name, each in plans.items()}, rounds)
    # Rounding can change a draw or a rank, and so a whole plan. Hence the median.
    pairs = zip(results["fastdt"], results["kv_cache"], strict=True)
    assert median(abs(ours.score - theirs.score) for (_, ours), (_, theirs) in pairs) < 1e-4
    return {name: median(seconds for seconds, _ in each) for name, each in results.items()}


def uncached_seconds(checkpoint: Checkpoint, options: EngineOptions, stride: int = 1) -> float:
    """The time of one plan's forward passes through the PyTorch model, with no KV cache.

    The passes are recorded from fastdt's search. One in `stride` is run, and the time scaled up.
    """
    model = TrajectoryTransformer.from_checkpoint(checkpoint).to(options.device)
    passes = list[Tokens]()

    class Recorder:
        kernels, group_size = "", 1

        def __init__(self, *arguments: Any) -> None:
            self._engine, self._prefix = create_token_engine(*arguments), np.zeros(0, int)

        def extend_prefixes(self, prefixes: Sequence[Prefix]) -> Floats:
            self._prefix = np.append(self._prefix[: prefixes[0].n_kept], prefixes[0].tokens)
            passes[:] = [self._prefix[None]]
            return self._engine.extend_prefixes(prefixes)

        def extend_beams(self, parents: Tokens, tokens: Tokens) -> Floats:
            passes.append(np.column_stack([passes[-1][parents], tokens]))
            return self._engine.extend_beams(parents, tokens)

    @torch.inference_mode()
    def run(sample: list[Tokens]) -> None:
        for beams in sample:
            model.next_logits(torch.from_numpy(beams).to(options.device)).cpu()

    next(timed_plans(checkpoint, options, Recorder))
    run(passes[:1])  # to warm up
    sample = passes[stride // 2 :: stride]
    return timed(run, sample)[0] * len(passes) / len(sample)


class KVCache:
    """Projects each token once, into a preallocated cache, and leaves value tokens out of it.

    All beams attend to one copy of the prefix. Reordering copies only the beams' own tokens that
    are still in the window, and only those of beams that have to move to another row.
    """

    kernels, group_size = "pytorch", 1

    def __init__(
        self, checkpoint: Checkpoint, _: EngineOptions, limits: Limits, device: str = "cpu"
    ) -> None:
        spec = self._spec = checkpoint.model
        self._model = TrajectoryTransformer.from_checkpoint(checkpoint).to(device)
        self._model.requires_grad_(False)
        self._heads, self._device = self._model.heads(), device
        heads, size = spec.n_heads, spec.width // spec.n_heads
        # [layer, keys or values, beam, head, slot, size]
        shape = (spec.n_layers, 2, limits.n_beams, heads, limits.beam_tokens, size)
        self._cache = torch.zeros(shape, device=device)
        self._prefix = self._cache[:, :, 0, :, :0]

    def _slot(self, position: int) -> int:
        return position - position // self._spec.tokens_per_step

    def _first_seen(self, position: int) -> int:
        per_step = self._spec.tokens_per_step
        return (position // per_step - self._spec.context + 1) * (per_step - 1)

    def _pass(self, tokens: Tensor, positions: Tensor | int, attend: Callable) -> Tensor:
        model, spec = self._model, self._spec
        x = model.embeddings[positions % spec.tokens_per_step, tokens]
        x += model.positions[positions % len(model.positions)]
        for layer, block in enumerate(model.blocks):
            qkv = block.qkv(block.attention_norm(x)).view(len(x), 3, spec.n_heads, -1)
            x += block.attention_out(attend(layer, qkv).reshape(x.shape))
            x += block.mlp_out(functional.gelu(block.mlp_in(block.mlp_norm(x))))
        return x

    def _logits(self, x: Tensor) -> Tensor:
        weight, bias = (part[self._position % len(part)] for part in self._heads)
        return functional.linear(self._model.final_norm(x), weight, bias)

    @torch.inference_mode()
    def extend_prefixes(self, prefixes: Sequence[Prefix]) -> Floats:
        ((_, n_kept, tokens),), per_step = prefixes, self._spec.tokens_per_step
        self._position = n_kept + len(tokens)
        positions = torch.arange(n_kept, self._position, device=self._device)
        wanted = positions % per_step != per_step - 1
        positions, self._n_shared = positions[wanted], self._slot(self._position)
        n_old = self._slot(n_kept) - max(self._first_seen(n_kept), 0)
        old, new = self._prefix[:, :, :, self._prefix.shape[3] - n_old :], []
        slots = torch.arange(self._slot(n_kept) - n_old, self._n_shared, device=self._device)
        own, first = (rule(positions)[:, None] for rule in (self._slot, self._first_seen))
        visible = (slots <= own) & (slots >= first)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            qkv = qkv.permute(1, 2, 0, 3)
            new.append(both := torch.cat([old[layer], qkv[1:]], 2))
            mixed = functional.scaled_dot_product_attention(qkv[:1], both[:1], both[1:], visible)
            return mixed[0].transpose(0, 1)

        x = self._pass(torch.from_numpy(tokens).to(self._device)[wanted], positions, attend)
        self._prefix, self._rows = torch.stack(new), np.zeros(1, int)
        return self._logits(x[-1:]).cpu().numpy()

    def _reorder(self, parents: Tokens, own: slice) -> None:
        """A beam keeps its parent's row of the cache if that is among the first, and not taken."""
        sources, count = self._rows[parents], len(parents)
        stays = (sources < count) & (np.diff(parents, prepend=-1) > 0)
        self._rows = sources.copy()
        if not stays.all():
            self._rows[~stays] = np.setdiff1d(np.arange(count), sources[stays], assume_unique=True)
            cache = self._cache[:, :, :, :, own]
            if self._device == "cpu":  # several times quicker there than indexing
                for target, source in zip(self._rows[~stays], sources[~stays], strict=True):
                    cache[:, :, target] = cache[:, :, source]
            else:
                cache[:, :, self._rows[~stays]] = cache[:, :, sources[~stays]]

    @torch.inference_mode()
    def extend_beams(self, parents: Tokens, tokens: Tokens) -> Floats:
        position, count = self._position, len(parents)
        self._position += 1
        first, slot, end = (
            each - self._n_shared
            for each in (self._first_seen(position), self._slot(position), self._slot(position + 1))
        )
        self._reorder(parents, slice(max(first, 0), slot))
        n_prefix = min(max(-first, 0), self._prefix.shape[3])
        prefix = self._prefix[:, :, :, self._prefix.shape[3] - n_prefix :]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            cache = self._cache[layer, :, :count]
            if end > slot:
                cache[:, :, :, slot] = qkv[:, 1:].transpose(0, 1)
            keys, values = cache[:, :, :, max(first, 0) : end]
            if not n_prefix:
                return functional.scaled_dot_product_attention(qkv[:, 0, :, None], keys, values)
            queries = qkv[:, 0] / math.sqrt(qkv.shape[-1])  # [beams, heads, size]
            shared = (queries.transpose(0, 1) @ prefix[layer, 0].mT).transpose(0, 1)
            few = keys.is_cpu and keys.numel() < 2**18  # then tiny products cost more than sums
            own = (
                (queries[:, :, None] * keys).sum(3)
                if few
                else (queries[:, :, None] @ keys.mT)[:, :, 0]
            )
            weights = torch.cat([shared, own], 2).softmax(2)
            own = weights[:, :, None, n_prefix:]
            mixed = (own.mT * values).sum(2) if few else (own @ values)[:, :, 0]
            from_prefix = weights[..., :n_prefix].transpose(0, 1) @ prefix[layer, 1]
            return mixed + from_prefix.transpose(0, 1)

        by_row = torch.from_numpy(tokens[self._rows.argsort()]).to(self._device)
        return self._logits(self._pass(by_row, position, attend)).cpu().numpy()[self._rows]
