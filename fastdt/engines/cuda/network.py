"""A program on the GPU: its weights, its caches, and the launches of a step and of a rebuild."""

import numpy as np
import torch
from torch import Tensor

from fastdt.compiler import ops
from fastdt.compiler.ops import Columns
from fastdt.compiler.program import Program
from fastdt.engines.cuda.caches import Cache, RingCache, WindowCache
from fastdt.engines.cuda.fusion import leading_embedding, read_by_distance, reading
from fastdt.engines.cuda.launches import Launcher
from fastdt.engines.cuda.stage_run import StageRun
from fastdt_kernels import embed, flash
from fastdt_kernels.timeline import Timeline

# The embedding kernel reads all the weights for every token, so longer states get a product.
_MAX_EMBEDDED_INPUTS = 64


def _without_weights(program: Program) -> tuple[object, ...]:
    """A printed program gives the shapes of its arrays, and all else that its stages hold."""
    skipped = {*program.stages, "padding"}
    settings = {name: value for name, value in vars(program).items() if name not in skipped}
    return str(program), settings, program.padding is None


class PolicyNetwork:
    """Runs any valid program, without waiting for the GPU. `fewest_ops` gives the fastest."""

    def __init__(
        self, program: Program, num_envs: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.program = program
        self._timeline = timeline = Timeline(
            per_step=len(program.tokens),
            context=program.context,
            window_steps=program.window_steps,
            padded=program.padding is not None,
            sliding=program.sliding,
            n_action_tokens=program.n_action_tokens,
            prompt=program.prefix,
        )
        by_distance = read_by_distance(program.token.ops + program.window.ops + program.final.ops)
        like = torch.empty(0, dtype=dtype, device=device)
        self.caches: list[Cache] = [
            (RingCache if i in by_distance else WindowCache)(like, num_envs, shape, timeline)
            for i, shape in enumerate(program.caches)
        ]
        self._launcher = launcher = Launcher(device, dtype, num_envs, self.caches, timeline)
        x = Columns(0, program.tokens[0].width)

        self._embedding, remaining = self._embed_inputs_directly()
        self._encode = launcher.stage(remaining, reading(*program.tokens))
        first, n_first = leading_embedding(program.token.ops, x)
        self._begin_step, rest = launcher.embedding(first), program.token.ops[n_first:]
        # Only a token's embedding is kept, and a rebuild does the rest of the token stage again.
        # But padding stands for the results of that whole stage, so then those are kept.
        self._kept, once = x, list[ops.Op]()
        if program.padding is not None:
            self._kept, once, rest = Columns(0, program.n_kept), rest, []
        self._once = launcher.stage(once, reading(self._kept))
        self._keeps_embedding = not once and self._kept == x

        blocks, final = rest + program.window.ops, program.final.ops + reading(program.outputs)
        second, n_second = leading_embedding(blocks, self._kept)
        self._begin_window, self._window_moves_tokens = launcher.embedding(second), n_second > 0
        self._blocks = launcher.stage(blocks[n_second:], final)
        self._final = launcher.stage(program.final.ops, reading(program.outputs))

        self._prefix = None
        has_history = any(isinstance(op, ops.Delay | ops.Scan) for op in program.window.ops)
        if (program.caches or has_history) and not program.sliding and timeline.prefix_tokens:
            shape = num_envs, timeline.capacity, self._kept.width
            padding = None if program.padding is None else launcher.upload(program.padding)
            self._prefix = embed.KeptTokens(like.new_zeros(shape, dtype=torch.float32), padding)
        # The padding's last action tokens arrive with the first real step, and a slot bias may show
        # them its keys. So that step computes them too, from the padding.
        self._steps_read_padding = program.padding is not None and any(
            isinstance(op, ops.Attend) and op.slot_bias is not None for op in program.window.ops
        )

    @property
    def rebuilds(self) -> bool:
        """Whether a step needs `rebuild` to have run for it. Step 0 does only if it is padded."""
        return self._prefix is not None

    @property
    def reads_inputs_once(self) -> bool:
        """If so, `step` loses nothing by reading them from pinned host memory."""
        return self._embedding is not None and not self._encode

    @property
    def kernels(self) -> str:
        windows = [cache.memory for cache in self.caches[:-1] if isinstance(cache, WindowCache)]
        with_flash = self.rebuilds and any(map(flash.flash_attn_for, windows))
        return "triton, flash-attn" if with_flash else "triton"

    def step(
        self, steps: Tensor, inputs: Tensor, outputs: Tensor, steps_copy: Tensor | None = None
    ) -> None:
        """`Engine.step`. `steps` is [2, n]: environments, or -1 for a spare row, and timesteps."""
        program, per_step = self.program, self._timeline.per_step
        run = StageRun(steps, values={Columns(0, program.n_inputs): inputs})
        for launch in self._encode:
            launch(run)
        source: embed.InputProjection | Tensor
        if self._embedding:
            state = run.read(program.tokens[-1]).contiguous() if self._encode else None
            source = embed.InputProjection(inputs, *self._embedding, state)
        else:
            tokens = [run.read(columns) for columns in program.tokens]
            source = tokens[0] if per_step == 1 else torch.stack(tokens, 1).flatten(0, 1)

        run, keep = StageRun(steps), self._prefix.kept if self._prefix else None
        first_keep = keep if self._keeps_embedding else None
        self._begin_step(run, source, keep=first_keep, steps_copy=steps_copy)
        run.steps = steps if steps_copy is None else steps_copy
        for launch in self._once:
            launch(run)
        if not self._keeps_embedding:
            embed.embed(run.read(self._kept), run.steps, self._timeline, keep=keep)
        if self._steps_read_padding and self._prefix:
            self._begin_window(run, self._prefix)
        elif self._window_moves_tokens:
            self._begin_window(run, run.read(self._kept))
        for launch in self._blocks:
            launch(run)

        places, newest = run.places, slice(per_step - 1, None, per_step)
        run.values = {held: value[..., newest, :] for held, value in run.values.items()}
        run.places = places._replace(starts=places.newest, tokens=places.tokens[newest])
        for launch in self._final:
            if launch is self._final[-1]:  # only the last launch may write to the caller's outputs
                run.destinations = {program.outputs: outputs}
            launch(run)
        if run.values.get(program.outputs) is not outputs:
            outputs.copy_(run.read(program.outputs), non_blocking=True)

    def refill(self, program: Program) -> bool:
        """Overwrites the weights with another program's, if it differs in nothing else."""
        if _without_weights(program) != _without_weights(self.program):
            return False
        # All are converted before any is written, since one may not fit the precision.
        staged = PolicyNetwork(program, 0, torch.device("cpu"), self._launcher.dtype)
        if not self._launcher.overwrite_with(staged._launcher):
            return False
        self.program = program
        return True

    def rebuild(self, steps: Tensor) -> None:
        """Fills the caches with the known part of the windows that follow these steps."""
        run = StageRun(steps, prefix=True)
        self._begin_window(run, self._prefix)
        for launch in self._blocks:
            launch(run)

    def _embed_inputs_directly(self) -> tuple[tuple[Tensor, Tensor] | None, list[ops.Op]]:
        """The weight and bias with which the embedding kernel maps inputs to tokens, if it can.

        It can take the last token from elsewhere. Also returns the ops that are left to run.
        """
        program, direct, remaining = self.program, {}, []
        every, last = program.encode.ops, len(program.tokens) - 1
        states = program.tokens[min(program.n_action_tokens + 1, last) :]
        for i, op in enumerate(every):
            written = [x for earlier in every[:i] for x in ops.writes(earlier)]
            used = [x for later in every[i + 1 :] for x in ops.reads(later) + ops.writes(later)]
            if (
                isinstance(op, ops.Linear)
                and (len(op.weight), op.activation, op.accumulate) == (1, "identity", False)
                and op.target in program.tokens
                and sum(map(op.target.overlaps, used + program.tokens)) == 1
                and not any(map(op.source.overlaps, written))
                and (op.target not in states or op.source.end <= _MAX_EMBEDDED_INPUTS)
            ):
                direct[program.tokens.index(op.target)] = op
            else:
                remaining.append(op)
        # Either the kernel makes every token, or the remaining ops make only the last one.
        wanted = range(last) if remaining else range(last + 1)
        if not direct or direct.keys() != set(wanted):
            return None, every

        n_inputs = max(op.source.end for op in direct.values())
        weight = np.zeros((len(program.tokens), n_inputs, program.tokens[0].width), np.float32)
        bias = np.zeros_like(weight[:, 0])
        for token, op in direct.items():
            weight[token, op.source.offset : op.source.end] = op.weight[0].T
            bias[token] = op.bias[0]
        return (self._launcher.upload(weight), self._launcher.upload(bias)), remaining
