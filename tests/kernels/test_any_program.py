"""The GPU engine against the NumPy evaluator, on programs that no `ModelSpec` gives."""

import os
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pytest
import torch

from fastdt import Policy
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import ops
from fastdt.compiler.evaluator import Evaluator
from fastdt.compiler.ops import Columns, Step
from fastdt.compiler.program import CacheShape, Program, Stage
from fastdt.engines import EngineOptions
from fastdt.engines.create import create_engine
from fastdt.engines.cuda import engine, self_check
from fastdt.spec import ActingSpec, PolicySpec
from tests.compiler.random_programs import Generator, check_random_program
from tests.episodes import assert_close
from tests.kernels.twins import DEVICE

QUICK_SEEDS = range(16)
X, Y, INDEX, PROJECTED = Columns(0, 4), Columns(4, 4), Columns(8, 1), Columns(9, 12)
N_ACTIONS, N_INPUTS = 4, 8


@pytest.mark.parametrize("seed", range(200) if os.environ.get("FASTDT_THOROUGH") else QUICK_SEEDS)
def test_the_gpu_runs_any_valid_program(cuda, seed, monkeypatch):
    monkeypatch.setattr(self_check, "check_against_reference", id)  # no model has such a program
    check_random_program(seed, monkeypatch, engine, device="cuda")


def test_the_quick_seeds_cover_every_op():
    programs = [Generator(seed).program() for seed in QUICK_SEEDS]
    every = [op for program in programs for stage in program.stages.values() for op in stage.ops]
    assert set(map(type, every)) == set(get_args(ops.Op))
    for table in ("distance_keys", "distance_bias", "slot_bias", "slot_scale"):
        assert any(getattr(op, table, None) is not None for op in every), table
    assert {program.n_action_tokens for program in programs} == {0, 1, 2}
    assert any(program.prefix for program in programs)


@dataclass(frozen=True)
class ProgramSpec(PolicySpec):
    """A model that is only its program."""

    def weight_shapes(self):
        return {}


def checkpoint_of(program, monkeypatch):
    monkeypatch.setattr(engine, "compile_policy", lambda *_, **__: program)
    spec = ProgramSpec((N_INPUTS - N_ACTIONS - 1,), N_ACTIONS, program.context, head="linear")
    return Checkpoint(spec, ActingSpec(target_return=1), {})


def build(window, per_step=3, n_action_tokens=1, context=3, padded_steps=0, prefix=False):
    """`window` makes that stage's ops from a generator. They start from X, and end in X."""
    make = Generator(0)
    make.per_step, make.n_action_tokens = per_step, n_action_tokens
    make.window_steps = padded_steps or context
    embedded, stage = Columns(N_INPUTS, per_step * X.width), Stage(window(make), PROJECTED.end)
    return Program(
        caches=[CacheShape(2, 2) for op in stage.ops if isinstance(op, ops.Append)],
        encode=Stage([make.linear(Columns(0, N_INPUTS), embedded, plain=True)], embedded.end),
        token=Stage([], stage.width),
        window=stage,
        final=Stage([], X.width),
        padding=make.floats(per_step, X.width) if padded_steps else None,
        n_inputs=N_INPUTS,
        tokens=[embedded.part(i, per_step) for i in range(per_step)],
        n_kept=X.width,
        n_carried=X.width,
        outputs=X,
        context=context,
        window_steps=make.window_steps,
        sliding=False,
        n_action_tokens=n_action_tokens,
        prefix=prefix,
    )


def attention(make, cache, *slot_tables):
    queries, keys, values = (PROJECTED.part(i, 3) for i in range(3))
    attend = ops.Attend(queries, X, cache, 2, True, None, None, *slot_tables)
    return [make.linear(X, PROJECTED, plain=True), ops.Append(keys, values, cache), attend]


def two_layers_by_slot(make):
    first, second = (attention(make, cache, *make.slot_tables(2)) for cache in (0, 1))
    return [*first, ops.Delay(X, Y, 2), ops.Copy(Y, X, accumulate=True), *second]


def check(program, monkeypatch, n_steps=None):
    """Two environments, in the other order than their rows. The last step is given twice."""
    gpu = create_engine(checkpoint_of(program, monkeypatch), EngineOptions("cuda", num_envs=2))
    evaluators, rng = [Evaluator(program), Evaluator(program)], np.random.default_rng(0)
    for step in range(n_steps or program.context + 2):
        inputs = rng.normal(size=(2, N_INPUTS)).astype(np.float32)
        expected = np.array([own.step(x) for own, x in zip(evaluators, inputs, strict=True)])
        assert np.isfinite(expected).all()
        assert_close(gpu.step(np.array([1, 0]), np.full(2, step), inputs), expected)
    assert_close(gpu.step(np.array([1, 0]), np.full(2, step), inputs), expected)


@pytest.mark.parametrize(
    "window",
    [
        {"context": 2},
        {"context": 1, "padded_steps": 2},
        {"context": 2, "padded_steps": 3, "prefix": True},
    ],
    ids=["plain", "padded", "prefix"],
)
def test_a_query_sees_later_keys_of_its_step(cuda, monkeypatch, window):
    check(build(two_layers_by_slot, per_step=4, n_action_tokens=2, **window), monkeypatch)


def test_a_step_of_192_tokens(cuda, monkeypatch):
    def window(make):
        return [ops.Delay(X, Y, 200), ops.Copy(Y, X, accumulate=True), *attention(make, 0)]

    check(build(window, per_step=192, n_action_tokens=7, context=2), monkeypatch, 3)


@pytest.mark.parametrize("cause", ["elementwise", "lookup"])
def test_the_blank_tokens_of_a_short_window_spread_no_nan(cuda, monkeypatch, cause):
    """They are zeros, and stand at timesteps that the episode has not reached."""

    def window(make):
        spoil = [ops.Position(INDEX, "timestep"), ops.Lookup(INDEX, Y, make.floats(2, 4))]
        if cause == "elementwise":
            spoil = [ops.Position(INDEX, "slot_from_end")]  # so that every step is rebuilt
            spoil += [ops.Elementwise(X, Y, (Step("abs"), Step("log")))]
        return [*spoil, ops.Copy(Y, X, True), *attention(make, 0), *attention(make, 1)]

    # A capacity past 128 gets the kernel in which queries share their keys.
    check(build(window, per_step=3, context=43), monkeypatch, 2)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_whole_numbers_stay_exact_in_half_precision(cuda, monkeypatch, precision):
    first, table = 2**24 - 2, np.arange(12, dtype=np.float32).reshape(3, 4) + 2**23
    shift = ops.Elementwise(INDEX, INDEX, (Step("subtract", constant=np.float32([first])),))
    program = replace(
        build(lambda make: [], per_step=1, n_action_tokens=0, context=1),
        encode=Stage([ops.Position(INDEX, "timestep")], INDEX.end),
        tokens=[INDEX],
        token=Stage([ops.Copy(Columns(0, 1), INDEX), shift, ops.Lookup(INDEX, X, table)], 9),
        final=Stage([ops.Position(INDEX, "timestep"), shift, ops.Lookup(INDEX, Y, table)], 9),
        outputs=Columns(2, 4),
    )
    checkpoint = checkpoint_of(program, monkeypatch)
    gpu = create_engine(checkpoint, EngineOptions("cuda", precision=precision))
    for i, row in enumerate(table):
        outputs = gpu.step(
            np.array([0]), np.array([first + i]), np.zeros((1, N_INPUTS), np.float32)
        )
        assert outputs[0].tolist() == np.roll(row, 2).tolist()


class EvaluatorEngine:
    def __init__(self, program):
        self.evaluator = Evaluator(program)

    def step(self, env_ids, timesteps, inputs):
        return self.evaluator.step(inputs[0])[None]


def test_a_model_that_is_only_a_program_is_checked_and_takes_tensors(full_cuda, monkeypatch):
    program = build(lambda make: attention(make, 0), context=1, padded_steps=2)
    checkpoint = checkpoint_of(program, monkeypatch)
    monkeypatch.setattr(Policy, "_warm_up", lambda self: None)
    monkeypatch.setattr(self_check, "create_reference_engine", lambda *_: EvaluatorEngine(program))
    policy = Policy(checkpoint, device="cuda")
    evaluator, action = Evaluator(program), np.zeros(N_ACTIONS)
    for state in torch.linspace(-1, 1, 6, device=DEVICE).view(2, 3):
        expected = evaluator.step(np.concatenate([action, [1], state.cpu()]))
        action = policy.act(state, 0.0).cpu().numpy()
        assert_close(action, expected)

    checkpoint = checkpoint_of(replace(program, padding=2 * program.padding), monkeypatch)
    with pytest.raises(RuntimeError, match="differs from PyTorch"):
        Policy(checkpoint, device="cuda")


def test_only_a_program_with_the_same_ops_refills_an_engine(cuda, monkeypatch):
    def checkpoint(function, constant):
        op = ops.Elementwise(X, X, (Step(function, constant=np.float32(constant)),))
        return checkpoint_of(build(lambda make: [op]), monkeypatch)

    gpu = create_engine(checkpoint("add", [1]), EngineOptions("cuda"))
    assert gpu.refill(checkpoint("add", [2]))
    assert not gpu.refill(checkpoint("multiply", [2]))
    assert not gpu.refill(checkpoint("add", [1, 2, 3, 4]))
