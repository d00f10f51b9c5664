"""Builds a graph from a trace, by going back from the values that are wanted.

`node_for` finds the node that gives a table of IDs [rows, width], with a row for each token.
Where a column is the same function in every row, the node is that function of the nodes for its
inputs. Where rows differ, each subclass has its own answer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fastdt.compiler import graph as g
from fastdt.compiler import ops
from fastdt.compiler.graph import Node
from fastdt.compiler.tracing.trace import (
    DONT_CARE,
    Affine,
    Argument,
    Attention,
    Embedding,
    Ids,
    LayerNorm,
    Opaque,
    Pointwise,
    Reduction,
    UnsupportedError,
    constant_ids,
    constant_values,
)
from fastdt.compiler.tracing.values import Values
from fastdt.spec import Activation

Ints = NDArray[np.integer]

UNSIZED = 2**24  # the width of a node that stands in for one whose width is not known yet
_MAX_NODES = 20_000
_MAX_COPIES = 4  # more runs of columns than this are gathered in one op
_COMMUTATIVE = "add", "multiply", "max", "min", "equal"


class Piece(NamedTuple):
    node: Node
    columns: Ints


def distinct_rows(table: Ints) -> tuple[Ints, Ints]:
    """The first row of each kind, in order, and each row's kind. Sorting by a hash is quickest."""
    multipliers = np.random.default_rng(0).integers(2**62, size=table.shape[1]) * 2 + 1
    _, firsts, kinds = np.unique(table @ multipliers, return_index=True, return_inverse=True)
    if (table[firsts[kinds]] != table).any():  # two different rows have one hash
        _, firsts, kinds = np.unique(table, return_index=True, return_inverse=True, axis=0)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[kinds]


def common_value(
    values: NDArray[Any], counted: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """For each column: whether all its counted rows hold one value, and the first one's."""
    first = np.take_along_axis(values, counted.argmax(0)[None], 0)
    return ((values == first) | ~counted).all(0), first[0]


class Nodes:
    """Makes each node once, so that whatever is asked for twice is computed once."""

    def __init__(self) -> None:
        self._made = dict[Hashable, Node]()

    def once(self, key: Hashable, make: Callable[[], Node]) -> Node:
        if key not in self._made:
            if len(self._made) > _MAX_NODES:
                raise UnsupportedError("its tokens do not all pass through the same layers")
            self._made[key] = make()
        return self._made[key]

    def __call__(self, kind: Callable[..., Node], *fields: Any) -> Node:
        return self.once(_hashable((kind, *fields)), lambda: kind(*fields))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


class Lowering(ABC):
    def __init__(self, values: Values, make: Nodes, start: Node) -> None:
        """`start` is the first node that has these rows."""
        self.values, self.make, self.start = values, make, start
        self._answers = dict[Hashable, Node]()
        # By ID: the node that already has the value (0: none), in which column and row.
        self._nodes: list[Any] = [None]
        self._node, self._column, self._row = np.zeros((3, len(values.function)), np.int32)

    @abstractmethod
    def _own_rows(self, ids: Ids) -> Ints:
        """The row in which each value is computed. A later row reads it through a delay."""

    @abstractmethod
    def _arguments(self, ids: Ids) -> Node:
        """For values of the call's arguments."""

    @abstractmethod
    def _differing(self, ids: Ids, kinds: Ints) -> Node:
        """For rows that are computed in different ways. `kinds` numbers each row's way."""

    @abstractmethod
    def _table(self, ids: Ids) -> Node:
        """For constants that differ from row to row."""

    def _attention(self, function: Attention, ids: Ids) -> Piece:
        raise UnsupportedError("it has attention within one token", self.values.line_of(ids))

    def _scan(self, ids: Ids) -> Node | None:
        return None

    def node_for(self, ids: Ids) -> Node:
        if (key := _hashable(ids)) not in self._answers:
            self._answers[key] = self._assemble(ids)
        return self._answers[key]

    def _assemble(self, all_ids: Ids) -> Node:
        firsts, copies = distinct_rows(all_ids.T)
        ids = all_ids[:, firsts]
        same, first = common_value(ids, ids != DONT_CARE)
        is_constant = same & (first <= DONT_CARE)
        # Where each column lies among the pieces, when those are put side by side.
        pieces, places = dict[Node, int](), np.full(len(firsts), -1)
        varying = np.flatnonzero(~is_constant)
        for columns, piece in self._pieces(ids[:, varying]):
            offset = pieces.setdefault(piece.node, sum(node.width for node in pieces))
            places[varying[columns]] = offset + piece.columns
        return self.arrange(list(pieces), places[copies], constant_values(first)[copies])

    def arrange(self, nodes: list[Node], places: Ints, fill: ops.Floats) -> Node:
        """Columns of these nodes, or `fill` where a place is -1."""
        offsets = np.cumsum([0, *(node.width for node in nodes)])
        runs = np.split(
            places, np.flatnonzero((np.diff(places) != 1) | np.isin(places[1:], offsets)) + 1
        )
        if places.min() >= 0 and len(runs) <= _MAX_COPIES:
            owners = np.searchsorted(offsets, [run[0] for run in runs], "right") - 1
            parts = (
                self._slice(nodes[i], run[0] - offsets[i], len(run))
                for i, run in zip(owners, runs, strict=True)
            )
            return self._concat(tuple(parts))
        source = self._concat(tuple(nodes)) if nodes else self._slice(self.start, 0, 1)
        return self.make(g.Gather, source, places.astype(np.int32), fill)

    def _slice(self, node: Node, offset: int, size: int) -> Node:
        return node if size == node.width else self.make(g.Slice, node, int(offset), size)

    def _concat(self, parts: tuple[Node, ...]) -> Node:
        return parts[0] if len(parts) == 1 else self.make(g.Concat, parts)

    def _pieces(self, ids: Ids) -> list[tuple[Ints, Piece]]:
        """Groups the columns that are computed alike, and lowers each group.

        It takes the first of these that fits: a delay of earlier rows, rows mixed with constants,
        an error if it reads a later row, a node that exists, a scan, one function, or else rows
        that differ.
        """
        if ids.size == 0:
            return []
        numbered, index = ids > DONT_CARE, ids.clip(0)
        rows = np.arange(len(ids))[:, None]
        own_rows = np.where(numbered, self._own_rows(index), rows)
        nodes = np.where(self._row[index] == own_rows, self._node[index], 0)
        same_node, node = common_value(nodes, numbered)
        known = same_node & (node > 0) & common_value(self._column[index], numbered)[0]
        # What gives each value: a node that exists, as a negative number, or else a function.
        source = np.where(known, -nodes, self.values.function[index])
        column = np.where(known, self._column[index], self.values.column[index])
        # One integer holds that and the delay in rows. Delays lie within ±n_rows, which leaves
        # 2 * n_rows to mark a constant, and the next number to mark a value that does not matter.
        signature = np.where(
            numbered, source * (4 * len(ids)) + rows - own_rows, 2 * len(ids) + (ids == DONT_CARE)
        )
        same_signature, _ = common_value(signature, numbered)
        same_column, columns = common_value(column, numbered)
        is_uniform = same_signature & same_column

        pieces = list[tuple[Ints, Piece]]()
        firsts, groups = distinct_rows(np.vstack([signature, is_uniform]).T)
        for group, first in enumerate(firsts):
            members = np.flatnonzero(groups == group)
            part, has_value = ids[:, members], numbered[:, first]
            delay = int((rows - own_rows)[has_value.argmax(), first])
            constants = (part != DONT_CARE) & ~has_value[:, None]
            if (
                is_uniform[first]
                and delay > 0
                and not part[constants].any()
                and not constants[delay:].any()
            ):
                earlier = np.vstack([part[delay:], np.full_like(part[:delay], DONT_CARE)])
                piece = _whole(self.make(g.Delay, self.node_for(earlier), delay))
            elif constants.any():
                piece = _whole(self._with_constants(part))
            elif is_uniform[first] and delay < 0:
                raise UnsupportedError("a token reads a later one", self.values.line_of(part))
            elif is_uniform[first] and known[first]:
                piece = Piece(self._nodes[node[first]], columns[members])
            elif scan := self._scan(part):
                piece = _whole(scan)
            elif is_uniform[first]:
                piece = self._apply(part, columns[members])
            else:
                signatures = np.hstack(
                    [signature[:, members], np.where(has_value[:, None], column[:, members], 0)]
                )
                piece = _whole(self._differing(part, distinct_rows(signatures)[1]))
            if not known[first]:
                self._remember(part, piece, own_rows[:, members] == rows)
            pieces.append((members, piece))
        return pieces

    def _remember(self, ids: Ids, piece: Piece, is_own_row: NDArray[np.bool_]) -> None:
        if piece.node not in self._nodes:
            self._nodes.append(piece.node)
        rows, columns = np.nonzero((ids > DONT_CARE) & is_own_row)
        index = ids[rows, columns]
        self._node[index] = self._nodes.index(piece.node)
        self._row[index], self._column[index] = rows, piece.columns[columns]

    def _with_constants(self, ids: Ids) -> Node:
        """Some rows hold only constants, as those of a prompt or of padding do."""
        if not (numbered := ids > DONT_CARE).any():
            return self._table(ids)
        others = self.only_in(self.node_for(np.where(numbered, ids, DONT_CARE)), numbered[:, 0])
        constants = np.where(ids < 0, ids, 0)
        return self.make(g.Add, others, self.node_for(constants)) if constants.any() else others

    def only_in(self, node: Node, rows: NDArray[np.bool_]) -> Node:
        """Zero in the other rows."""
        mask = self._table(constant_ids(rows)[:, None])
        return self.make(g.Elementwise, node, [("keep_where", 0)], (mask,))

    def _apply(self, ids: Ids, columns: Ints) -> Piece:
        """Each column is the same output of one function in every row."""
        values, has_value = self.values, ids[:, 0] != DONT_CARE
        function = values.functions[values.function[ids.max()]]
        match function:
            case Argument():
                return _whole(self._arguments(ids))
            case Attention():
                return self._attention(function, ids)
            case Opaque(reason):
                raise UnsupportedError(reason, values.line_of(ids))
        assert function is not None
        # A token may have several of the function's rows, as it does of a norm for each head.
        rows = values.row[ids[has_value]]
        firsts, which = distinct_rows(rows.T)
        inputs = np.full((len(ids), len(firsts), values.inputs[function].shape[1]), DONT_CARE)
        inputs[has_value] = values.inputs[function][rows[:, firsts]]
        side_by_side = inputs.reshape(len(ids), -1)
        match function:
            case Pointwise(name):
                return _whole(self._pointwise(name, *np.moveaxis(inputs, -1, 0)))
            case Reduction(name):
                return _whole(self.make(g.Reduce, self.node_for(side_by_side), len(firsts), name))
            case Affine():
                return self._affine(function, side_by_side, which, columns)
            case LayerNorm(eps, gain, bias):
                norms = (
                    self.make(g.Norm, self.node_for(row), eps) for row in inputs.swapaxes(0, 1)
                )
                parts = tuple(self.make(g.ScaleShift, norm, gain, bias) for norm in norms)
            case Embedding(table):
                indices = map(self.node_for, inputs.swapaxes(0, 1))
                parts = tuple(
                    self.make.once((function, x), partial(g.Lookup, x, table)) for x in indices
                )
        return Piece(self._concat(parts), which * parts[0].width + columns)

    def _affine(self, function: Affine, inputs: Ids, which: Ints, columns: Ints) -> Piece:
        """`which` of the token's rows gives each column."""
        source, (weight, bias, patches) = self.node_for(inputs), vars(function).values()
        n_rows = int(which.max()) + 1
        if n_rows == 1 and patches is None:  # only the outputs that are wanted, in their order
            key = function, source, columns.tobytes()
            return _whole(
                self.make.once(key, lambda: g.Linear(source, weight[columns], bias[columns]))
            )
        zero = np.zeros(1, np.int32)
        origins, runs, run_length = patches or (zero, zero, weight.shape[1])
        all_origins = np.add.outer(np.arange(n_rows) * (source.width // n_rows), origins)
        layout = ops.Patches(all_origins.ravel().astype(np.int32), runs, run_length)
        node = self.make.once((function, source), lambda: g.Conv(source, weight, bias, layout))
        return Piece(node, which * len(origins) * len(bias) + columns)

    def _pointwise(self, name: ops.Function, left: Ids, right: Ids | None = None) -> Node:
        if right is None:
            if name in get_args(Activation):
                return self.make(g.Activate, self.node_for(left), name)
            return self.make(g.Elementwise, self.node_for(left), [(name, None)])
        if name in _COMMUTATIVE and _simplicity(left) > _simplicity(right):
            left, right = right, left
        source, simplicity = self.node_for(left), _simplicity(right)
        if simplicity == 2:
            constant = constant_values(common_value(right, right != DONT_CARE)[1])
            ones = np.ones_like(constant)
            # These can join a neighbouring matrix, where a raw input's shift would lose precision.
            if name == "multiply" and np.isfinite(constant).all():
                return self.make(g.ScaleShift, source, constant, 0 * ones)
            if (
                name == "add"
                and np.isfinite(constant).all()
                and isinstance(source, g.Linear | g.ScaleShift)
            ):
                return self.make(g.ScaleShift, source, ones, constant)
            return self.make(g.Elementwise, source, [(name, constant)])
        other = self.node_for(right[:, :1] if simplicity == 1 else right)
        if name != "add" or other.width < source.width:
            return self.make(g.Elementwise, source, [(name, 0)], (other,))
        # `fuse_epilogues` fuses a sum only into its second operand, so a product goes there.
        products = g.Linear, g.Attention
        swap = isinstance(source, products) and not isinstance(other, products)
        return self.make(g.Add, other, source) if swap else self.make(g.Add, source, other)


def _simplicity(ids: Ids) -> int:
    """2 for a constant, 1 for one value in each row, and else 0. The simpler goes on the right."""
    if ids.max() <= DONT_CARE and common_value(ids, ids != DONT_CARE)[0].all():
        return 2
    return int((ids == ids[:, :1]).all())


def _whole(node: Node) -> Piece:
    return Piece(node, np.arange(node.width))
