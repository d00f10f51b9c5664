"""A flat table's arrays, with their shapes checked. Large ones stay in their file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array, Parts, as_column, as_parts, check_rows, count_rows, part_name
from fastdt.data.readers.names import IDS
from fastdt.data.readers.rows import as_rows
from fastdt.data.readers.tables import counted_role


class FlatTable:
    """`names` and `columns` give the name and the array of each role that `source` fills."""

    def __init__(
        self, source: Mapping[str, Any], names: dict[str, str], columns: dict[str, Any]
    ) -> None:
        self.source, self.names, self._columns = source, names, columns
        self._counted = names[role := counted_role(names)]
        columns[role] = as_rows(self._counted, columns[role])
        self.steps = count_rows(self._counted, columns[role])
        if self.steps == 0:
            raise ValueError("it holds no steps")
        check_fits_in_memory(f"its {self.steps:,} steps", 16 * self.steps)
        self.actions = self._column("actions")
        # The rewards or the success flag, if there is either.
        self.outcomes = {role: self._column(role) for role in names.keys() & {"rewards", "success"}}
        self.observations = as_parts(names["observations"], columns["observations"], as_rows)
        self.n_finals = self._count_observations() - self.steps  # rows beyond one for each step
        self.next_observations = self._next_observations()

    def flag_column(self, role: str) -> Array:
        """One number for each row. `episode_ends` may instead be the running total of lengths."""
        name = self.names[role]
        if role == "episode_ends":
            rows = as_rows(name, self._columns[role])
            if len(rows.shape) == 1 and 0 < len(rows) < self.steps:
                ends = np.asarray(rows)
                is_whole = ends.dtype.kind in "iu" and ends[0] > 0 and ends[-1] == self.steps
                if is_whole and (ends[1:] > ends[:-1]).all():
                    return np.isin(np.arange(1, self.steps + 1), ends)
        return as_column(name, self._column(role))

    def ids(self) -> dict[str, Array]:
        """The id columns. An array of such a name without a value for each row is ignored."""
        ids = {}
        for role in IDS:
            if role in self.names and not isinstance(self._columns[role], Mapping):
                rows = as_rows(self.names[role], self._columns[role])
                if rows.shape in ((self.steps,), (self.steps, 1)):
                    ids[role] = np.asarray(rows).ravel()
        return ids

    def _column(self, role: str) -> Any:
        rows = as_rows(self.names[role], self._columns[role])
        check_rows(self.names[role], rows, self.steps, self._counted)
        return rows

    def _count_observations(self) -> int:
        name = self.names["observations"]
        first_key, first = next(iter(self.observations.items()))
        rows = count_rows(part_name(name, first_key), first)
        for key, part in self.observations.items():
            check_rows(part_name(name, key), part, rows, part_name(name, first_key))
        check_rows(name, first, max(rows, self.steps), self._counted)
        return rows

    def _next_observations(self) -> Parts | None:
        if "next_observations" not in self.names or self.n_finals:
            return None
        name, other = self.names["next_observations"], self.names["observations"]
        parts = as_parts(name, self._columns["next_observations"], as_rows)
        if parts.keys() != self.observations.keys():
            raise ValueError(f"{name} does not have the keys of {other}")
        for key, part in parts.items():
            if part.shape != self.observations[key].shape:
                raise ValueError(
                    f"{part_name(name, key)} has shape {part.shape}, "
                    f"but {part_name(other, key)} {self.observations[key].shape}"
                )
        return parts
