"""What one call computed, value by value.

Every element of a tensor has an int64 ID. That is 2 or more if it depends on the call's arguments.
A constant's ID is its float32 bits, negated, and so 0 or less. An operator that only moves values,
such as `cat` or indexing, moves their IDs in the same way, and leaves nothing in the trace.
"""

import bisect
import linecache
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdt.compiler import functions, ops
from fastdt.compiler.ops import Floats

Ids = NDArray[np.int64]

DONT_CARE = 1  # the ID of a place where any value may be computed
MAX_VALUES = 2**26  # lowering takes some 60 bytes for each


def constant_ids(values: ArrayLike) -> Ids:
    with np.errstate(over="ignore"):
        floats = np.asarray(values).astype(np.float32) + np.float32(0)  # the sum turns -0 into 0
    return -np.asarray(floats).view(np.uint32).astype(np.int64)


def constant_values(ids: Ids) -> Floats:
    """Zero where an ID is not a constant's."""
    return np.asarray(-np.minimum(ids, 0)).astype(np.uint32).view(np.float32)


class Line(NamedTuple):
    file: str
    number: int

    @classmethod
    def running(cls) -> "Line":
        """The innermost line on the stack that is neither PyTorch's nor fastdt's."""
        frame, skipped = sys._getframe(), ("torch", "fastdt")
        while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in skipped:
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno)

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


class UnsupportedError(ValueError):
    """The call cannot be compiled. It could be if the `wanted_constant` values were constants."""

    def __init__(
        self, reason: str, line: Line | None = None, wanted_constant: Ids | None = None
    ) -> None:
        where = f" ({line.file}:{line.number}: {line.text})" if line else ""
        super().__init__(reason + where)
        self.wanted_constant = wanted_constant


# A trace's functions each map a row of inputs to a row of outputs, and are compared by identity.


@dataclass(eq=False)
class Argument:
    """A value of the call's arguments. It has no inputs."""


@dataclass(eq=False)
class Pointwise:
    name: ops.Function


@dataclass(eq=False)
class Reduction:
    name: Literal["sum", "max"]
    size: int


@dataclass(eq=False)
class Affine:
    """With `patches`, it maps each patch of the row, and gives [patch, output]."""

    weight: Floats  # [outputs, inputs]
    bias: Floats
    patches: ops.Patches | None = None


class PatchAffine(Affine):
    """A convolution with a row for each patch, so its rows do not give the number of tokens."""


@dataclass(eq=False)
class LayerNorm:
    eps: float
    gain: Floats
    bias: Floats


@dataclass(eq=False)
class Embedding:
    table: Floats


@dataclass(eq=False)
class AttentionWeights:
    """softmax(queries @ keys.T * scale + bias), where a bias of minus infinity hides a key."""

    queries: Ids  # [heads, queries, size]
    keys: Ids  # [heads, keys, size]
    scale: Floats  # [heads, queries, keys]
    bias: Floats


@dataclass(eq=False)
class Attention:
    """A row is one head of one query. Its inputs are the query, and the rest is here."""

    weights: AttentionWeights
    values: Ids  # [heads, keys, size]


@dataclass(eq=False)
class Opaque:
    """No op computes it, which does no harm if it is unused or is part of attention."""

    reason: str
    sources: tuple[Ids, ...]


TracedFunction = (
    Argument | Pointwise | Reduction | Affine | LayerNorm | Embedding | Attention | Opaque
)


@dataclass(eq=False)
class Application:
    """A function applied to each row of `inputs`. Its outputs are numbered from `start` on."""

    function: TracedFunction
    inputs: Ids  # [rows, size]
    width: int  # of a row of outputs
    start: int
    line: Line
    # Where the outputs are a step on the way to attention: the queries and keys, or the weights.
    attention_part: tuple[Ids, Ids] | AttentionWeights | None = None

    @property
    def outputs(self) -> slice:
        return slice(self.start, self.start + len(self.inputs) * self.width)


class Guard(NamedTuple):
    """Python branched on these values, so the trace holds only while all are as they were."""

    ids: Ids
    expected: bool
    line: Line
    is_assertion: bool  # the other branch raises an error


class Trace:
    def __init__(self) -> None:
        self.applications = list[Application]()
        self.arguments = list[Ids]()  # one array for each tensor
        self.guards = list[Guard]()
        self.sequences = list[Ids]()  # [positions, channels]: what was convolved along one axis
        self.size = DONT_CARE + 1  # the next ID
        self._functions = dict[Hashable, Any]()

    def intern[Kind](self, kind: Callable[..., Kind], *fields: Any) -> Kind:
        """One object for equal functions, so that a layer that is called twice counts as one."""
        key = (kind, *((x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in fields))
        if key not in self._functions:
            self._functions[key] = kind(*fields)
        return self._functions[key]

    def apply(self, function: TracedFunction, inputs: Ids, width: int = 1) -> Ids:
        """inputs [..., size] -> [..., width]"""
        shape = inputs.shape[:-1]
        rows = np.array(inputs).reshape(int(np.prod(shape)), inputs.shape[-1])
        application = Application(function, rows, width, self.size, Line.running())
        self.size = application.outputs.stop
        if self.size > MAX_VALUES:
            raise UnsupportedError(f"one call computes over {MAX_VALUES:,} values")
        self.applications.append(application)
        return np.arange(application.start, self.size).reshape(*shape, width)

    def add_argument(self, shape: tuple[int, ...]) -> Ids:
        ids = self.apply(self.intern(Argument), np.zeros((*shape, 0), np.int64))[..., 0]
        self.arguments.append(ids)
        return ids

    def pointwise(self, name: ops.Function, *operands: Ids) -> Ids:
        """Folds constants. In a tensor that is only partly constant, it folds only results of zero.

        So a convolution's padding stays zero, and a prompt's constant tokens are computed by the
        same functions as the other tokens.
        """
        inputs = np.stack(np.broadcast_arrays(*operands), -1)
        ids = self.apply(self.intern(Pointwise, name), inputs)[..., 0]
        if (constant := (inputs <= 0).all(-1)).any():
            values = constant_values(inputs[constant]).T
            folded = constant_ids(functions.apply(name, *values))
            ids[constant] = np.where(constant.all() | (folded == 0), folded, ids[constant])
        return ids

    def opaque(self, reason: str, shape: tuple[int, ...], *sources: Ids) -> Ids:
        return self.apply(Opaque(reason, sources), np.zeros((*shape, 0), np.int64))[..., 0]

    def origin(self, ids: Ids) -> Application | None:
        """The one application that made all of these that are not constants, if there is one."""
        numbered = ids[ids > DONT_CARE]
        if numbered.size == 0:
            return None
        index = (
            bisect.bisect(self.applications, int(numbered.min()), key=lambda each: each.start) - 1
        )
        application = self.applications[index]
        return application if numbered.max() < application.outputs.stop else None

    def needed_by(self, ids: Ids) -> NDArray[np.bool_]:
        """By ID: whether these values depend on it."""
        needed = np.zeros(self.size, bool)
        needed[ids.clip(0)] = True
        for each in reversed(self.applications):
            if (rows := needed[each.outputs].reshape(-1, each.width).any(1)).any():
                for sources in (each.inputs[rows], *_other_sources(each.function)):
                    needed[sources.clip(0)] = True
        return needed

    def propagate_max(
        self,
        seeds: Callable[[Application], ArrayLike | None],
        given: NDArray[np.int32] | None = None,
    ) -> NDArray[np.int32]:
        """By ID: the largest label that a value depends on, or -1.

        `seeds` gives an application's labels, one for each row, or None to pass its inputs' on.
        A value that gets none in this way has its `given` label.
        """
        labels = np.full(self.size, -1, np.int32)
        for each in self.applications:
            if (rows := seeds(each)) is None:
                rows = labels[each.inputs.clip(0)].max(1, initial=-1)
                if isinstance(each.function, Attention):
                    weights = each.function.weights
                    cached = np.concatenate([weights.keys, each.function.values], 2)
                    keys = labels[cached.clip(0)].max(2)
                    seen = np.where(np.isfinite(weights.bias), keys[:, None], -1)
                    rows = np.maximum(rows, seen.max(2).ravel())
            labels[each.outputs].reshape(-1, each.width)[:] = np.reshape(rows, (-1, 1))
            if given is not None:
                found = labels[each.outputs]
                found[:] = np.where(found < 0, given[each.outputs], found)
        return labels


def _other_sources(function: TracedFunction) -> tuple[Ids, ...]:
    if isinstance(function, Attention):
        return function.weights.keys, function.values
    return function.sources if isinstance(function, Opaque) else ()
