"""The compiler: model -> graph (`from_spec`) -> simpler graph (`passes`) -> program (`emit`)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastdt._engine import check_program
from fastdt.bins import EMPTY_LOGIT, Bins
from fastdt.compiler import ops
from fastdt.compiler.binary import decode
from fastdt.compiler.emit import emit
from fastdt.compiler.from_spec import Translator
from fastdt.compiler.graph import Activate, Concat, Graph, Input, Linear, Node, Slice, Tokens
from fastdt.compiler.ops import Floats
from fastdt.compiler.passes.attention import absorb_projections, fold_single_heads
from fastdt.compiler.passes.elementwise import fuse_elementwise, recognise_activations
from fastdt.compiler.passes.folding import fold_linears, fold_scales
from fastdt.compiler.passes.fusion import fuse_epilogues, stack_linears
from fastdt.compiler.passes.newest import drop_unread_tokens
from fastdt.compiler.passes.stages import Kept
from fastdt.compiler.program import Program, TokenProgram
from fastdt.spec import ModelSpec, PolicySpec, TrajectorySpec


def optimise(graph: Graph, kept: Kept, fewest_ops: bool = False) -> Graph:
    """Runs the passes in order.

    With `fewest_ops`, the last layer keeps one product for all tokens' queries, keys and values,
    although only the newest query is used.

    `fuse_epilogues` must come last: the others take each `Linear` for a plain map, with no
    activation or residual.
    """
    graph = fuse_elementwise(fold_scales(recognise_activations(graph)))
    if not fewest_ops:
        graph = absorb_projections(drop_unread_tokens(graph), kept)
    graph = stack_linears(fold_linears(fold_single_heads(graph)))
    if fewest_ops:
        graph = drop_unread_tokens(graph)
    return fuse_epilogues(graph)


def compile_policy(
    spec: PolicySpec, weights: Mapping[str, Floats], *, fewest_ops: bool = False
) -> Program:
    """`fewest_ops` suits a GPU, where one more op costs more than a little more arithmetic."""
    if not isinstance(spec, ModelSpec):  # it was compiled when it was traced
        check_program(data := weights["program"].tobytes())
        return decode(data, Program)
    kept: Kept = "embeddings" if fewest_ops else "caches"
    return emit(optimise(Translator(spec, weights).graph(), kept, fewest_ops), kept)


def compile_windows(
    spec: ModelSpec, weights: Mapping[str, Floats], heads: Sequence[str], with_features: bool
) -> Program:
    """For `accelerate`, whose callers bring whole windows, with their own padding.

    The outputs are the last layer's features if they are wanted, then those of the named maps.
    A tanh head's have passed their tanh.
    """
    model = Translator(spec, {name: x for name, x in weights.items() if name != "padding"})
    features = model.blocks(model.embed())
    outputs = model.head(features, *heads)
    parts: list[Node] = [outputs]
    if spec.head == "tanh":
        parts = [Activate(Slice(outputs, 0, spec.n_actions), "tanh")]
        if n_others := outputs.width - spec.n_actions:
            parts.append(Slice(outputs, spec.n_actions, n_others))
    joined = Concat(tuple([features] * with_features + parts))
    graph = Graph(joined, spec.context, spec.context, False, spec.action_token)
    # Tokens change places in the caches when such a window slides, so no cache is kept.
    return emit(optimise(graph, "projections"), "projections")


def compile_tokens(spec: TrajectorySpec, weights: Mapping[str, Floats]) -> TokenProgram:
    """For a Trajectory Transformer, which computes each token once, whatever its attention."""
    model, n_tokens = Translator(spec.backbone, weights), spec.context * spec.tokens_per_step
    head = model.head(model.blocks(Tokens((Input(spec.width),))), "head")
    graph = Graph(head, n_tokens, n_tokens, sliding=True, n_action_tokens=0)
    graph = optimise(graph, "caches", fewest_ops=True)

    # The engine applies the head itself, since each dimension has a part of it.
    assert isinstance(graph.outputs, Linear)
    head = graph.outputs
    blocks = emit(replace(graph, outputs=head.source), "caches")
    biases = np.where(Bins.of(dict(weights)).empty.ravel(), EMPTY_LOGIT, head.bias)
    logits = ops.Columns(blocks.final.width, spec.bins)
    heads = [
        ops.Linear(blocks.outputs, logits, weight[None], bias[None], full_precision=True)
        for weight, bias in zip(
            np.split(head.weight.astype(np.float32), spec.tokens_per_step),
            np.split(biases.astype(np.float32), spec.tokens_per_step),
            strict=True,
        )
    ]
    blocks = replace(blocks, sliding=spec.attention == "sliding")
    return TokenProgram(blocks, weights["embeddings"], weights["positions"], heads)
