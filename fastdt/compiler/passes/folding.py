"""Multiplies constants together once, so that no step has to."""

from dataclasses import replace

import numpy as np

from fastdt.compiler.graph import Array, Graph, Linear, Node, Norm, ScaleShift, Users, rewrite


def fold_scales(graph: Graph) -> Graph:
    """Moves a scale and shift, such as a norm's or attention's, into a neighbouring matrix."""

    def rule(node: Node, users: Users) -> Node | None:
        match node:
            case ScaleShift(Linear() as linear, scale, shift) if len(users[linear]) == 1:
                weight = linear.weight * scale[:, None]
                return replace(linear, weight=weight, bias=linear.bias * scale + shift)
            case ScaleShift(ScaleShift() as first, scale, shift) if len(users[first]) == 1:
                return ScaleShift(first.source, first.scale * scale, first.shift * scale + shift)
            case ScaleShift(Norm(gain=None) as norm, scale, shift):
                if not all(isinstance(user, Linear) for user in users[node]):
                    return replace(norm, gain=scale, bias=shift)
            case Linear(ScaleShift(source, scale, shift), weight, bias):
                shifted = np.einsum("oi,i->o", weight, shift, dtype=np.float64)
                return replace(node, source=source, weight=weight * scale, bias=bias + shifted)
        return None

    return rewrite(graph, rule)


def fold_linears(graph: Graph) -> Graph:
    """Two linear layers in a row become one, if its matrix is smaller than theirs together."""

    def rule(node: Node, users: Users) -> Node | None:
        match node:
            case Linear(Linear() as first) if node.weight.ndim == first.weight.ndim == 2:
                smaller = node.width * first.source.width < node.weight.size + first.weight.size
                if smaller and len(users[first]) <= 1:
                    precise = node.full_precision or first.full_precision
                    return Linear(first.source, *compose(node, first), full_precision=precise)
        return None

    return rewrite(graph, rule)


def compose(second: Linear, first: Linear) -> tuple[Array, Array]:
    """The weight and bias of `second` after `first`, in float64, so as to add no rounding."""
    weight = second.weight.astype(np.float64)
    # Row by row: a matrix product wakes BLAS threads, which then spin beside the control loop.
    return np.vecmat(weight, first.weight), weight @ first.bias + second.bias
