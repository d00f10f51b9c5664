"""Damaged arguments, given straight to the extensions, may raise anything but must not crash."""

import struct
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import torch

from fastdt import TrajectoryBuffer, _engine
from fastdt.compiler import compile_policy
from fastdt.compiler.binary import encode
from fastdt.compiler.rules import EpisodeRules
from fastdt.data import Hindsight
from fastdt.interop.accelerate.windows import _compile_with_heads
from fastdt.training.parts import fused
from tests.episodes import VARIANTS, random_checkpoint
from tests.fuzz.mutations import damaged, damaged_bytes

REFUSALS = (ValueError, TypeError, IndexError, RuntimeError, AttributeError, OverflowError)
PRECISIONS = ["float32", "bfloat16", "int16", "int8"]
NAMES = [name for name, spec in VARIANTS.items() if spec.width < 100 and spec.state_size < 1000]


class Meddler:
    """Precedes some calls to a native object with a damaged copy of the call."""

    def __init__(self, rng, native):
        self._rng, self._native = rng, native

    def __getattr__(self, name):
        def call(*arguments):
            method = getattr(self._native, name)
            if arguments and self._rng.random() < 0.5:
                with suppress(*REFUSALS):
                    method(*damaged(self._rng, arguments))
            return method(*arguments)

        return call


def create(rng, kind, described, *options):
    """Only the description is damaged: Python limits the options, such as the number of threads."""
    try:
        parts = list(map(encode, damaged(rng, described) if rng.random() < 0.3 else described))
        return kind.create(
            *(damaged_bytes(rng, x) if rng.random() < 0.2 else x for x in parts), *options
        )
    except (*REFUSALS, AttributeError, struct.error) as error:  # the last two are from `encode`
        raise ValueError from error
    except MemoryError as error:  # The cap also counts the untouched pages of a long history.
        raise ValueError from error


def compiled(compiler):
    checkpoints = [random_checkpoint(VARIANTS[name]) for name in NAMES]
    return [(each.model, each.acting, compiler(each)) for each in checkpoints]


def actors(folder):
    models = compiled(lambda checkpoint: compile_policy(checkpoint.model, checkpoint.weights))

    def case(rng):
        model, acting, program = rng.choice(models)
        kernels = rng.choice(_engine.instruction_sets())
        options = 3, rng.choice([1, 2]), rng.random() < 0.5, False, rng.choice(PRECISIONS), kernels
        engine = create(rng, _engine.CpuEngine, [program], *options)
        actor = Meddler(
            rng, create(rng, _engine.Actor, [EpisodeRules.of(model, acting)], 3, engine)
        )
        actor.reset(np.ones(3), None)
        for _ in range(8):
            ids = np.array(rng.sample(range(3), rng.randint(1, 3)))
            rows, discrete = len(ids), model.head == "categorical"
            executed = np.zeros(rows if discrete else (rows, model.n_actions))
            first = np.array([rng.random() < 0.1 for _ in ids])
            actor.act(np.ones((rows, *model.state_shape)), np.ones(rows), executed, first, ids)
            if rng.random() < 0.3:
                actor.prepare()

    return case


def window_engines(folder):
    models = compiled(lambda checkpoint: _compile_with_heads(checkpoint, False, ()))

    def case(rng):
        model, acting, program = rng.choice(models)
        kernels = rng.choice(_engine.instruction_sets())
        engine = create(
            rng,
            _engine.WindowEngine,
            [program, EpisodeRules.of(model, acting)],
            1,
            rng.choice(PRECISIONS),
            kernels,
        )
        for step in range(8):
            shape = rng.randint(1, 3), rng.randint(1, model.context)
            returns, mask = np.ones((2, *shape))
            states, actions = (np.ones((*shape, n)) for n in (model.state_size, model.n_actions))
            timesteps = np.broadcast_to(step + np.arange(shape[1]), shape)
            flags = [rng.random() < 0.5 for _ in range(3)]
            Meddler(rng, engine).run(returns, states, actions, timesteps, mask, *shape, *flags)
            engine.prepare()

    return case


def training_kernels(folder):
    def case(rng):
        def floats(*shape):
            return torch.randn(shape, generator=generator).requires_grad_()

        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        a, b = (16 * rng.randint(1, 5) for _ in range(2))
        n, m, kernel, stride = (rng.randint(1, most) for most in (20, 40, 3, 3))
        visible = floats(2, 1, n, m) > 0
        shapes = (a,), (3 * a, a), (a, a), (a,), (b, a), (a, b)
        layers = [floats(*each) for shape in shapes for each in (shape, shape[:1])]
        wanted, sees = slice(stride - 1, None, stride), floats(2, 1, n, n * stride) > 0
        calls = [
            (fused.OneHeadBlock, floats(2, n * stride, a), *layers, sees, 0.1, wanted, 1e-5),
            (fused.ReluMlp, floats(m, a), floats(b, a), floats(b), floats(a, b), floats(a)),
            (fused.Attention, floats(2, n, 2, a), *floats(2, 2, m, 2, a), visible, 0.1),
            (fused.ReluConv, floats(2, a, 4, 5), floats(b, a, kernel, kernel), floats(b), stride),
        ]
        kernels = _engine.TrainingKernels.create(rng.choice(_engine.instruction_sets()))
        with patch.object(fused, "_kernels", lambda: Meddler(rng, kernels)):
            for function, *arguments in calls:
                function.apply(*arguments).sum().backward()

    return case


def buffer_cores(folder):
    def case(rng):
        values, images = np.random.default_rng(0), rng.random() < 0.3
        buffer = TrajectoryBuffer(rng.choice([12, 100]), seed=0, frame_stack=2 if images else None)

        def observations(rows):
            if images:
                return np.ones((rows, 2, 4, 4), np.uint8)
            return {key: values.normal(size=(rows, 2)) for key in ("achieved_goal", "desired_goal")}

        def actions(rows):
            return np.ones(rows, int) if images else values.normal(size=(rows, 2))

        buffer.add_episode(observations(4), actions(3), np.ones(3))
        buffer._store.core = Meddler(rng, buffer._store.core)
        goals = None if images else Hindsight(tolerance=0.5)
        ends = np.array([[False, True], [False, False]])
        calls = [
            lambda: buffer.add_episode(observations(6), actions(5), np.ones(5)),
            lambda: buffer.start_episodes(observations(2)),
            lambda: buffer.add_steps(observations(2), actions(2), np.ones(2), *ends),
            lambda: buffer.sample(4, 3, hindsight=rng.choice([goals, None])),
            lambda: buffer.sample_transitions(4, hindsight=goals, max_horizon=3),
            lambda: buffer.relabel_returns(discount=0.5),
            lambda: buffer.episode(-1),
            buffer.freeze_normalization,
            buffer.end_episodes,
        ]
        buffer.start_episodes(observations(2))
        for call in rng.choices(calls, k=20):
            with suppress(ValueError):  # a damaged call that was accepted may have left little
                call()
        buffer.sample(4, 3)

    return case
