"""What each function of an `Elementwise` op computes, in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastdt.compiler.ops import Function

_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "erf": _erf,
    "max": np.maximum,
    "min": np.minimum,
    "keep_where": lambda x, condition: np.where(condition != 0, x, 0),
}


def apply(function: Function, *operands: Any) -> Any:
    """The result is floating point. A function that is not in `_FUNCTIONS` has NumPy's name."""
    with np.errstate(all="ignore"):
        return 1.0 * (_FUNCTIONS.get(function) or getattr(np, function))(*operands)
