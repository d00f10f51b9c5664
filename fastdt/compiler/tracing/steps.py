"""Compiles a trace of a full window into a policy's program, which takes one step at a time."""

from dataclasses import replace
from typing import Literal

import numpy as np

from fastdt.compiler import graph as g
from fastdt.compiler import ops, optimise
from fastdt.compiler.emit import emit
from fastdt.compiler.evaluator import Evaluator
from fastdt.compiler.graph import Node
from fastdt.compiler.passes.precision import keep_ends_in_float32
from fastdt.compiler.program import Program
from fastdt.compiler.tracing.lowering import Ints, common_value
from fastdt.compiler.tracing.tokens import EmbeddingLowering, RowsDifferError, TokenLowering
from fastdt.compiler.tracing.trace import (
    DONT_CARE,
    Application,
    Argument,
    Ids,
    Trace,
    UnsupportedError,
    constant_ids,
)
from fastdt.compiler.tracing.values import Values

# A full window does not show what the model does with a shorter one: from which end it counts its
# positions, or whether it adds steps of zeros before it, and attends to those.
ShortWindow = Literal["from_start", "from_end", "zeros"]


class _Inputs:
    """By an argument's ID: its input column, the step at which it is known, and its timestep.

    They hold -1 where none applies. The trace's arguments are those of `fastdt.trace`'s `forward`.
    """

    def __init__(self, trace: Trace) -> None:
        returns, states, actions, timesteps = (x.reshape(x.shape[1], -1) for x in trace.arguments)
        self.n_steps, steps = len(returns), np.arange(len(returns))[:, None]
        given = np.hstack([actions, returns, states])  # in the order of an engine's inputs
        self.node = g.Input(given.shape[1])
        self.column, self.arrival, self.timestep = np.full((3, timesteps.max() + 1), -1)
        self.column[given], self.arrival[given] = np.arange(given.shape[1]), steps
        self.arrival[actions] += 1  # a step's action is known only at the next
        self.timestep[timesteps] = steps

    def arrivals(self, application: Application) -> Ints | None:
        return (
            self.arrival[application.outputs]
            if isinstance(application.function, Argument)
            else None
        )


def compile_steps(trace: Trace, outputs: Ids, per_step: int, short_window: ShortWindow) -> Program:
    """`outputs` [steps, n] are the last steps'. `per_step` counts a step's tokens, or is 0."""
    for guard in trace.guards:
        if not guard.is_assertion:
            raise UnsupportedError("it branches on the values of its inputs", guard.line)
    inputs, values = _Inputs(trace), Values(trace, outputs)
    n_steps, arrival = inputs.n_steps, trace.propagate_max(inputs.arrivals)
    steps = np.arange(n_steps - len(outputs), n_steps)
    if (arrival[outputs.clip(0)] > steps[:, None]).any():
        raise UnsupportedError("it is not causal: an action depends on itself or on a later step")

    if not values.n_tokens:
        raise UnsupportedError("its actions pass through no linear layer")

    # The step at which each token is known. Those of a prompt, which come first, always are.
    known_at = np.full(values.n_tokens, n_steps + 1)
    labelled = (values.token >= 0) & (arrival >= 0)
    np.minimum.at(known_at, values.token[labelled], arrival[labelled])
    n_prompt = int((known_at <= n_steps).argmax())
    per_step = per_step or -(-(values.n_tokens - n_prompt) // n_steps)
    # A step's action tokens follow the last token that is known before the action is chosen.
    n_action_tokens = (
        n_prompt + n_steps * per_step - 1 - int(np.flatnonzero(known_at < n_steps).max(initial=-1))
    )
    if not 0 <= n_action_tokens < per_step or values.n_tokens > n_prompt + n_steps * per_step:
        if 0 < (n_read := n_steps - int(known_at.min())) < n_steps:
            raise UnsupportedError(
                f"it reads only the newest {n_read} of its {n_steps} steps: pass context={n_read}"
            )
        raise UnsupportedError("its steps do not all have the same tokens")
    if n_unused := -n_prompt % per_step:  # a prompt takes up whole steps
        values = Values(trace, outputs, first_token=n_unused)
    first = n_unused + n_prompt
    # A model with one token for a step may embed all actions, and then shift them by one step. The
    # embedding of action t lies in row t of its layer, but belongs to token t + 1, which knows it.
    earliest = first + arrival * per_step - n_action_tokens
    values.token = np.where(
        (values.token >= 0) & (arrival >= 0), np.maximum(values.token, earliest), values.token
    )

    slots: ops.PositionIndex = "slot_from_end" if short_window == "from_end" else "slot_from_start"
    tokens = _StepTokens(values, slots, inputs, (np.arange(values.n_tokens) - first) // per_step)
    newest = first + (steps + 1) * per_step - n_action_tokens - 1
    heads = tokens.outputs_for([values.at_tokens(outputs, newest)])
    embeddings = []
    for place in range(-n_action_tokens, per_step - n_action_tokens):
        ids = tokens.embedded[first + place % per_step :: per_step]
        embeddings.append(_embed(tokens, inputs, ids, np.arange(len(ids)) + (place < 0)))
    graph = g.Graph(heads, n_steps, n_steps + first // per_step, False, n_action_tokens, first > 0)
    graph = _clamp_timestep_lookups(tokens.finish(graph, tuple(embeddings)))
    _check_attention_is_causal(graph, per_step)
    graph = keep_ends_in_float32(graph)
    if short_window != "zeros" or graph.prefix:
        return emit(optimise(graph, "caches"), "caches")
    program = emit(optimise(graph, "projections"), "projections")
    return replace(program, padding=Evaluator(program).kept_for_zeros().astype(np.float32))


def _check_attention_is_causal(graph: g.Graph, per_step: int) -> None:
    arrival = (np.arange(graph.window_steps * per_step) + graph.n_action_tokens) // per_step
    for node in g.walk(graph):
        bias = node.slot_bias if isinstance(node, g.Attention) else None
        if bias is not None and np.isfinite(bias[:, arrival[:, None] < arrival]).any():
            raise UnsupportedError("it is not causal: its attention lets a token see later steps")


class _StepTokens(TokenLowering):
    """The engine knows each token's timestep, so that is no part of an embedding."""

    def __init__(
        self, values: Values, slots: ops.PositionIndex, inputs: _Inputs, steps: Ints
    ) -> None:
        super().__init__(values, slots)
        self._inputs, self._steps = inputs, steps[:, None]

    def _arguments(self, ids: Ids) -> Node:
        timesteps, counted = self._inputs.timestep[ids], ids != DONT_CARE
        if (timesteps[counted] < 0).any():
            return self.embed(ids)
        if ids.shape[1] > 1:
            return self._concat(tuple(self._arguments(column[:, None]) for column in ids.T))
        all_newest = (timesteps[counted] == self._inputs.n_steps - 1).all()
        if all_newest and len(np.unique(self._steps[counted])) > 1:
            return self.position("newest_timestep")
        offsets = np.where(counted, constant_ids(timesteps - self._steps), DONT_CARE)
        own = self.position("timestep")
        return self.make(g.Add, own, self.node_for(offsets)) if offsets[counted].any() else own


def _embed(tokens: TokenLowering, inputs: _Inputs, ids: Ids, arrivals: Ints) -> Node:
    """One of a step's tokens. It has a row for each step, and is computed at these steps."""

    def read(arguments: Ids) -> Node:
        counted, steps = arguments != DONT_CARE, arrivals[:, None]
        timesteps = inputs.timestep[arguments]
        same_column, columns = common_value(inputs.column[arguments], counted)
        same_offset, offsets = common_value(
            np.where(timesteps < 0, inputs.arrival[arguments], timesteps) - steps, counted
        )
        if not (same_column & same_offset & ((columns < 0) | (offsets == 0))).all():
            raise UnsupportedError(
                "a token reads more than its step's return and state and the action before them"
            )
        nodes: list[Node] = [inputs.node]
        for offset in offsets[columns < 0]:
            timestep = tokens.make(g.Position, inputs.node, "timestep")
            shift = np.array([offset], np.float32)
            nodes.append(tokens.make(g.Elementwise, timestep, [("add", shift)]))
        columns[columns < 0] = inputs.node.width + np.arange(len(nodes) - 1)
        return tokens.arrange(nodes, columns, np.zeros(len(columns), np.float32))

    if not len(ids):  # with a context of 1, the window may have no action token
        ids = 0 * tokens.embedded[:1]
    try:
        return EmbeddingLowering(tokens, inputs.node, read).node_for(ids)
    except RowsDifferError as error:
        raise UnsupportedError(
            "its steps are not all embedded alike", tokens.values.line_of(error.ids)
        ) from None


def _clamp_timestep_lookups(graph: g.Graph) -> g.Graph:
    """As for every policy, steps past the end of a table of timesteps use its last row."""

    def is_timestep(node: Node) -> bool:
        if isinstance(node, g.Elementwise) and not node.operands:
            return is_timestep(node.source)
        return isinstance(node, g.Position) and "timestep" in node.index

    def rule(node: Node, _: g.Users) -> Node | None:
        if isinstance(node, g.Lookup) and is_timestep(node.source):
            last = np.array([len(node.table) - 1], np.float32)
            return g.Lookup(g.Elementwise(node.source, [("min", last)]), node.table)
        return None

    return g.rewrite(graph, rule)
