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
    ANY,
    Attention,
    Codes,
    Pointwise,
    UnsupportedError,
    constant_codes,
    constant_values,
)
from fastdt.compiler.tracing.values import Values


class TokenLowering(Lowering):
    """Its rows are the tokens of a window. It leaves the values that they start from to `embedded`."""

    def __init__(self, values: Values, slots: ops.PositionIndex = "slot_from_start") -> None:
        super().__init__(values, Nodes(), g.Tokens((g.Input(UNSIZED),)))
        self._slots = slots
        self._embeddings = dict[Node, Codes]()  # stand-ins for slices of the tokens
        self.embedded = np.zeros((values.n_tokens, 0), np.int64)

    def outputs_for(self, codes: list[Codes]) -> Node:
        # Layers are lowered in order and for all tokens. A head that reads only some tokens then
        # finds their nodes, and the recursion stays shallow.
        for inputs in self.values.layer_inputs():
            with suppress(UnsupportedError):  # it is raised again if these values are needed
                self.node_for(inputs)
        outputs = g.Newest(self._concat(tuple(map(self.node_for, codes))))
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

    def embed(self, codes: Codes) -> Node:
        self._embeddings[node := g.Input(codes.shape[1])] = codes
        return node

    def position(self, index: ops.PositionIndex) -> Node:
        return self.make(g.Position, self.start, index)

    def _own_rows(self, codes: Codes) -> Ints:
        tokens = self.values.token[codes]
        return np.where(tokens < 0, np.arange(len(codes))[:, None], tokens)

    def _arguments(self, codes: Codes) -> Node:
        return self.embed(codes)

    def _table(self, codes: Codes) -> Node:
        return self.make(g.Lookup, self.position(self._slots), constant_values(codes))

    def _differing(self, codes: Codes, kinds: Ints) -> Node:
        if self.values.precedes_layers[codes].all():
            return self.embed(codes)
        # Every token computes every way, and keeps the result of its own.
        total = None
        for kind in np.unique(kinds[codes[:, 0] != ANY]):
            rows = kinds == kind
            part = self.only_in(self.node_for(np.where(rows[:, None], codes, ANY)), rows)
            total = self.make(g.Add, total, part) if total else part
        assert total is not None
        return total

    def _operands(self, codes: Codes, name: ops.Function) -> Codes | None:
        """[2, *codes' shape], if all these are results of that function."""
        values, indices = self.values, self.values.function[codes.clip(0)]
        function = values.functions[indices.flat[0]]
        if (
            isinstance(function, Pointwise)
            and function.name == name
            and (indices == indices.flat[0]).all()
        ):
            return np.moveaxis(values.inputs[function][values.row[codes]], -1, 0)
        return None

    def _as_recurrence(self, codes: Codes, previous: Codes) -> tuple[Codes, Codes] | None:
        """The decay and the source, if codes = decay * previous + source."""
        terms = self._operands(codes, "add")
        for carried, source in [] if terms is None else [terms, terms[::-1]]:
            if np.array_equal(carried, previous):
                return np.full_like(codes, constant_codes(1)), source
            factors = self._operands(carried, "multiply")
            for state, decay in [] if factors is None else [factors, factors[::-1]]:
                if np.array_equal(state, previous):
                    return decay, source
        return None

    def _scan(self, codes: Codes) -> Node | None:
        """A loop over the tokens, written in Python, leaves each row computed from the one before."""
        n_rows = int((codes[:, 0] != ANY).sum())
        if n_rows < 2 or not (later := self._as_recurrence(codes[1:n_rows], codes[: n_rows - 1])):
            return None
        first = codes[:1]
        start = self._as_recurrence(first, 0 * first) or (np.full_like(first, ANY), first)
        operands = (np.vstack([*rows, codes[n_rows:]]) for rows in zip(start, later, strict=True))
        return self.make(g.Scan, *map(self.node_for, operands))

    def _attention(self, function: Attention, codes: Codes) -> Piece:
        values, weights = self.values, function.weights
        (_, n_queries, n_keys), size = weights.bias.shape, function.values.shape[2]
        outputs = values.application_of(codes).outputs
        tokens = values.token[outputs][::size].reshape(-1, n_queries)  # [heads, queries]
        in_order = (tokens == tokens[0]).all() and (np.diff(tokens[0], prepend=-1) > 0).all()
        if n_keys != values.n_traced_tokens or not in_order:
            raise UnsupportedError(
                "its attention layers see different sequences", values.line_of(codes)
            )
        node = self.make.once(function, lambda: self._attend(function, tokens[0]))
        head, column = np.divmod(values.column[codes[(codes[:, 0] != ANY).argmax()]], size)
        return Piece(node, head * (node.width // len(tokens)) + column)

    def _attend(self, function: Attention, tokens: Ints) -> Node:
        weights, n_tokens = function.weights, self.values.n_tokens
        n_heads, size = len(weights.bias), max(weights.keys.shape[2], function.values.shape[2])

        def heads(codes: Codes, tokens: Ints | None = None) -> Node:
            padded = np.pad(codes, [(0, 0), (0, 0), (0, size - codes.shape[2])])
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
    def __init__(self, codes: Codes, kinds: Ints) -> None:
        self.codes, self.kinds = codes, kinds


class EmbeddingLowering(Lowering):
    """Its rows are tokens of one kind, each computed from its own inputs, which `read` gives."""

    def __init__(self, tokens: TokenLowering, inputs: Node, read: Callable[[Codes], Node]) -> None:
        super().__init__(tokens.values, tokens.make, inputs)
        self._read = read

    def _own_rows(self, codes: Codes) -> Ints:
        return np.arange(len(codes))[:, None]

    def _arguments(self, codes: Codes) -> Node:
        return self._read(codes)

    def _differing(self, codes: Codes, kinds: Ints) -> Node:
        raise RowsDifferError(codes, kinds)

    def _table(self, codes: Codes) -> Node:
        raise RowsDifferError(codes, distinct_rows(codes)[1])

    def _with_constants(self, codes: Codes) -> Node:
        return self._table(codes.clip(max=ANY + 1))
