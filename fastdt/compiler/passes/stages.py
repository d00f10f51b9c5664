"""Sorts nodes by how often they must be computed. `Program` describes the four stages."""

from enum import IntEnum
from typing import Literal

from fastdt.compiler.graph import (
    AddPosition,
    Attention,
    Cache,
    Delay,
    Graph,
    Newest,
    Node,
    Pad,
    Position,
    Scan,
    State,
    Tokens,
    users_of,
    walk,
)

# What a runtime reuses of a token when the window moves. "projections" adds the first layer's
# queries, keys and values to its embedding, and "caches" also its entry in that layer's KV cache.
Kept = Literal["embeddings", "projections", "caches"]


class StageIndex(IntEnum):
    ENCODE = 0
    TOKEN = 1
    WINDOW = 2
    FINAL = 3


def find_stages(graph: Graph, kept: Kept) -> dict[Node, StageIndex]:
    """A node is in the latest stage of its inputs, or in a later one that its own kind needs."""
    nodes, stages = walk(graph), dict[Node, StageIndex]()
    users = users_of(nodes)

    def changes_with_window(node: Node) -> bool:
        if graph.prefix:  # a prompt's tokens never pass the token stage
            return True
        if isinstance(node, AddPosition | Position):
            return node.index != "timestep"
        # The embedding ends where the graph first branches.
        past_embedding = any(len(users[source]) > 1 for source in node.inputs)
        return (
            isinstance(node, Attention | Pad | Delay | Scan)
            or (isinstance(node, Cache) and kept != "caches")
            or (past_embedding and kept == "embeddings")
        )

    for node in nodes:
        stage = max((stages[source] for source in node.inputs), default=StageIndex.ENCODE)
        if isinstance(node, Tokens):
            stage = StageIndex.TOKEN
        elif isinstance(node, Newest | State):
            stage = StageIndex.FINAL
        elif stage == StageIndex.TOKEN and not graph.sliding and changes_with_window(node):
            stage = StageIndex.WINDOW
        stages[node] = stage
    return stages
