"""Arrays whose rows are read only when they are needed."""

from abc import ABC, abstractmethod
from typing import Any

from fastdt.data.arrays import Array, Parts, as_array
from fastdt.spec import Shape


class LazyRows(ABC):
    """An array in a file, of which only the rows asked for are read."""

    shape: Shape
    nbytes: int

    @abstractmethod
    def __getitem__(self, rows: Any) -> Array: ...

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[: len(self)] if self.shape else self[()]


class _ReorderedRows(LazyRows):
    """An `order` of [steps, depth] gives each step a stack of rows."""

    def __init__(self, rows: Any, order: Array) -> None:
        self._rows, self._order = rows, order
        self.shape = (*order.shape, *rows.shape[1:])
        self.nbytes = rows.nbytes // len(rows) * order.size

    def __getitem__(self, rows: Any) -> Array:
        order = self._order[rows]
        if order.ndim == 1 and len(order) and (order[1:] - order[:-1] == 1).all():
            return self._rows[int(order[0]) : int(order[-1]) + 1]  # which copies nothing
        return self._rows[order]


def reordered(rows: Any, order: Array | None) -> Any:
    return rows if order is None else _ReorderedRows(rows, order)


def reordered_parts(parts: Parts, order: Array | None) -> Parts:
    return {key: reordered(part, order) for key, part in parts.items()}


def as_rows(name: str, value: Any) -> Any:
    return value if isinstance(value, LazyRows) else as_array(name, value)
