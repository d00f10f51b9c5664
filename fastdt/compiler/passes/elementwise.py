"""Shortens chains of functions that treat each value by itself."""

from typing import Any

import numpy as np

from fastdt.compiler.functions import apply
from fastdt.compiler.graph import (
    Activate,
    Add,
    Elementwise,
    Graph,
    Node,
    ScaleShift,
    Users,
    rewrite,
)
from fastdt.spec import Activation

# Dense where activations bend, and reaching as far as any input that an engine takes.
_SAMPLES = np.concatenate([np.linspace(-8, 8, 161), *np.outer([1, -1], np.logspace(1, 12, 45))])
_CANDIDATES: tuple[Activation, ...] = "gelu", "gelu_tanh", "silu"


def recognise_activations(graph: Graph) -> Graph:
    """An activation that is spelled out, as GPT-2's GELU often is, becomes one node.

    It is recognised by its values at sample points, so it may be written in any way.
    """
    known = {name: apply(name, _SAMPLES) for name in _CANDIDATES}
    curves = dict[Node, tuple[Node, Any]]()  # a function of one node: that node, and the values

    def rule(node: Node, _: Users) -> Node | None:
        inputs = [curves.get(source, (source, _SAMPLES)) for source in node.inputs]
        if len({source for source, _ in inputs}) != 1:
            return None
        source, values = inputs[0][0], _values_of(node, [values for _, values in inputs])
        if values is None:
            return None
        curves[node] = source, values
        for name, expected in known.items():
            if np.allclose(values, expected, rtol=3e-7, atol=3e-7):
                return Activate(source, name)
        return None

    return rewrite(graph, rule)


def _values_of(node: Node, inputs: list[Any]) -> Any:
    """None unless the node does the same to every column."""
    if isinstance(node, Add):
        return inputs[0] + inputs[1]
    if not isinstance(node, Activate | ScaleShift | Elementwise):
        return None
    values = inputs[0]
    for function, right in as_elementwise(node).steps:
        if isinstance(right, np.ndarray) and (right != right[0]).any():
            return None
        operands = (
            [] if right is None else [inputs[1 + right] if isinstance(right, int) else right[0]]
        )
        values = apply(function, values, *operands)
    return values


def as_elementwise(node: Activate | ScaleShift | Elementwise) -> Elementwise:
    match node:
        case Activate(source, activation):
            return Elementwise(source, [(activation, None)])
        case ScaleShift(source, scale, shift):
            shifts: Any = [("add", shift)] if shift.any() else []
            return Elementwise(source, [("multiply", scale), *shifts])
    return node


def fuse_elementwise(graph: Graph) -> Graph:
    """Consecutive elementwise functions become one op. It must follow `fold_scales`."""

    def rule(node: Node, users: Users) -> Node | None:
        if not isinstance(node, Activate | ScaleShift | Elementwise):
            return None
        second, first = as_elementwise(node), node.source
        if not isinstance(first, Elementwise) or len(users[first]) > 1:
            return second if isinstance(node, ScaleShift) else None
        n_earlier = len(first.operands)
        steps = [(f, x + n_earlier if isinstance(x, int) else x) for f, x in second.steps]
        return Elementwise(first.source, first.steps + steps, first.operands + second.operands)

    return rewrite(graph, rule)
