"""Finds the matrices of a traced model that stay in float32 at a lower precision."""

from dataclasses import replace

from fastdt.compiler import graph as g

# An embedding has none of these before it, and a head has none after it.
_INSIDE = g.Linear, g.Conv, g.Lookup, g.Norm, g.Attention, g.Add, g.Gate


def keep_ends_in_float32(graph: g.Graph) -> g.Graph:
    """Marks the embeddings and the heads, as `from_spec` does by their names.

    The channels of a raw input may differ widely in size, and no later layer averages out a head's
    errors.
    """
    nodes = g.walk(graph)
    raw, last = set[g.Node](), {graph.outputs}
    for node in nodes:
        if not isinstance(node, _INSIDE) and raw.issuperset(node.inputs):
            raw.add(node)
    for node in reversed(nodes):
        if node in last and not isinstance(node, _INSIDE):
            last.update(node.inputs)

    new = dict[g.Node, g.Node]()
    for old in nodes:
        new[old] = node = old.map_inputs(new.__getitem__)
        if isinstance(node, g.Linear) and (old in last or old.inputs[0] in raw):
            new[old] = replace(node, full_precision=True)
    return graph.map_inputs(new.__getitem__)
