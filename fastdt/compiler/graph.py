"""A model as a graph of plain operations. Front ends build one, and passes rewrite it.

A node stands for one vector of `width` values: one for each step before `Tokens`, one for each
token after it, and one for each step again after `Newest`. A node is never changed once it is made.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fastdt.compiler.ops import (
    Floats,
    Function,
    GateActivation,
    Indices,
    Keep,
    Patches,
    PositionIndex,
)
from fastdt.spec import Activation

Array = NDArray[np.floating]


class Node:
    """Every field that holds a node, or a tuple of nodes, is an input."""

    inputs: list["Node"]
    width: int

    def __post_init__(self) -> None:
        fields = (x if isinstance(x, tuple) else (x,) for x in vars(self).values())
        self.inputs = [x for values in fields for x in values if isinstance(x, Node)]
        self.width = self._width()

    def _width(self) -> int:
        return self.inputs[0].width

    def map_inputs(self, new: Callable[["Node"], "Node"]) -> Self:
        """This node with `new(input)` in place of each input."""
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Node):
                changes[name] = new(value)
            elif isinstance(value, tuple) and value and isinstance(value[0], Node):
                changes[name] = tuple(map(new, value))
        unchanged = all(value == getattr(self, name) for name, value in changes.items())
        return self if unchanged else replace(self, **changes)  # type: ignore[type-var]


@dataclass(eq=False, repr=False)
class Input(Node):
    """What a step is given: [last action, return-to-go, state]."""

    size: int

    def _width(self) -> int:
        return self.size


@dataclass(eq=False, repr=False)
class State(Node):
    """What the previous step's `StoreState` was given, or zeros at the first step."""

    size: int

    def _width(self) -> int:
        return self.size


@dataclass(eq=False, repr=False)
class StoreState(Node):
    source: Node


@dataclass(eq=False, repr=False)
class Slice(Node):
    source: Node
    offset: int
    size: int

    def _width(self) -> int:
        return self.size


@dataclass(eq=False, repr=False)
class Concat(Node):
    parts: tuple[Node, ...]

    def _width(self) -> int:
        return sum(part.width for part in self.parts)


@dataclass(eq=False, repr=False)
class Tokens(Node):
    """Each step adds these parts to the sequence, as one token each."""

    parts: tuple[Node, ...]


@dataclass(eq=False, repr=False)
class Pad(Node):
    """Where a window is not full yet, these tokens stand for each step that is missing."""

    source: Node
    padding: Floats  # [tokens a step, width]


@dataclass(eq=False, repr=False)
class Newest(Node):
    """The value at a step's last token."""

    source: Node


@dataclass(eq=False, repr=False)
class Linear(Node):
    """activation(source @ weight.T + bias), or residual + source @ weight.T + bias."""

    source: Node
    weight: Array  # [outputs, inputs], or [groups, outputs, inputs] for a grouped layer
    bias: Array  # [outputs], or [groups, outputs]
    activation: Activation = "identity"
    residual: Node | None = None
    full_precision: bool = False

    def _width(self) -> int:
        return self.bias.size


@dataclass(eq=False, repr=False)
class Conv(Node):
    """A linear map of each patch of an image. The result is in [row, column, channel] order."""

    source: Node
    weight: Array  # [channels, values in a patch]
    bias: Array
    patches: Patches
    activation: Activation = "identity"

    def _width(self) -> int:
        return len(self.patches.origins) * len(self.bias)


@dataclass(eq=False, repr=False)
class Norm(Node):
    source: Node
    eps: float
    gain: Array | None = None
    bias: Array | None = None


@dataclass(eq=False, repr=False)
class ScaleShift(Node):
    """source * scale + shift, with constants."""

    source: Node
    scale: Array  # [width]
    shift: Array  # [width]


@dataclass(eq=False, repr=False)
class Activate(Node):
    source: Node
    activation: Activation


@dataclass(eq=False, repr=False)
class Add(Node):
    residual: Node
    source: Node


@dataclass(eq=False, repr=False)
class AddPosition(Node):
    source: Node
    table: Floats
    index: PositionIndex


@dataclass(eq=False, repr=False)
class Gate(Node):
    """See `ops.Gate`, whose target is `residual` here."""

    gate: Node
    source: Node
    activation: GateActivation = "identity"
    residual: Node | None = None
    keep: Keep = "none"


@dataclass(eq=False, repr=False)
class Cache(Node):
    """The keys and values of every token in the window. Only `Attention` reads one."""

    keys: Node
    values: Node
    n_heads: int
    reaches: tuple[int, ...] | None = None  # see `CacheShape`


@dataclass(eq=False, repr=False)
class Attention(Node):
    """Causal attention without a scale, plus any `residual`: see `ops.Attend`."""

    queries: Node
    cache: Cache
    n_heads: int
    distance_keys: Floats | None = None
    distance_bias: Floats | None = None
    residual: Node | None = None
    slot_bias: Floats | None = None
    slot_scale: Floats | None = None


@dataclass(eq=False, repr=False)
class Elementwise(Node):
    """A binary step's right side is a constant, or the index of one of the `operands`."""

    source: Node
    steps: list[tuple[Function, Array | int | None]]
    operands: tuple[Node, ...] = ()


@dataclass(eq=False, repr=False)
class Reduce(Node):
    source: Node
    size: int
    function: Literal["sum", "max"]

    def _width(self) -> int:
        return self.size


@dataclass(eq=False, repr=False)
class Gather(Node):
    source: Node
    indices: Indices
    fill: Floats

    def _width(self) -> int:
        return len(self.indices)


@dataclass(eq=False, repr=False)
class Lookup(Node):
    source: Node
    table: Floats

    def _width(self) -> int:
        return self.table.shape[1]


@dataclass(eq=False, repr=False)
class Position(Node):
    """The index of each step or token that `rows` has a value for."""

    rows: Node
    index: PositionIndex

    def _width(self) -> int:
        return 1


@dataclass(eq=False, repr=False)
class Delay(Node):
    source: Node
    distance: int


@dataclass(eq=False, repr=False)
class Scan(Node):
    decay: Node
    source: Node


@dataclass(eq=False, repr=False)
class Graph(Node):
    """The last node, from which all the others are reached. `Program` explains its settings."""

    store: StoreState | None = field(default=None, kw_only=True)
    outputs: Node
    context: int
    window_steps: int
    sliding: bool
    n_action_tokens: int
    prefix: bool = False


def chunks(source: Node, count: int) -> list[Node]:
    size = source.width // count
    return [Slice(source, i * size, size) for i in range(count)]


def walk(*last: Node) -> list[Node]:
    """These nodes and all that they depend on, each after its inputs."""
    done: dict[Node, None] = {}
    stack = list(reversed(last))  # a deep model would pass Python's recursion limit
    while stack:
        if pending := [node for node in stack[-1].inputs if node not in done]:
            stack += reversed(pending)
        else:
            done[stack.pop()] = None
    return list(done)


Users = Mapping[Node, list[Node]]


def users_of(nodes: list[Node]) -> defaultdict[Node, list[Node]]:
    users = defaultdict[Node, list[Node]](list)
    for node in nodes:
        for source in node.inputs:
            users[source].append(node)
    return users


def rewrite(graph: Graph, rule: Callable[[Node, Users], Node | None]) -> Graph:
    """Replaces each node with what `rule` gives for it, if anything.

    A rule sees a node whose inputs are replaced already, and each node's users in the old graph.
    """
    nodes, new = walk(graph), dict[Node, Node]()
    users = users_of(nodes)
    for old in nodes:
        node = old.map_inputs(new.__getitem__)
        users[node] = users[old]
        new[old] = replacement = rule(node, users) or node
        if replacement is not node:
            users[replacement] = users[replacement] + users[old]
    result = new[graph]
    assert isinstance(result, Graph)
    return result
