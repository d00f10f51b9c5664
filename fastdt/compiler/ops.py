"""The few operations that engines implement. Engines know these, and no architecture.

An op works on a matrix with one row for each token, and names its operands by their columns.
A target overlaps no other operand, but `Norm`, `Gate` and `Elementwise` may write exactly over
their source. The order of the ops, of their fields and of each `Literal` is part of the format.
"""

from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdt.spec import Activation

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]
PositionIndex = Literal["timestep", "newest_timestep", "slot_from_start", "slot_from_end"]
GateActivation = Literal["identity", "tanh"]
Keep = Literal["none", "rest", "all"]
Unary = Literal[
    Activation,
    "sigmoid",
    "exp",
    "log",
    "log1p",
    "sqrt",
    "reciprocal",
    "abs",
    "floor",
    "sin",
    "cos",
    "erf",
]
# Comparisons give 0 or 1. "keep_where" gives its left side where the right is not 0, and else 0.
Binary = Literal[
    "add",
    "subtract",
    "multiply",
    "divide",
    "power",
    "max",
    "min",
    "less",
    "greater",
    "equal",
    "keep_where",
]
Function = Literal[Unary, Binary]


class Columns(NamedTuple):
    offset: int
    width: int

    @property
    def end(self) -> int:
        return self.offset + self.width

    def __str__(self) -> str:
        return f"[{self.offset}:{self.end}]"

    def overlaps(self, other: "Columns") -> bool:
        return self.offset < other.end and other.offset < self.end

    def without(self, other: "Columns") -> list["Columns"]:
        """What lies before `other`, and what lies after it."""
        ends = (self.offset, min(self.end, other.offset)), (max(self.offset, other.end), self.end)
        return [Columns(start, end - start) for start, end in ends if start < end]

    def part(self, index: int, count: int) -> "Columns":
        """The `index`th of `count` equal parts."""
        width = self.width // count
        return Columns(self.offset + index * width, width)


class Patches(NamedTuple):
    """Patch p is the concatenation, over r, of `run_length` values from `origins[p] + runs[r]`."""

    origins: Indices
    runs: Indices
    run_length: int


@dataclass(frozen=True)
class _Op:
    def __str__(self) -> str:
        """Such as "Linear source=[0:128] target=[128:384] weight=1x256x128 bias=1x256"."""
        words = [type(self).__name__]
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                words.append(f"{field.name}={'x'.join(map(str, value.shape))}")
            elif value != field.default:
                words.append(field.name if value is True else f"{field.name}={value}")
        return " ".join(words)


@dataclass(frozen=True)
class Linear(_Op):
    """target = activation(source @ weight.T + bias), or target += source @ weight.T + bias.

    With several groups, each maps its part of the source to its part of the target.
    """

    source: Columns
    target: Columns
    weight: Floats  # [groups, outputs, inputs]
    bias: Floats  # [groups, outputs]
    activation: Activation = "identity"
    accumulate: bool = False
    sparse_source: bool = False  # a hint: the source comes from a ReLU
    full_precision: bool = False  # stays float32 at a lower `precision`


@dataclass(frozen=True)
class Conv(_Op):
    """A linear map of each patch of the image in `source`. Writes [row, column, channel].

    The last three fields are those of `Patches`.
    """

    source: Columns
    target: Columns
    weight: Floats  # [channels, len(runs) * run_length]
    bias: Floats
    activation: Activation
    origins: Indices
    runs: Indices
    run_length: int


@dataclass(frozen=True)
class Norm(_Op):
    """Layer normalisation. Without `gain` and `bias`, those are folded into what reads it."""

    source: Columns
    target: Columns
    eps: float
    gain: Floats | None = None
    bias: Floats | None = None


@dataclass(frozen=True)
class Activate(_Op):
    target: Columns
    activation: Activation


@dataclass(frozen=True)
class Copy(_Op):
    """target = source, or target += source."""

    source: Columns
    target: Columns
    accumulate: bool = False


@dataclass(frozen=True)
class AddPosition(_Op):
    """target += table[index], where an index past the end takes the last row.

    `timestep` is the token's own step and `newest_timestep` the window's last. The slots count
    tokens from the window's first; `slot_from_end` as if the window were already full.
    """

    target: Columns
    table: Floats  # [rows, target.width]
    index: PositionIndex


@dataclass(frozen=True)
class Append(_Op):
    """Stores each token's keys and values in its environment's cache."""

    keys: Columns
    values: Columns
    cache: int


@dataclass(frozen=True)
class Attend(_Op):
    """target = softmax(queries @ keys.T) @ values for each head, over the tokens in reach.

    Any scale is already in the queries. A cache with one head serves all query heads.

    A key that lies d tokens back has `distance_keys[head, d]` added to it, and its score
    gains `distance_bias[head, d]`. They cover every d in reach, and keys require a bias.

    Or scores depend on the two tokens' slots, counted from the window's first: a score becomes
    score * slot_scale[head, query, key] + slot_bias[head, query, key]. These tables then stand in
    for the causal mask. A bias of minus infinity hides a key, and any other shows even a later one,
    which must arrive in the same step.
    """

    queries: Columns
    target: Columns
    cache: int
    n_heads: int
    accumulate: bool = False
    distance_keys: Floats | None = None  # [n_heads, distances, head size]
    distance_bias: Floats | None = None  # [n_heads, distances]
    slot_bias: Floats | None = None  # [n_heads or 1, slots, slots]
    slot_scale: Floats | None = None  # the same


@dataclass(frozen=True)
class Gate(_Op):
    """target = g * activation(source) + k * target, where g = sigmoid(gate).

    k is 0, 1 - g or 1, for a `keep` of "none", "rest" or "all".
    """

    gate: Columns
    source: Columns
    target: Columns
    activation: GateActivation = "identity"
    keep: Keep = "none"


@dataclass(frozen=True)
class Carry(_Op):
    """Loads what the environment's previous step stored, or zeros at timestep 0; or stores.

    A program has one state, in its final stage. A step that is given again loads the same values.
    """

    state: Columns
    direction: Literal["load", "store"]


class Step(NamedTuple):
    """One function of an `Elementwise`.

    A binary one's right side is the operand or the constant. That is as wide as the target, or has
    one value for the whole row.
    """

    function: Function
    operand: Columns | None = None
    constant: Floats | None = None

    def __repr__(self) -> str:
        return f"{self.function}{self.operand or ''}"


@dataclass(frozen=True)
class Elementwise(_Op):
    """target = source, passed through each of the steps in turn."""

    source: Columns
    target: Columns
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Reduce(_Op):
    """Each column of the target gets the sum or maximum of its equal share of the source's."""

    source: Columns
    target: Columns
    function: Literal["sum", "max"]


@dataclass(frozen=True)
class Gather(_Op):
    """target[i] = source[indices[i]], or fill[i] where the index is -1."""

    source: Columns
    target: Columns
    indices: Indices
    fill: Floats


@dataclass(frozen=True)
class Lookup(_Op):
    """target = table[source], where the source is one column. Outside the table, it is NaN."""

    source: Columns
    target: Columns
    table: Floats  # [rows, target.width]


@dataclass(frozen=True)
class Position(_Op):
    """Writes one of `AddPosition`'s indices into a column, as a number."""

    target: Columns
    index: PositionIndex


@dataclass(frozen=True)
class Delay(_Op):
    """target = the source of the token `distance` places back, or 0 before the window's first."""

    source: Columns
    target: Columns
    distance: int


@dataclass(frozen=True)
class Scan(_Op):
    """target = source + decay * the previous token's target, or the source alone for the first."""

    decay: Columns
    source: Columns
    target: Columns


Op = (
    Linear
    | Conv
    | Norm
    | Activate
    | Copy
    | AddPosition
    | Append
    | Attend
    | Gate
    | Carry
    | Elementwise
    | Reduce
    | Gather
    | Lookup
    | Position
    | Delay
    | Scan
)


def reads(op: Op) -> list[Columns]:
    if isinstance(op, Carry):
        return [op.state] * (op.direction == "store")
    updates = isinstance(op, Activate | AddPosition) or getattr(op, "accumulate", False)
    updates |= isinstance(op, Gate) and op.keep != "none"
    operands = ((name, x) for name, x in vars(op).items() if isinstance(x, Columns))
    of_steps = [step.operand for step in getattr(op, "steps", ()) if step.operand]
    return [columns for name, columns in operands if updates or name != "target"] + of_steps


def writes(op: Op) -> list[Columns]:
    if isinstance(op, Carry):
        return [op.state] * (op.direction == "load")
    return [] if isinstance(op, Append) else [op.target]
