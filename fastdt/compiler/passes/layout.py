"""Gives each node its columns in its stage's matrix, as register allocation would.

Columns are used again once their value has been read for the last time, which keeps a row small
enough for the CPU's caches.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from fastdt.compiler import graph as g
from fastdt.compiler.graph import Node
from fastdt.compiler.ops import Columns
from fastdt.compiler.passes.stages import StageIndex

_ALIGNMENT = 16  # floats in a cache line
VIEWS = g.Slice, g.Newest, g.Pad  # these compute nothing, and lie in their source's columns
_NO_COLUMNS = g.Cache, g.StoreState, g.Graph  # their results are not in the matrix


def updated_input(node: Node) -> Node | None:
    """The input that the node's op expects to find in its target, and overwrites."""
    if isinstance(node, g.Activate | g.AddPosition):
        return node.source
    return getattr(node, "residual", None)


class _Part(NamedTuple):
    """Some of the values that a node computed."""

    owner: Node
    columns: Columns


@dataclass(eq=False)
class _Block:
    """Columns that are in use from the node at index `first` to that at `last`."""

    width: int
    first: int
    last: int
    offset: int = 0


class Layout:
    """The encode stage has a matrix of its own. The other three number their columns alike."""

    def __init__(self, stages: dict[Node, StageIndex]) -> None:
        self.order = sorted(stages, key=stages.__getitem__)  # in which the nodes are computed
        self._starts = [sum(each < stage for each in stages.values()) for stage in StageIndex]
        self._parts = dict[Node, _Part]()
        self._reads = defaultdict[Node, list[tuple[int, Columns]]](list)  # by owner, with indices
        for index, node in enumerate(self.order):
            self._note_reads(index, node)

        self._homes = dict[Node, tuple[_Block, int]]()  # each owner's block, and its offset there
        for index, node in enumerate(self.order):
            if not isinstance(node, VIEWS + _NO_COLUMNS):
                self._choose_home(index, node)
        blocks = list(dict.fromkeys(block for block, _ in self._homes.values()))
        self._encode = [block for block in blocks if block.first < self._starts[StageIndex.TOKEN]]
        self._others = blocks[len(self._encode) :]
        self._place(self._encode, handovers=[])
        self._place(self._others, handovers=self._starts[StageIndex.WINDOW :])

    def __getitem__(self, node: Node) -> Columns:
        return self._columns_of(*self._parts[node])

    def width(self, stage: StageIndex) -> int:
        blocks = self._encode if stage == StageIndex.ENCODE else self._others
        end = len(self.order) if stage == StageIndex.FINAL else self._starts[StageIndex.FINAL]
        return max(block.offset + block.width for block in blocks if block.first < end)

    def n_handed_to(self, stage: StageIndex) -> int:
        """How many leading columns are live on entry to this stage."""
        start = self._starts[stage]
        return max(
            self._columns_of(owner, columns).end
            for owner in self.order[self._starts[StageIndex.TOKEN] : start]
            for index, columns in self._reads[owner]
            if index >= start
        )

    def _columns_of(self, owner: Node, columns: Columns) -> Columns:
        block, offset = self._homes[owner]
        return Columns(block.offset + offset + columns.offset, columns.width)

    def _note_reads(self, index: int, node: Node) -> None:
        if isinstance(node, VIEWS):
            owner, columns = self._parts[node.source]
            offset = columns.offset + (node.offset if isinstance(node, g.Slice) else 0)
            self._parts[node] = _Part(owner, Columns(offset, node.width))
            return
        self._parts[node] = _Part(node, Columns(0, node.width))
        for source in node.inputs:
            if not isinstance(source, _NO_COLUMNS):
                owner, columns = self._parts[source]
                self._reads[owner].append((index, columns))

    def _choose_home(self, index: int, node: Node) -> None:
        """A node overwrites its input if it can work in place, and is that input's last reader."""
        home = _Block(-(-node.width // _ALIGNMENT) * _ALIGNMENT, index, index), 0
        source = node.source if isinstance(node, g.Norm | g.Elementwise) else updated_input(node)
        if source:
            owner, columns = self._parts[source]
            readers = [i for i, read in self._reads[owner] if i >= index and read.overlaps(columns)]
            if readers == [index]:
                block, offset = self._homes[owner]
                home = block, offset + columns.offset
        self._homes[node] = block, _ = home
        block.last = max([block.last, *(i for i, _ in self._reads[node])])

    @staticmethod
    def _place(blocks: list[_Block], handovers: list[int]) -> None:
        """Gives each block the lowest offset that is free for its whole life.

        The first block is the stage's input, which must be at 0. Those that a later stage reads
        come next, since a stage hands over its leading columns.
        """
        leading = [
            b for b in blocks if b is blocks[0] or any(b.first < i <= b.last for i in handovers)
        ]
        placed = list[_Block]()
        for block in dict.fromkeys(leading + blocks):
            if block not in leading:  # these come in order, so a block that has ended stays ended
                placed = [other for other in placed if other.last >= block.first]
            for other in sorted(placed, key=lambda other: other.offset):
                alive = other.first <= block.last and block.first <= other.last
                if alive and other.offset < block.offset + block.width:
                    block.offset = max(block.offset, other.offset + other.width)
            placed.append(block)
