"""The two halves of a traced graph: the layers that all tokens share, and each kind's embedding."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastdt.compiler import graph as g
from fastdt.compiler import ops
from fastdt.compiler.graph import Node
from fastdt.compiler.tracing.lowering import UNSIZED, Ints, Lowering, Nodes, Piece, distinct_rows
from fastdt.compiler.tracing.trace import (
    DONT_CARE,
    Attention,
    Ids,
    Pointwise,
    UnsupportedError,
    constant_ids,
    constant_values,
)
from fastdt.compiler.tracing.values import Values


class TokenLowering(Lowering):
    """Lowers the layers that all tokens share. It collects their embeddings' IDs in `embedded`."""

    def __init__(self, values: Values, slots: ops.PositionIndex = "slot_from_start") -> None:
        super().__init__(values, Nodes(), g.Tokens((g.Input(UNSIZED),)))
        self._slots = slots
        self._embeddings = dict[Node, Ids]()  # stand-ins for slices of the tokens
        self.embedded = np.zeros((values.n_tokens, 0), np.int64)

    def outputs_for(self, ids: list[Ids]) -> Node:
        # Layers are lowered in order and for all tokens. A head that reads only some tokens then
        # finds their nodes, and the recursion stays shallow.
        for inputs in self.values.layer_inputs():
            with suppress(UnsupportedError):  # it is raised again if these values are needed
                self.node_for(inputs)
        outputs = g.Newest(self._concat(tuple(map(self.node_for, ids))))
        used = set(g.walk(outputs))
        self._embeddings = {node: x for node, x in self._embeddings.items() if node in used}
        self.embedded = np.hstack([self.embedded, *self._embeddings.values()])
        return outputs

    def finish(self, graph: g.Graph, embeddings: tuple[Node, ...]) -> g.Graph:
        """Puts in the tokens, and extends attention's tables to all of the program's slots."""
        n_slots, tokens = graph.window_steps * len(embeddings), g.Tokens(embeddings)
        offsets = np.cumsum([0, *(node.width for node in self._embeddings)]).tolist()
        slices = {
            x: g.Slice(tokens, offset, x.width)
            for x, offset in zip(self._embeddings, offsets, strict=False)
        }

        def rule(node: Node, _: g.Users) -> Node | None:
            if isinstance(node, g.Attention) and node.slot_bias is not None:
                bias = _extended(node.slot_bias, _causal_bias(n_slots))
                if node.slot_scale is None:
                    return replace(node, slot_bias=bias)
                return replace(
                    node,
                    slot_bias=bias,
                    slot_scale=_extended(node.slot_scale, np.ones_like(bias[0])),
                )
            return tokens if node is self.start else slices.get(node)

        return g.rewrite(graph, rule)

    def embed(self, ids: Ids) -> Node:
        self._embeddings[node := g.Input(ids.shape[1])] = ids
        return node

    def position(self, index: ops.PositionIndex) -> Node:
        return self.make(g.Position, self.start, index)

    def _own_rows(self, ids: Ids) -> Ints:
        tokens = self.values.token[ids]
        return np.where(tokens < 0, np.arange(len(ids))[:, None], tokens)

    def _arguments(self, ids: Ids) -> Node:
        return self.embed(ids)

    def _table(self, ids: Ids) -> Node:
        return self.make(g.Lookup, self.position(self._slots), constant_values(ids))

    def _differing(self, ids: Ids, kinds: Ints) -> Node:
        if self.values.precedes_layers[ids].all():
            return self.embed(ids)
        # Every token computes every way, and keeps the result of its own.
        total = None
        for kind in np.unique(kinds[ids[:, 0] != DONT_CARE]):
            rows = kinds == kind
            part = self.only_in(self.node_for(np.where(rows[:, None], ids, DONT_CARE)), rows)
            total = self.make(g.Add, total, part) if total else part
        assert total is not None
        return total

    def _operands(self, ids: Ids, name: ops.Function) -> Ids | None:
        """[2, *shape], if all these are results of that function."""
        values, indices = self.values, self.values.function[ids.clip(0)]
        function = values.functions[indices.flat[0]]
        if (
            isinstance(function, Pointwise)
            and function.name == name
            and (indices == indices.flat[0]).all()
        ):
            return np.moveaxis(values.inputs[function][values.row[ids]], -1, 0)
        return None

    def _as_recurrence(self, ids: Ids, previous: Ids) -> tuple[Ids, Ids] | None:
        """The decay and the source, if ids = decay * previous + source."""
        terms = self._operands(ids, "add")
        for carried, source in [] if terms is None else [terms, terms[::-1]]:
            if np.array_equal(carried, previous):
                return np.full_like(ids, constant_ids(1)), source
            factors = self._operands(carried, "multiply")
            for state, decay in [] if factors is None else [factors, factors[::-1]]:
                if np.array_equal(state, previous):
                    return decay, source
        return None

    def _scan(self, ids: Ids) -> Node | None:
        """A Python loop over the tokens leaves each row computed from the one before."""
        n_rows = int((ids[:, 0] != DONT_CARE).sum())
        if n_rows < 2 or not (later := self._as_recurrence(ids[1:n_rows], ids[: n_rows - 1])):
            return None
        first = ids[:1]
        start = self._as_recurrence(first, 0 * first) or (np.full_like(first, DONT_CARE), first)
        operands = (np.vstack([*rows, ids[n_rows:]]) for rows in zip(start, later, strict=True))
        return self.make(g.Scan, *map(self.node_for, operands))

    def _attention(self, function: Attention, ids: Ids) -> Piece:
        values, weights = self.values, function.weights
        (_, n_queries, n_keys), size = weights.bias.shape, function.values.shape[2]
        outputs = values.application_of(ids).outputs
        tokens = values.token[outputs][::size].reshape(-1, n_queries)  # [heads, queries]
        in_order = (tokens == tokens[0]).all() and (np.diff(tokens[0], prepend=-1) > 0).all()
        if n_keys != values.n_traced_tokens or not in_order:
            raise UnsupportedError(
                "its attention layers see different sequences", values.line_of(ids)
            )
        node = self.make.once(function, lambda: self._attend(function, tokens[0]))
        head, column = np.divmod(values.column[ids[(ids[:, 0] != DONT_CARE).argmax()]], size)
        return Piece(node, head * (node.width // len(tokens)) + column)

    def _attend(self, function: Attention, tokens: Ints) -> Node:
        weights, n_tokens = function.weights, self.values.n_tokens
        n_heads, size = len(weights.bias), max(weights.keys.shape[2], function.values.shape[2])

        def heads(ids: Ids, tokens: Ints | None = None) -> Node:
            padded = np.pad(ids, [(0, 0), (0, 0), (0, size - ids.shape[2])])
            return self.node_for(self.values.at_tokens(np.hstack(list(padded)), tokens))

        def by_slot(given: ops.Floats, others: ops.Floats, hidden: float) -> ops.Floats:
            table = np.stack([others] * n_heads)
            table[:, tokens] = np.pad(
                given, [(0, 0), (0, 0), (n_tokens - given.shape[2], 0)], constant_values=hidden
            )
            return table

        causal, scales = _causal_bias(n_tokens), weights.scale[np.isfinite(weights.bias)]
        bias, scale = by_slot(weights.bias, causal, -np.inf), None
        queries = heads(weights.queries, tokens)
        if (scales == scales[0]).all():
            factors = np.full(queries.width, scales[0])
            queries = g.ScaleShift(queries, factors, 0 * factors)
        else:
            scale = by_slot(weights.scale, np.ones_like(causal), 1)
        if (bias == bias[0]).all() and (scale is None or (scale == scale[0]).all()):
            bias, scale = bias[:1], None if scale is None else scale[:1]
        is_plain = scale is None and (bias == causal).all()
        cache = g.Cache(heads(weights.keys), heads(function.values), n_heads)
        return g.Attention(
            queries, cache, n_heads, slot_bias=None if is_plain else bias, slot_scale=scale
        )


def _causal_bias(n_slots: int) -> ops.Floats:
    return np.triu(np.full((n_slots, n_slots), -np.inf, np.float32), 1)


def _extended(tables: ops.Floats, default: ops.Floats) -> ops.Floats:
    result, n_slots = np.stack([default] * len(tables)), tables.shape[1]
    result[:, :n_slots, :n_slots] = tables
    return result


class RowsDifferError(Exception):
    def __init__(self, ids: Ids, kinds: Ints) -> None:
        self.ids, self.kinds = ids, kinds


class EmbeddingLowering(Lowering):
    """Its rows are tokens of one kind, each computed from its own inputs, which `read` gives."""

    def __init__(self, tokens: TokenLowering, inputs: Node, read: Callable[[Ids], Node]) -> None:
        super().__init__(tokens.values, tokens.make, inputs)
        self._read = read

    def _own_rows(self, ids: Ids) -> Ints:
        return np.arange(len(ids))[:, None]

    def _arguments(self, ids: Ids) -> Node:
        return self._read(ids)

    def _differing(self, ids: Ids, kinds: Ints) -> Node:
        raise RowsDifferError(ids, kinds)

    def _table(self, ids: Ids) -> Node:
        raise RowsDifferError(ids, distinct_rows(ids)[1])

    def _with_constants(self, ids: Ids) -> Node:
        # All IDs but the constants' become one, so that rows group by their constants alone.
        return self._table(ids.clip(max=DONT_CARE + 1))
