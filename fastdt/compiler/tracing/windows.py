"""Compiles a trace for a caller who brings a whole window in every call, as `accelerate`'s do."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdt.compiler import graph as g
from fastdt.compiler import optimise
from fastdt.compiler.emit import emit
from fastdt.compiler.graph import Node
from fastdt.compiler.ops import Columns, Floats
from fastdt.compiler.passes.precision import keep_ends_in_float32
from fastdt.compiler.program import Program
from fastdt.compiler.tracing.lowering import UNSIZED, Ints
from fastdt.compiler.tracing.tokens import EmbeddingLowering, RowsDifferError, TokenLowering
from fastdt.compiler.tracing.trace import DONT_CARE, Ids, Trace, UnsupportedError, constant_values
from fastdt.compiler.tracing.values import Values

_MAX_KINDS = 192  # kPassRows in csrc/program/program.h

# [copies, 4]: each is (an array's index, an offset in it, an offset in the engine's, a length).
Copies = NDArray[np.int64]


class CallLayout(NamedTuple):
    """How one row of a call's arrays becomes a window of tokens, and their outputs its results."""

    argument_sizes: list[int]
    kinds: list[int]  # by token: which of the program's `tokens` embeds it
    wanted: list[bool]  # by token: whether a result reads its outputs
    reads: Copies  # into all tokens' inputs, one after another, and then the newest timestep
    writes: Copies  # from all tokens' outputs, one after another
    results: list[Floats]  # what each holds before the writes: its constants


class CompiledCall(NamedTuple):
    program: Program
    inputs: list[Columns]  # by kind of token
    layout: CallLayout


def compile_call(trace: Trace, results: list[Ids], integers: Container[int]) -> CompiledCall:
    """`integers` has the indices of the arguments of an integer type."""
    flat = [ids.ravel() for ids in results]
    values = Values(trace, np.concatenate(flat))
    tokens = _WindowTokens(values, trace, integers)
    tables, writes, width = [], [], 0
    for index, ids in enumerate(flat):
        places = np.flatnonzero(ids > DONT_CARE)
        if len(places):
            # A value that belongs to no token, such as a check of the inputs, goes with the last.
            rows = values.token[ids[places]] % values.n_tokens
            tables.append(table := _by_token(ids[places], rows, values.n_tokens))
            writes.append((index, places, rows, width + _ranks(rows)))
            width += table.shape[1]
    if not tables:
        raise UnsupportedError("its results do not depend on its tensor arguments")
    outputs = tokens.outputs_for(tables)

    embeddings = _Embeddings(tokens)
    n_steps = -(-values.n_tokens // len(embeddings.nodes))
    graph = tokens.finish(g.Graph(outputs, n_steps, n_steps, False, 0), tuple(embeddings.nodes))
    inputs = g.Input(embeddings.inputs[-1].end)
    graph = g.rewrite(graph, lambda node, _: inputs if isinstance(node, g.Input) else None)

    read = np.concatenate([*embeddings.read, [tokens.newest_timestep]])
    places = np.flatnonzero(read > DONT_CARE)
    starts = np.cumsum([DONT_CARE + 1, *(ids.size for ids in trace.arguments)])
    arrays = np.searchsorted(starts, read[places], "right") - 1
    layout = CallLayout(
        argument_sizes=[ids.size for ids in trace.arguments],
        kinds=embeddings.kinds.tolist(),
        wanted=(np.hstack(tables) != DONT_CARE).any(1).tolist(),
        reads=_copies(arrays, read[places] - starts[arrays], places),
        writes=np.vstack(
            [
                _copies(index, places, rows * width + columns)
                for index, places, rows, columns in writes
            ]
        ),
        results=list(map(constant_values, flat)),
    )
    # Tokens change places in the caches when the window slides, so no cache is kept.
    program = emit(optimise(keep_ends_in_float32(graph), "projections"), "projections")
    return CompiledCall(program, embeddings.inputs, layout)


class _WindowTokens(TokenLowering):
    """One integer that all tokens read, as Atari's timestep is, stays out of their embeddings.

    Otherwise every frame would be encoded again in every call.
    """

    def __init__(self, values: Values, trace: Trace, integers: Container[int]) -> None:
        super().__init__(values)
        self._integers = [ids for index, ids in enumerate(trace.arguments) if index in integers]
        self.newest_timestep = DONT_CARE

    def _arguments(self, ids: Ids) -> Node:
        code = int(ids[0, 0])
        is_shared = ids.shape[1] == 1 < len(ids) and (ids == code).all()
        if (
            is_shared
            and self.newest_timestep in (DONT_CARE, code)
            and any(code in x for x in self._integers)
        ):
            self.newest_timestep = code
            return self.position("newest_timestep")
        return self.embed(ids)


class _Embeddings:
    """Sorts the tokens into kinds. One function embeds all tokens of a kind."""

    def __init__(self, tokens: TokenLowering) -> None:
        self.nodes, self.inputs = list[Node](), list[Columns]()
        self.kinds = np.zeros(len(tokens.embedded), int)
        self.read: list[Ids] = [np.zeros(0, np.int64)] * len(self.kinds)  # by token
        self._tokens, self._input = tokens, g.Input(UNSIZED)
        groups = [np.arange(len(self.kinds))]
        while groups:
            members = groups.pop(0)
            try:
                self._add_kind(members)
            except RowsDifferError as error:
                groups += [members[error.kinds == kind] for kind in np.unique(error.kinds)]
            if len(groups) + len(self.nodes) > _MAX_KINDS:
                raise UnsupportedError(f"it embeds its tokens in over {_MAX_KINDS} different ways")

    def _add_kind(self, members: Ints) -> None:
        offset, read = self.inputs[-1].end if self.inputs else 0, list[Ids]()

        def arguments(ids: Ids) -> Node:
            read.append(ids)
            return g.Slice(self._input, offset + sum(x.shape[1] for x in read[:-1]), ids.shape[1])

        ids = self._tokens.embedded[members]
        self.nodes.append(EmbeddingLowering(self._tokens, self._input, arguments).node_for(ids))
        inputs = np.hstack(read or [np.full((len(members), 1), DONT_CARE)])
        self.inputs.append(Columns(offset, inputs.shape[1]))
        self.kinds[members] = len(self.nodes) - 1
        for token, row in zip(members, inputs, strict=True):
            self.read[token] = row


def _ranks(rows: Ints) -> Ints:
    """For each entry, how many before it have the same row."""
    order = np.argsort(rows, kind="stable")
    return (np.arange(len(rows)) - np.searchsorted(rows[order], rows[order]))[np.argsort(order)]


def _by_token(ids: Ids, rows: Ints, n_tokens: int) -> Ids:
    columns = _ranks(rows)
    table = np.full((n_tokens, columns.max() + 1), DONT_CARE)
    table[rows, columns] = ids
    return table


def _copies(arrays: Ints | int, in_array: Ints, in_engine: Ints) -> Copies:
    table = np.stack(np.broadcast_arrays(arrays, in_array, in_engine), 1).astype(np.int64)
    starts = np.flatnonzero((np.diff(table, axis=0, prepend=-2) != [0, 1, 1]).any(1))
    return np.column_stack([table[starts], np.diff(starts, append=len(table))])
