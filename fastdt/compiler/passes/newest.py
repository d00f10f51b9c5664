"""Only the newest token's outputs are read, so older tokens need only fill the caches."""

from functools import cache

from fastdt.compiler.graph import (
    AddPosition,
    Cache,
    Delay,
    Graph,
    Newest,
    Node,
    Pad,
    Position,
    Scan,
    Tokens,
    Users,
    rewrite,
    walk,
)


def drop_unread_tokens(graph: Graph) -> Graph:
    """Moves `Newest` towards the inputs, past every node that no cache depends on.

    In a transformer, that is all of the last layer but its keys and values.
    """
    needs_all = Cache, Tokens, Pad, AddPosition, Position, Delay, Scan
    for_every_token = set(walk(*(node for node in walk(graph) if isinstance(node, needs_all))))

    @cache
    def at_newest(node: Node) -> Node:
        return Newest(node) if node in for_every_token and not isinstance(node, Cache) else node

    def rule(node: Node, _: Users) -> Node | None:
        if isinstance(node, Newest):
            return at_newest(node.source)
        return None if node in for_every_token else node.map_inputs(at_newest)

    return rewrite(graph, rule)
