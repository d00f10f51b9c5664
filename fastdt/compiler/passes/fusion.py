"""Joins nodes that one op can compute together."""

from dataclasses import replace

import numpy as np

from fastdt.compiler.graph import (
    Activate,
    Add,
    Attention,
    Conv,
    Graph,
    Linear,
    Node,
    Slice,
    Users,
    rewrite,
)


def stack_linears(graph: Graph) -> Graph:
    """Linear layers with one input, such as queries, keys and values, become slices of one."""
    stacks = dict[Node, Linear]()  # by their source
    n_taken = dict[Node, int]()  # of each stack's outputs

    def stackable(node: Node) -> bool:
        return isinstance(node, Linear) and node.weight.ndim == 2

    def rule(node: Node, users: Users) -> Node | None:
        if not (isinstance(node, Linear) and stackable(node)):
            return None
        source = node.source
        maps = [x for x in users[source] if isinstance(x, Linear) and stackable(x)]
        if len(maps) == 1:
            return None
        if source not in stacks:  # this node is the first of them, and the others come in order
            n_taken[source] = 0
            stacks[source] = Linear(
                source,
                np.concatenate([each.weight for each in maps]),
                np.concatenate([each.bias for each in maps]),
                full_precision=any(each.full_precision for each in maps),
            )
        n_taken[source] += node.width
        return Slice(stacks[source], n_taken[source] - node.width, node.width)

    return rewrite(graph, rule)


def fuse_epilogues(graph: Graph) -> Graph:
    """An activation or a residual sum becomes the last step of the op that feeds it."""

    def rule(node: Node, users: Users) -> Node | None:
        match node:
            case Activate(source, "identity"):
                return source
            case Activate(Linear(residual=None) | Conv() as source, activation):
                if source.activation == "identity" and len(users[source]) == 1:
                    return replace(source, activation=activation)
            case Add(residual, Linear(activation="identity") | Attention() as source):
                if source.residual is None and len(users[source]) == 1:
                    return replace(source, residual=residual)
        return None

    return rewrite(graph, rule)
