"""Moves attention's matrices to where they cost least.

A score q · (K x + b) equals (Kᵀ q) · x plus q · b. The second term is the same for all of a query's
keys, so the softmax ignores it. And since attention weights sum to 1, a linear map gives the same
result before the weighted sum as after it.
"""

from dataclasses import replace

import numpy as np

from fastdt.compiler.graph import Attention, Cache, Graph, Linear, Node, Users, rewrite
from fastdt.compiler.passes.folding import compose
from fastdt.compiler.passes.stages import Kept, StageIndex, find_stages


def fold_single_heads(graph: Graph) -> Graph:
    """With one head, the key matrix joins the query's, and the output matrix joins the value's."""

    def rule(node: Node, users: Users) -> Node | None:
        match node:
            case Attention(
                Linear() as queries, Cache(Linear() as keys), 1, distance_bias=None, slot_scale=None
            ) if keys.source.width == keys.width:
                cache = replace(node.cache, keys=keys.source)
                return replace(node, queries=_transposed(keys, queries, 1), cache=cache)
            case Linear(Attention(cache=Cache(values=Linear() as values), n_heads=1) as attention):
                if node.width == attention.width and len(users[attention]) == 1:
                    mapped = Linear(values.source, *compose(node, values))
                    return replace(attention, cache=replace(attention.cache, values=mapped))
        return None

    return rewrite(graph, rule)


def absorb_projections(graph: Graph, kept: Kept) -> Graph:
    """Where only the newest token has a query, the cache holds the layer's inputs.

    The key matrix is applied to that one query, and the value matrix to its weighted sum, so no
    other token is projected at all. With several heads this makes attention itself wider, which
    only pays if the cache must be filled again for every window.
    """
    stages = find_stages(graph, kept)
    chosen = {
        node.cache
        for node, stage in stages.items()
        if isinstance(node, Attention)
        and stage == StageIndex.FINAL
        and (node.n_heads == 1 or stages[node.cache] == StageIndex.WINDOW)
    }

    def rule(node: Node, _: Users) -> Node | None:
        match node:
            case Attention(
                queries,
                Cache(Linear() as keys, Linear() as values),
                n_heads,
                distance_bias=None,
                slot_scale=None,
            ) if node.cache in chosen and keys.source is values.source:
                cache = Cache(keys.source, values.source, n_heads=1)
                sums = replace(node, queries=_transposed(keys, queries, n_heads), cache=cache)
                return Linear(
                    sums, _by_head(values.weight, n_heads), _by_head(values.bias, n_heads)
                )
        return None

    return rewrite(graph, rule)


def _by_head(array: np.ndarray, n_heads: int) -> np.ndarray:
    return array if n_heads == 1 else array.reshape(n_heads, -1, *array.shape[1:])


def _transposed(keys: Linear, queries: Node, n_heads: int) -> Linear:
    """Kᵀ q, for each head."""
    weight = _by_head(keys.weight, n_heads).mT
    return Linear(queries, weight, np.zeros(weight.shape[:-1]))
