"""How PyTorch's operators are written into a trace. PyTorch decomposes most others into these.

A rule has the operator's name and parameters, and takes a `Symbolic` in place of each tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from fastdt.compiler import ops
from fastdt.compiler.tracing import attention
from fastdt.compiler.tracing.convolution import convolution, patches_of
from fastdt.compiler.tracing.symbolic import Symbolic
from fastdt.compiler.tracing.trace import Affine, Embedding, Ids, LayerNorm, Reduction, constant_ids

Rule = Callable[..., Any]


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _where(condition: Symbolic, chosen: Any, other: Any) -> Symbolic:
    chosen, other = (
        x if isinstance(x, Symbolic) else condition.new(constant_ids(x)) for x in (chosen, other)
    )
    if condition.is_constant:
        return condition.new(np.where(condition.ids != 0, chosen.ids, other.ids))
    return chosen("keep_where", condition) + other("keep_where", ~condition)


def _trunc(x: Symbolic) -> Symbolic:
    return _where(x("less", 0), (x * -1)("floor") * -1, x("floor"))


def _round(x: Symbolic) -> Symbolic:
    """Rounds half to even, as PyTorch does."""
    below = x("floor")
    fraction, is_odd = x("subtract", below), below("greater", (below * 0.5)("floor") * 2)
    return below + fraction("greater", 0.5) + fraction("equal", 0.5) * is_odd


def _cast(x: Symbolic, dtype: torch.dtype | None) -> Symbolic:
    if dtype is None:
        return x
    assert x.tensor is not None
    if dtype == torch.bool:
        return x if x.tensor.dtype == torch.bool else ~~x
    return _trunc(x) if x.tensor.is_floating_point() and not dtype.is_floating_point else x


def _divide(x: Symbolic, y: Any, rounding_mode: str | None = None) -> Symbolic:
    quotient = x("divide", y)
    if rounding_mode is None:
        return quotient
    return quotient("floor") if rounding_mode == "floor" else _trunc(quotient)


def _power(x: Any, exponent: Any) -> Symbolic:
    if not isinstance(x, Symbolic):
        x = exponent.new(constant_ids(x))
    if exponent in (1, 2, 3):
        return reduce(Symbolic.__mul__, [x] * int(exponent))
    return x("sqrt") if exponent == 0.5 else x("power", exponent)


def _clamp(x: Symbolic, min: Any = None, max: Any = None) -> Symbolic:
    x = x if min is None else x("max", min)
    return x if max is None else x("min", max)


def _softplus(x: Symbolic, beta: float = 1, threshold: float = 20) -> Any:
    if threshold < 20:  # from there on, its switch to a straight line changes no float32
        return NotImplemented
    x = _scaled(x, beta)
    return _scaled((x("abs") * -1)("exp")("log1p") + x("relu"), 1 / beta)


def _function(name: ops.Function) -> Rule:
    return lambda x, *other: x(name, *other)


_SAME_NAME = "relu tanh silu sigmoid exp log log1p sqrt reciprocal abs floor sin cos erf"
_RENAMED = {
    **{name: name for name in _SAME_NAME.split()},
    **{"maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min"},
    **{"mul": "multiply", "lt": "less", "gt": "greater", "eq": "equal"},
}
RULES: dict[str, Rule] = {name: _function(ours) for name, ours in _RENAMED.items()} | {  # type: ignore[arg-type]
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x("subtract", _scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: x * -alpha + y,
    "neg": lambda x: x * -1,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": lambda x, y: x("subtract", _divide(x, y, "floor") * y),
    "fmod": lambda x, y: x("subtract", _divide(x, y, "trunc") * y),
    "pow": _power,
    "rsqrt": lambda x: x("sqrt")("reciprocal"),
    "expm1": lambda x: x("exp") + -1,
    "ceil": lambda x: (x * -1)("floor") * -1,
    "trunc": _trunc,
    "round": lambda x, decimals=0: _scaled(_round(_scaled(x, 10**decimals)), 10**-decimals),
    "sign": lambda x: x("greater", 0)("subtract", x("less", 0)),
    "clamp": _clamp,
    "gelu": lambda x, approximate="none": x("gelu" if approximate == "none" else "gelu_tanh"),
    "softplus": _softplus,
    "ne": lambda x, y: ~x("equal", y),
    "le": lambda x, y: x("less", y) + x("equal", y),
    "ge": lambda x, y: x("greater", y) + x("equal", y),
    "isnan": lambda x: ~x("equal", x),
    "logical_not": Symbolic.__invert__,
    "logical_and": lambda x, y: ~~x("keep_where", y),
    "logical_or": lambda x, y: ~(~x * ~y),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "_to_copy": lambda x, dtype=None, **_: _cast(x, dtype),
    "copy": lambda x, source, non_blocking=False: _cast(source, x.tensor.dtype),
}
# On tensors of bools, these mean the same as other operators.
ON_BOOLS = {"add": "logical_or", **{f"bitwise_{x}": f"logical_{x}" for x in ("and", "or", "not")}}


def rule(function: Rule) -> Rule:
    RULES[function.__name__.removesuffix("_")] = function
    return function


def _reduce(x: Symbolic, name: Any, dim: int | Sequence[int] | None) -> Symbolic:
    """The axes are dropped. The recorder gives every result its shape."""
    axes = [dim] if isinstance(dim, int) else list(dim or range(x.ids.ndim))
    moved = np.moveaxis(x.ids, axes, range(-len(axes), 0))
    rows = moved.reshape(*moved.shape[: moved.ndim - len(axes)], -1)
    return x.new(x.trace.apply(x.trace.intern(Reduction, name, rows.shape[-1]), rows)[..., 0])


@rule
def sum_(x: Symbolic, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Symbolic:
    return _reduce(_cast(x, dtype), "sum", dim)


@rule
def mean(x: Symbolic, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Symbolic:
    total = _reduce(x, "sum", dim)
    return total("divide", x.ids.size // total.ids.size)


@rule
def amax(x: Symbolic, dim: Any = None, keepdim: bool = False) -> Symbolic:
    return _reduce(x, "max", dim)


@rule
def amin(x: Symbolic, dim: Any = None, keepdim: bool = False) -> Symbolic:
    return amax(x * -1, dim) * -1


@rule
def argmax(x: Symbolic, dim: int | None = None, keepdim: bool = False) -> Symbolic:
    rows = x.new(x.ids.ravel() if dim is None else np.moveaxis(x.ids, dim, -1))
    size = rows.ids.shape[-1]
    is_largest = rows("equal", x.new(amax(rows, -1).ids[..., None]))
    return amax(is_largest * np.arange(size, 0, -1), -1) * -1 + size


@rule
def argmin(x: Symbolic, dim: int | None = None, keepdim: bool = False) -> Symbolic:
    return argmax(x * -1, dim)


@rule
def max_(x: Symbolic, dim: Any = None, keepdim: bool = False) -> Any:
    return amax(x) if dim is None else (amax(x, dim), argmax(x, dim))


@rule
def min_(x: Symbolic, dim: Any = None, keepdim: bool = False) -> Any:
    return amin(x) if dim is None else (amin(x, dim), argmin(x, dim))


@rule
def var(
    x: Symbolic, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> Symbolic:
    average = mean(x, dim).ids
    centred = x("subtract", x.new(np.expand_dims(average, tuple(dim)) if dim else average))
    count = x.ids.size // average.size - (1 if correction is None else correction)
    return sum_(centred * centred, dim)("divide", count)


RULES["std"] = lambda *args, **kwargs: var(*args, **kwargs)("sqrt")
RULES["any"] = lambda x, *args, **kwargs: amax(~~x, *args, **kwargs)
RULES["all"] = RULES["_is_all_true"] = lambda x, *args, **kwargs: ~amax(~x, *args, **kwargs)


@rule
def cumsum(x: Symbolic, dim: int, dtype: Any = None) -> Symbolic:
    sums = list[Ids]()
    for part in np.moveaxis(_cast(x, dtype).ids, dim, 0):
        sums.append((x.new(sums[-1]) + x.new(part)).ids if sums else part)
    return x.new(np.stack(sums, dim))


@rule
def _softmax(x: Symbolic, dim: int, half_to_float: Any = False) -> Symbolic:
    if dim in (-1, x.ids.ndim - 1) and (weights := attention.softmax(x.trace, x.ids)) is not None:
        return x.new(weights)
    powers = x("subtract", x.new(np.expand_dims(amax(x, dim).ids, dim)))("exp")
    return powers("divide", x.new(np.expand_dims(sum_(powers, dim).ids, dim)))


def _affine(x: Symbolic, ids: Ids, weight: ops.Floats, bias: ops.Floats | None = None) -> Ids:
    """ids [..., inputs], weight [outputs, inputs]"""
    bias = np.zeros(len(weight), np.float32) if bias is None else bias
    return x.trace.apply(x.trace.intern(Affine, weight, bias), ids, len(weight))


@rule
def bmm(x: Symbolic, y: Symbolic) -> Symbolic:
    if y.is_constant:
        pairs = zip(x.ids, y.constant("a matrix"), strict=True)
        return x.new(np.stack([_affine(x, rows, matrix.T) for rows, matrix in pairs]))
    if x.is_constant:
        pairs = zip(y.ids, x.constant("a matrix"), strict=True)
        return x.new(np.stack([_affine(x, columns.T, matrix).T for columns, matrix in pairs]))
    return x.new(attention.product(x.trace, x.ids, y.ids))


@rule
def mm(x: Symbolic, y: Symbolic) -> Symbolic:
    if y.is_constant:  # this avoids making IDs for the weights
        return x.new(_affine(x, x.ids, y.constant("a matrix").T))
    return x.new(bmm(x.new(x.ids[None]), x.new(y.ids[None])).ids[0])


@rule
def addmm(bias: Symbolic, x: Symbolic, y: Symbolic, beta: float = 1, alpha: float = 1) -> Symbolic:
    if y.is_constant and bias.is_constant and bias.ids.shape == (y.tensor.shape[1],):  # type: ignore[union-attr]
        return x.new(
            _affine(x, x.ids, alpha * y.constant("a matrix").T, beta * bias.constant("a bias"))
        )
    return _scaled(mm(x, y), alpha) + _scaled(bias, beta)


@rule
def native_layer_norm(x: Symbolic, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    size = math.prod(shape)
    gain = weight.constant("a norm's gain").ravel() if weight else np.ones(size, np.float32)
    shift = bias.constant("a norm's bias").ravel() if bias else np.zeros(size, np.float32)
    norm = x.trace.intern(LayerNorm, eps, gain, shift)
    return (x.new(x.trace.apply(norm, x.ids.reshape(-1, size), size)),)


@rule
def embedding(table: Symbolic, indices: Symbolic, *_: Any) -> Symbolic:
    if not table.is_constant:
        return table.new(table.ids[indices.constant("an index").astype(int)])
    return _look_up(table.constant("a table"), indices)


def _look_up(table: ops.Floats, indices: Symbolic) -> Symbolic:
    """[*indices' shape, *a row's shape]"""
    trace, rows = indices.trace, table.reshape(len(table), -1)
    ids = trace.apply(trace.intern(Embedding, rows), indices.ids[..., None], rows.shape[1])
    return indices.new(ids.reshape(indices.ids.shape + table.shape[1:]))


def look_up_along(table: Symbolic, axis: int, indices: Symbolic) -> Symbolic:
    """As `np.take`, for indices that depend on the inputs."""
    if not table.is_constant:
        indices.constant("an index")
    values, n_axes = table.constant("a table"), indices.ids.ndim
    axis %= values.ndim
    found = _look_up(np.moveaxis(values, axis, 0), indices).ids
    return table.new(np.moveaxis(found, range(n_axes), range(axis, axis + n_axes)))


# The recorder moves the IDs itself where these have constant indices.
RULES["index_select"] = look_up_along


@rule
def index(table: Symbolic, indices: Sequence[Symbolic | None]) -> Symbolic:
    (axis, chosen), *others = [(axis, x) for axis, x in enumerate(indices) if x]
    if others or chosen.tensor.dtype == torch.bool:  # type: ignore[union-attr]
        for _, each in [(axis, chosen), *others]:
            each.constant("an index")
    return look_up_along(table, axis, chosen)


@rule
def gather(table: Symbolic, dim: int, indices: Symbolic, sparse_grad: bool = False) -> Symbolic:
    """Of whole rows, as in the paper's Atari code, or of single columns, as in a loss."""
    n_columns = table.ids.shape[-1]
    if dim in (-1, table.ids.ndim - 1) and indices.ids.shape[:-1] == table.ids.shape[:-1]:
        one_hot = _look_up(np.eye(n_columns, dtype=np.float32), indices)
        return sum_(table.new(table.ids[..., None, :])("keep_where", one_hot), -1)
    dim %= table.ids.ndim
    tables = table.ids.reshape(-1, *table.ids.shape[dim:])  # one for each row of a batch
    rows = indices.ids.reshape(*indices.ids.shape[: dim + 1], -1)
    is_whole = indices.ids.shape[dim + 1 :] == tables.shape[2:] and (rows == rows[..., :1]).all()
    if not (is_whole and (tables == tables[0]).all()):
        indices.constant("an index")
    return look_up_along(table.new(tables[0]), 0, indices.new(rows[..., 0]))


@rule
def scatter(x: Symbolic, dim: int, indices: Symbolic, value: Any) -> Symbolic:
    """Of one value into each row, as makes a one-hot vector."""
    if (
        dim not in (-1, x.ids.ndim - 1)
        or indices.ids.shape != (*x.ids.shape[:-1], 1)
        or isinstance(value, Symbolic)
    ):
        indices.constant("an index")
    one_hot = _look_up(np.eye(x.ids.shape[-1], dtype=np.float32), indices.new(indices.ids[..., 0]))
    return _where(one_hot, value, x)


RULES["convolution"] = convolution


def _pooled_patches(x: Symbolic, *options: Any) -> Symbolic:
    """`options` are those of `patches_of`. The images may come without a batch axis."""
    return x.new(patches_of(x.ids[None] if x.ids.ndim == 3 else x.ids, *options))


@rule
def max_pool2d_with_indices(
    x: Symbolic, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1
) -> Any:
    patches = _pooled_patches(x, kernel, stride or kernel, padding, dilation, -np.inf)
    return (amax(patches, (-2, -1)),)


@rule
def avg_pool2d(x: Symbolic, kernel: Any, stride: Any = (), padding: Any = 0) -> Symbolic:
    return mean(_pooled_patches(x, kernel, stride or kernel, padding, 1), (-2, -1))
