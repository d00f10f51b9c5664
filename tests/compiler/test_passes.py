"""Each pass alone: it changes no output, and saves what it says."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from fastdt.compiler import compile_policy, ops
from fastdt.compiler.emit import emit
from fastdt.compiler.evaluator import Evaluator
from fastdt.compiler.from_spec import Translator
from fastdt.compiler.passes.attention import absorb_projections, fold_single_heads
from fastdt.compiler.passes.folding import fold_linears, fold_scales
from fastdt.compiler.passes.fusion import fuse_epilogues, stack_linears
from fastdt.compiler.passes.newest import drop_unread_tokens
from fastdt.spec.model import MAX_LAYERS
from tests.episodes import (
    MEMORY_VARIANTS,
    SMALL,
    VARIANTS,
    assert_close,
    model_outputs,
    random_checkpoint,
    random_episode,
)

absorb = partial(absorb_projections, kept="caches")
ONE_HEAD = VARIANTS["one_head"]


def program_after(spec, *passes, kept="caches"):
    graph = fold_scales(Translator(spec, random_checkpoint(spec).weights).graph())
    for each in passes:
        graph = each(graph)
    return emit(graph, kept)


def count(kind, *stages):
    return sum(isinstance(op, kind) for stage in stages for op in stage.ops)


@pytest.mark.parametrize(
    "passes",
    [
        [],
        [drop_unread_tokens],
        [drop_unread_tokens, absorb],
        [fold_single_heads],
        [fold_single_heads, fold_linears],
        [stack_linears],
        [fuse_epilogues],
    ],
    ids=lambda passes: getattr(passes[-1], "func", passes[-1]).__name__ if passes else "none",
)
@pytest.mark.parametrize("variant", ["small", "min_dt_one_head", "torchrl", "gtrxl_dt", "coberl"])
def test_a_pass_changes_no_output(variant, passes):
    spec = replace((VARIANTS | MEMORY_VARIANTS)[variant], head="linear")
    checkpoint, episode = random_checkpoint(spec), random_episode(spec, spec.context + 2)
    acting, evaluator = checkpoint.acting, Evaluator(program_after(spec, *passes))
    actions = np.random.default_rng(0).normal(size=(spec.context + 2, spec.n_actions))
    returns = (acting.target_return - np.cumsum([0, *episode.rewards[:-1]])) / acting.return_scale
    states = (episode.observations - acting.state_mean) / acting.state_std
    inputs = np.column_stack([np.roll(actions, 1, 0), returns, states])
    assert_close([evaluator.step(x) for x in inputs], model_outputs(checkpoint, episode, actions))


def test_only_a_norm_that_the_stream_passes_keeps_its_gain():
    stages = program_after(SMALL).stages.values()
    norms = [op for stage in stages for op in stage.ops if isinstance(op, ops.Norm)]
    assert [norm.gain is not None for norm in norms] == [True] + [False] * 7


def test_older_tokens_give_only_keys_and_values_in_the_last_layer():
    before, after = program_after(SMALL), program_after(SMALL, drop_unread_tokens)
    assert (count(ops.Linear, before.final), count(ops.Linear, after.final)) == (1, 5)
    absorbed = program_after(SMALL, drop_unread_tokens, absorb)
    assert count(ops.Linear, absorbed.window) == count(ops.Linear, after.window) - 2


def test_one_head_takes_two_matrices_where_it_had_four():
    programs = program_after(ONE_HEAD), program_after(ONE_HEAD, fold_single_heads, fold_linears)
    before, after = (count(ops.Linear, *program.stages.values()) for program in programs)
    assert before - after == 2 * ONE_HEAD.n_layers


def test_a_layer_is_four_products_with_no_op_for_a_sum_or_an_activation():
    program = program_after(SMALL, stack_linears, fuse_epilogues)
    assert count(ops.Linear, program.token, program.window) == 4 * SMALL.n_layers
    assert count(ops.Copy | ops.Activate, *program.stages.values()) == 0


@pytest.mark.parametrize(
    ("kept", "n_linears", "n_appends"),
    [("embeddings", 0, 0), ("projections", 3, 0), ("caches", 3, 1)],
)
def test_the_first_layer_is_done_once_as_far_as_it_can_be_kept(kept, n_linears, n_appends):
    token = program_after(SMALL, kept=kept).token
    assert (count(ops.Linear, token), count(ops.Append, token)) == (n_linears, n_appends)


def test_the_deepest_model_takes_no_more_columns_than_a_shallow_one():
    specs = SMALL, replace(SMALL, n_layers=MAX_LAYERS)
    shallow, deep = (compile_policy(spec, random_checkpoint(spec).weights) for spec in specs)
    assert deep.window.width == shallow.window.width == 6 * SMALL.width


def test_inspect_counts_a_checkpoints_program(fastdt, tmp_path):
    file = random_checkpoint(VARIANTS["gym"]).save(tmp_path)
    stages = json.loads(fastdt("inspect", tmp_path, "--json"))["stages"]
    assert stages["encode"]["bytes"] == 4 * 128 * (3 + 1 + 11 + 3)
    # For each of 59 tokens, two MLPs and a folded projection; and two attentions over 1,770 pairs.
    assert stages["window"]["multiply_adds"] == 128 * (59 * (4 * 512 + 256) + 2 * 2 * 1770)
    assert "\n  Append keys=[128:256] values=[128:256] cache=2\n" in fastdt("inspect", file)
