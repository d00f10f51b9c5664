"""Recognises attention, however it is written: a product, constant changes to it, and a softmax."""

from typing import Any

import numpy as np

from fastdt.compiler.tracing.trace import (
    DONT_CARE,
    Attention,
    AttentionWeights,
    Ids,
    Line,
    Pointwise,
    Reduction,
    Trace,
    UnsupportedError,
    constant_values,
)

# Many codebases mask with -10,000. A key whose bias lies this far below another's gets no weight.
_HIDDEN_BELOW = 5000.0


def product(trace: Trace, left: Ids, right: Ids) -> Ids:
    """[batch, rows, size] @ [batch, size, columns], where neither side is constant."""
    source = trace.origin(left)
    if source and isinstance(weights := source.attention_part, AttentionWeights):
        in_order = np.array_equal(left.ravel(), np.r_[source.outputs])
        if in_order and left.shape == weights.bias.shape:
            return trace.apply(Attention(weights, right.copy()), weights.queries, right.shape[2])
    keys = right.transpose(0, 2, 1)
    if 1 in (*left.shape[1:], right.shape[2]):  # a vector, as in a state-space model
        terms = trace.pointwise("multiply", left[:, :, None], keys[:, None])
        ids = trace.apply(trace.intern(Reduction, "sum", keys.shape[2]), terms)[..., 0]
    else:
        reason = "it multiplies two matrices that both depend on its inputs, outside attention"
        ids = trace.opaque(reason, (*left.shape[:2], right.shape[2]), left.copy(), keys.copy())
    trace.applications[-1].attention_part = left.copy(), keys.copy()
    return ids


def softmax(trace: Trace, scores: Ids) -> Ids | None:
    """Over the last axis. None unless these are attention's scores."""
    if scores.ndim < 2:
        return None
    ids = scores.reshape(-1, *scores.shape[-2:])
    scale: Any = np.ones(ids.shape)
    bias: Any = np.zeros(ids.shape)
    # Going back through the functions, scores = ids * scale + bias stays true.
    with np.errstate(all="ignore"):
        while True:
            replaced = ids <= 0  # as `masked_fill` does
            bias = np.where(replaced, bias + scale * constant_values(ids), bias)
            scale, ids = np.where(replaced, 0, scale), np.where(replaced, DONT_CARE, ids)
            source = trace.origin(ids)
            if source is None or not isinstance(source.function, Pointwise):
                break
            operands = source.inputs[(ids - source.start).clip(0)]
            operands[ids == DONT_CARE] = DONT_CARE
            if operands.shape[-1] == 1:
                return None
            name, (left, right) = source.function.name, np.moveaxis(operands, -1, 0)
            if name in ("add", "multiply") and not (left > DONT_CARE).any():
                left, right = right, left
            if (right > DONT_CARE).any():
                _refuse_computed_mask(trace, left, right)
                return None
            value, unknown = constant_values(right), ids != DONT_CARE
            if name in ("add", "subtract"):
                bias = bias + scale * (value if name == "add" else -value)
            elif name in ("multiply", "divide"):
                scale = np.where(unknown, scale * (value if name == "multiply" else 1 / value), 0)
            else:
                return None
            ids = left
        bias = bias.astype(np.float32)

    if source is None or not isinstance(source.attention_part, tuple):
        return None
    queries, keys = source.attention_part
    n_heads, n_queries, n_keys = ids.shape
    if (len(queries), queries.shape[1], keys.shape[1]) != ids.shape:
        return None
    if (
        (ids != np.r_[source.outputs].reshape(n_heads, n_queries, n_keys)) & (ids != DONT_CARE)
    ).any():
        return None
    largest = bias.max(2, keepdims=True)
    if not np.isfinite(largest).all():
        raise UnsupportedError("its mask hides every key from one of the queries", Line.running())
    bias[bias < largest.astype(float) - _HIDDEN_BELOW] = -np.inf
    result = trace.opaque("it uses attention's weights by themselves", scores.shape, scores.copy())
    trace.applications[-1].attention_part = AttentionWeights(
        queries, keys, scale.astype(np.float32), bias
    )
    return result


def _refuse_computed_mask(trace: Trace, *sides: Ids) -> None:
    """If one side holds scores and the other does not, that other is a mask."""
    products = [each for each in trace.applications if isinstance(each.attention_part, tuple)]
    masks = [
        side
        for side in sides
        if not (products and trace.needed_by(side)[products[-1].outputs].any())
    ]
    if len(masks) == 1:
        raise UnsupportedError(
            "attention's mask or bias depends on its inputs", Line.running(), masks[0]
        )
