"""A finished trace as tables by ID, with the token that each value belongs to."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastdt.compiler.tracing.trace import (
    DONT_CARE,
    Affine,
    Application,
    Attention,
    Ids,
    LayerNorm,
    Line,
    Reduction,
    Trace,
    TracedFunction,
)

Labels = NDArray[np.integer]


class Values:
    """Value c is output `column[c]` of `functions[function[c]]`, on row `row[c]` of its `inputs`.

    `token[c]` is the newest token that it depends on, or -1 if it is computed before the tokens are
    formed. That is only a hint: with wrong tokens, lowering fails or gives a slower program. It
    never gives a wrong one, since it reads a value only from the row in which it built that value.
    """

    def __init__(self, trace: Trace, results: Ids, first_token: int = 0) -> None:
        self._trace, needed = trace, trace.needed_by(results)
        self._needed = [each for each in trace.applications if needed[each.outputs].any()]
        self.n_traced_tokens, self._first_token = _count_tokens(self._needed), first_token
        self.n_tokens = first_token + self.n_traced_tokens
        self.token = trace.propagate_max(self._tokens_of)
        self.precedes_layers = self.token < 0  # so it can be part of a token's embedding
        # A convolution over the embeddings themselves shows their tokens before any layer does.
        n_traced = self.n_traced_tokens
        self._sequences = [
            self.at_tokens(x[-n_traced:]) for x in trace.sequences if len(x) >= n_traced
        ]
        if self._sequences:
            given = np.full_like(self.token, -1)
            for ids in self._sequences:
                given[ids[ids > DONT_CARE]] = np.nonzero(ids > DONT_CARE)[0]
            self.token = trace.propagate_max(self._tokens_of, given)

        by_function = defaultdict[TracedFunction, list[Application]](list)
        for each in trace.applications:
            by_function[each.function].append(each)
        self.functions = [None, *by_function]
        self.inputs = {f: np.concatenate([x.inputs for x in by_function[f]]) for f in by_function}
        self.function, self.row, self.column = np.zeros((3, trace.size), np.int32)
        for index, applications in enumerate(by_function.values(), 1):
            n_rows = 0
            for each in applications:
                rows, columns = np.divmod(np.arange(len(each.inputs) * each.width), each.width)
                if isinstance(each.function, Attention):  # a token's heads lie side by side
                    columns += rows // each.function.weights.queries.shape[1] * each.width
                self.function[each.outputs], self.column[each.outputs] = index, columns
                self.row[each.outputs] = n_rows + rows
                n_rows += len(each.inputs)

    def application_of(self, ids: Ids) -> Application:
        """The application that made the highest of these IDs."""
        return next(each for each in self._trace.applications if ids.max() < each.outputs.stop)

    def line_of(self, ids: Ids) -> Line:
        return self.application_of(ids).line

    def at_tokens(self, rows: Ids, tokens: Labels | None = None) -> Ids:
        """[tokens, width], with these rows at these tokens, or at all that were traced."""
        ids = np.full((self.n_tokens, rows.shape[1]), DONT_CARE)
        ids[slice(self._first_token, None) if tokens is None else tokens] = rows
        return ids

    def layer_inputs(self) -> Iterator[Ids]:
        """What each layer that has a row for every token is applied to, in order."""
        yield from (ids for ids in self._sequences if self.precedes_layers[ids.clip(0)].all())
        for each in self._needed:
            if not isinstance(each.function, Attention) and self._tokens_of(each) is not None:
                yield self.at_tokens(each.inputs)

    def _tokens_of(self, application: Application) -> Labels | None:
        """A layer with as many rows as there are tokens has one for each, in order."""
        function, tokens = application.function, np.arange(self._first_token, self.n_tokens)
        if isinstance(function, Attention):
            n_heads, *sizes = function.weights.bias.shape
            return np.tile(tokens, n_heads) if sizes == [len(tokens)] * 2 else None
        is_layer = type(function) in (Affine, LayerNorm, Reduction)
        return tokens if is_layer and len(application.inputs) == len(tokens) else None


def _count_tokens(applications: list[Application]) -> int:
    """The keys of the last attention, or without attention, the rows of the largest layer."""
    for each in reversed(applications):
        if isinstance(each.function, Attention):
            return each.function.weights.keys.shape[1]
    layers = [each for each in applications if type(each.function) in (Affine, LayerNorm)]
    return max((len(each.inputs) for each in layers), default=1)
