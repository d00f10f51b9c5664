"""Turns each fused op into a function that launches its kernel, with its weights on the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdt.compiler import ops
from fastdt.compiler.ops import Columns
from fastdt.engines.cuda import fusion
from fastdt.engines.cuda.caches import Cache, RingCache, WindowCache
from fastdt.engines.cuda.stage_run import StageRun
from fastdt_kernels import embed
from fastdt_kernels.decode_attention import Distances
from fastdt_kernels.elementwise import elementwise
from fastdt_kernels.gates import gru_gate, lstm_step
from fastdt_kernels.history import delay, scan
from fastdt_kernels.indexing import gather, lookup
from fastdt_kernels.linear import Patches, linear
from fastdt_kernels.mlp import mlp
from fastdt_kernels.norm import norm
from fastdt_kernels.reduce import reduce
from fastdt_kernels.split_fp16 import SplitWeight, split_fp16
from fastdt_kernels.timeline import Timeline, position

Launch = Callable[[StageRun], None]
Chain = list[tuple[str, Tensor | None]]  # the functions of `elementwise`


def _matrix(op: ops.Linear) -> NDArray[np.float32]:
    """[outputs, inputs], with the op's groups as the blocks on its diagonal."""
    identity = np.eye(len(op.weight), dtype=np.float32)
    return (identity[:, None, :, None] * op.weight[:, :, None]).reshape(op.target.width, -1)


def _identity(columns: Columns) -> ops.Linear:
    eye = np.eye(columns.width, dtype=np.float32)
    return ops.Linear(columns, columns, eye[None], 0 * eye[:1], full_precision=True)


def _launch_elementwise(op: ops.Activate | ops.Copy | ops.Gate, run: StageRun) -> None:
    match op:
        case ops.Activate():
            result = elementwise(run.read(op.target), [(op.activation, None)])
        case ops.Copy(accumulate=False):  # no kernel works in place, so both can be one tensor
            result = run.read_parts(op.source)
        case ops.Copy():
            result = elementwise(run.read(op.source), [("add", run.read(op.target))])
        case ops.Gate():
            chain: Chain = [(op.activation, None), ("gate", run.read(op.gate))]
            if op.keep != "none":
                chain.append(("add", old := run.read(op.target)))
            if op.keep == "rest":  # g * x + (1 - g) * old = g * (x - old) + old
                chain.insert(1, ("subtract", old))
            result = elementwise(run.read(op.source), chain)
    run.write(op.target, result)


@dataclass(frozen=True)
class Launcher:
    device: torch.device
    dtype: torch.dtype  # of weights, caches, and the values that only products read
    num_envs: int
    caches: Sequence[Cache]
    timeline: Timeline
    uploads: list[Tensor] = field(default_factory=list)  # every weight, in the order of building
    states: dict[int, Tensor] = field(default_factory=dict)  # of `Carry`, by their width

    def upload(self, array: NDArray[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        host = torch.from_numpy(array.copy()).to(dtype)
        if dtype == torch.float16 and host.isinf().any():
            raise ValueError("a weight is too large for precision='float16'; use 'bfloat16'")
        self.uploads.append(host.to(self.device))
        return self.uploads[-1]

    def overwrite_with(self, other: "Launcher") -> bool:
        """Takes the weights of one that built the same launches, if they have the same shapes.

        Captured graphs stay valid.
        """
        if [x.shape for x in self.uploads] != [x.shape for x in other.uploads]:
            return False
        for own, new in zip(self.uploads, other.uploads, strict=True):
            own.copy_(new)
        return True

    def stage(self, stage: Sequence[ops.Op], later: Sequence[ops.Op]) -> list[Launch]:
        """`later` are the ops of the stages that follow."""
        return [self._build(op) for op in fusion.fuse(stage, later)]

    def _build(self, op: fusion.Fused) -> Launch:
        match op:
            case fusion.Embedding():
                begin = self.embedding(op)
                return lambda run: begin(run, run.read(op.target))
            case fusion.Projection():
                return self._projection(op)
            case fusion.Mlp():
                return self._mlp(op)
            case fusion.Gru():
                return self._gru(op)
            case fusion.Lstm():
                return self._lstm(op)
            case ops.Conv():
                return self._conv(op)
            case ops.Norm():
                scaling = self._scaling(op)
                return lambda run: run.write(op.target, norm(run.read_parts(op.source), *scaling))
            case ops.Linear():
                return self._projection(fusion.Projection(None, op))
            case ops.Activate() | ops.Copy() | ops.Gate():
                return partial(_launch_elementwise, op)
            case ops.Append():
                return self._append(op)
            case ops.Attend():
                return self._attend(op)
            case ops.Carry():
                return self._carry(op)
            case ops.Elementwise():
                return self._elementwise(op)
            case ops.Reduce():
                groups = op.target.width, op.function
                return lambda run: run.write(op.target, reduce(run.read(op.source), *groups))
            case ops.Gather():
                picks = self.upload(op.indices, torch.int32), self.upload(op.fill)
                return lambda run: run.write(op.target, gather(run.read(op.source), *picks))
            case ops.Lookup():
                return self._lookup(op)
            case ops.Position():
                return lambda run: run.write(op.target, self._position(run, op.index))
            case ops.Delay() | ops.Scan():
                return self._along_tokens(op)
        raise AssertionError("every `AddPosition` is part of an embedding")

    def embedding(self, op: fusion.Embedding) -> Callable[..., None]:
        """A launch that also takes the source and the keywords of `embed`."""
        before, after = (
            [embed.Table(self.upload(add.table), add.index) for add in tables]
            for tables in (op.tables, op.tables_after)
        )
        scaling = self._scaling(op.norm) if op.norm else None

        def launch(run: StageRun, source: Any, **keywords: Any) -> None:
            tokens, run.places = embed.embed(
                source, run.steps, self.timeline, prefix=run.prefix, activation=op.activation,
                tables=before, scaling=scaling, tables_after=after, **keywords,
            )  # fmt: skip
            run.write(op.target, tokens)

        return launch

    def _position(self, run: StageRun, kind: str) -> Tensor:
        """[rows, 1]. The encode and final stages have only each step's newest token."""
        every = position(run.steps, self.timeline, kind, self.device, run.prefix)
        return every[:, -run.n_tokens :].reshape(-1, 1)

    def _zero_blanks(self, run: StageRun) -> Chain:
        """For the ops that could make a NaN of the blank tokens that follow a short prefix.

        Tiled attention gives those tokens a weight of zero, but zero times NaN is still NaN.
        """
        if not run.prefix:
            return []
        if run.is_known is None:
            run.is_known = self._position(run, "is_known")
        return [("keep_where", run.is_known)]

    def _elementwise(self, op: ops.Elementwise) -> Launch:
        constants = [None if x.constant is None else self.upload(x.constant) for x in op.steps]

        def launch(run: StageRun) -> None:
            chain: Chain = [
                (step.function, run.read(step.operand) if step.operand else constant)
                for step, constant in zip(op.steps, constants, strict=True)
            ]
            run.write(op.target, elementwise(run.read(op.source), chain + self._zero_blanks(run)))

        return launch

    def _lookup(self, op: ops.Lookup) -> Launch:
        table = self.upload(op.table)

        def launch(run: StageRun) -> None:
            indices, chain = run.read(op.source), self._zero_blanks(run)
            run.write(op.target, lookup(elementwise(indices, chain) if chain else indices, table))

        return launch

    def _along_tokens(self, op: ops.Delay | ops.Scan) -> Launch:
        shape = self.num_envs, self.timeline.capacity, op.target.width
        history = torch.zeros(shape, dtype=torch.float32, device=self.device)

        def launch(run: StageRun) -> None:
            source, slots = run.read(op.source), run.places.slots.view(-1, run.n_tokens)
            if isinstance(op, ops.Delay):
                run.write(op.target, delay(source, op.distance, slots, history))
            else:
                run.write(op.target, scan(run.read(op.decay), source, slots, history))

        return launch

    def _scaling(self, op: ops.Norm) -> embed.LayerNorm:
        gain, bias = (None if x is None else self.upload(x) for x in (op.gain, op.bias))
        return embed.LayerNorm(op.eps, gain, bias)

    def _affine(self, op: ops.Linear) -> tuple[Tensor, Tensor]:
        dtype = torch.float32 if op.full_precision else self.dtype
        return self.upload(_matrix(op), dtype), self.upload(op.bias.ravel())

    def _split(self, op: ops.Linear) -> SplitWeight:
        parts, scales = split_fp16(torch.from_numpy(_matrix(op)))
        return SplitWeight(self.upload(parts.numpy(), torch.float16), self.upload(scales.numpy()))

    def _projection(self, fused: fusion.Projection) -> Launch:
        op, (weight, bias) = fused.linear, self._affine(fused.linear)
        source = fused.norm.source if fused.norm else op.source
        split = self._split(op) if fused.norm and weight.dtype == torch.float32 else None
        n_cached = fused.n_cached
        returned = Columns(op.target.offset, op.target.width - n_cached)
        cache = None if fused.cache is None else self.caches[fused.cache]
        attend = self._attend_in_parts(fused.attend) if fused.attend else None

        def launch(run: StageRun) -> None:
            x, log_masses = attend(run) if attend else (run.read_parts(source), None)
            summed = None
            if x.ndim == 3 and not attend:
                summed = x.new_empty(x.shape[1:])
                run.write(source, summed)
            first = returned.width if run.prefix and fused.for_later_stages else 0
            result = linear(
                x, weight[first:], bias[first:],
                norm_eps=fused.norm.eps if fused.norm else None,
                split=split and SplitWeight(split.parts[first:], split.scales[first:]),
                activation=op.activation,
                residual=run.read(op.target) if op.accumulate else None,
                cache=None if cache is None else cache.write(run, n_cached),
                log_masses=log_masses,
                summed=summed,
                dtype=torch.float32 if cache is None else weight.dtype,
                out=run.destinations.get(op.target),
            )  # fmt: skip
            if returned.width > first:
                run.write(returned, result)

        return launch

    # Only the product's kernel writes to every kind of cache, and merges attention's parts. So an
    # op that has no product beside it gets one by the identity matrix.

    def _append(self, op: ops.Append) -> Launch:
        cache, width = self.caches[op.cache], 2 * op.keys.width
        identity = self._affine(_identity(Columns(0, width)))

        def launch(run: StageRun) -> None:
            both = torch.cat([run.read(op.keys), run.read(op.values)], 1)
            linear(both, *identity, cache=cache.write(run, width))

        return launch

    def _attend(self, op: ops.Attend) -> Launch:
        cache = self.caches[op.cache]
        if op.slot_bias is not None:
            assert isinstance(cache, WindowCache)
            bias = self.upload(op.slot_bias)
            scale = None if op.slot_scale is None else self.upload(op.slot_scale)
            return lambda run: run.write(op.target, cache.attend_by_slot(run, op, bias, scale))
        if not isinstance(cache, RingCache):
            return lambda run: run.write(op.target, cache.attend(run, op))
        merge = replace(_identity(op.target), accumulate=op.accumulate)
        return self._projection(fusion.Projection(None, merge, attend=op))

    def _carry(self, op: ops.Carry) -> Launch:
        # Even and odd steps store apart, so that one can be given again. Spare rows use the last.
        shape = self.num_envs + 1, 2, op.state.width
        states = self.states.setdefault(op.state.width, torch.zeros(shape, device=self.device))

        def launch(run: StageRun) -> None:
            envs, timesteps = run.steps
            if op.direction == "load":
                previous = states[envs, (timesteps + 1) % 2]
                run.write(op.state, previous.where(timesteps[:, None] > 0, 0))
            else:
                states[envs, timesteps % 2] = run.read(op.state).float()

        return launch

    def _attend_in_parts(
        self, op: ops.Attend
    ) -> Callable[[StageRun], tuple[Tensor, Tensor | None]]:
        cache = self.caches[op.cache]
        assert isinstance(cache, RingCache) and op.distance_bias is not None
        keys = None if op.distance_keys is None else self.upload(op.distance_keys, self.dtype)
        distances = Distances(self.upload(op.distance_bias), keys)
        return lambda run: cache.attend_in_parts(run, op, distances)

    def _gru(self, fused: fusion.Gru) -> Launch:
        maps = fused.from_update, fused.from_stream, fused.from_reset
        first, second, third = (self.upload(op.weight[0], self.dtype) for op in maps)
        bias = self.upload(maps[0].bias[0] + np.concatenate([op.bias[0] for op in maps[1:]]))
        stream, update = fused.from_stream.source, fused.from_update.source
        return lambda run: run.write(
            fused.target, gru_gate(run.read(stream), run.read(update), first, second, third, bias)
        )

    def _lstm(self, fused: fusion.Lstm) -> Launch:
        first, second = fused.from_input, fused.from_output
        weight = self.upload(np.concatenate([first.weight, second.weight]), self.dtype)
        bias = self.upload(first.bias[0] + second.bias[0])
        states = bias.new_zeros(self.num_envs, 2, 2, second.source.width)
        return lambda run: run.write(
            fused.target, lstm_step(run.read(first.source), run.steps, states, weight, bias)
        )

    def _mlp(self, fused: fusion.Mlp) -> Launch:
        weights = *self._affine(fused.expand), *self._affine(fused.contract)
        x = fused.contract.target
        eps, activation = fused.norm.eps if fused.norm else None, fused.expand.activation
        splits = None
        if fused.norm and self.dtype == torch.float32:
            splits = self._split(fused.expand), self._split(fused.contract)
        return lambda run: run.write(
            x, mlp(run.read(x), *weights, activation=activation, norm_eps=eps, splits=splits)
        )

    def _conv(self, op: ops.Conv) -> Launch:
        weight, bias = self.upload(op.weight, self.dtype), self.upload(op.bias)
        offsets = np.add.outer(op.runs, np.arange(op.run_length)).ravel()
        patches = Patches(self.upload(op.origins, torch.int32), self.upload(offsets, torch.int32))

        def launch(run: StageRun) -> None:
            images = run.read(op.source)
            pixels = linear(images, weight, bias, activation=op.activation, patches=patches)
            run.write(op.target, pixels.view(len(images), -1))

        return launch
