"""The rows of a LeRobot dataset's episodes, from its Parquet files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from fastdt.data.arrays import Array, Parts
from fastdt.data.readers.frame_cells import Cells, Sheet
from fastdt.data.readers.frame_files import read_parquet
from fastdt.data.readers.lerobot_meta import Episode, Metadata
from fastdt.data.store import BLOCK_BYTES


class Rows(NamedTuple):
    """Some episodes, end to end."""

    episodes: list[Episode]
    numbers: Parts  # [steps, ...] by feature
    images: Any  # an Arrow table, with the columns NAME.bytes and NAME.path for each feature


def read_rows(
    meta: Metadata, episodes: Sequence[Episode], numeric: Sequence[str], images: Sequence[str]
) -> Iterator[Rows]:
    """Short files are joined first, because converting each would take longer than reading it."""
    tables, joined, n_bytes = [], [], 0
    columns = list(dict.fromkeys(["episode_index", *numeric, *images]))
    for name, group in itertools.groupby(episodes, lambda episode: episode.table):
        sheet = read_parquet(meta.file(name), columns)._replace(file=name)
        listed = list(group)
        indices = Cells([sheet]).labels("episode_index").astype(int)
        tables += [sheet.table[rows] for rows in _find_rows(indices, listed, name)]
        joined += listed
        n_bytes += sheet.table.get_total_buffer_size()
        if n_bytes > BLOCK_BYTES or listed[-1] is episodes[-1]:
            table = pyarrow.concat_tables(tables, promote_options="permissive")
            encoded = [f"{image}.{field}" for image in images for field in ("bytes", "path")]
            yield Rows(joined, _as_arrays(table, numeric, joined), table.select(encoded))
            tables, joined, n_bytes = [], [], 0


def _find_rows(indices: Array, episodes: list[Episode], file: str) -> list[slice]:
    """Where the episodes lie in their table. Neighbours share a slice."""
    firsts = np.flatnonzero(np.diff(indices, prepend=-1))
    sizes = np.diff(firsts, append=len(indices))
    runs = {
        number: run for number, *run in np.column_stack([indices[firsts], firsts, sizes]).tolist()
    }
    slices: list[slice] = []
    for number, length, *_ in episodes:
        start, size = runs.get(number, (0, 0))
        if not 0 < length == size:
            raise ValueError(
                f"the metadata gives episode {number} {length:,} steps, "
                f"but {file} has {size:,} consecutive rows of it"
            )
        end = start + size
        if slices and slices[-1].stop == start:
            start = slices.pop().start
        slices.append(slice(start, end))
    return slices


def _as_arrays(table: Any, names: Sequence[str], episodes: list[Episode]) -> Parts:
    where = f"episodes {episodes[0].number} to {episodes[-1].number}"
    cells, arrays = Cells([Sheet(table, range(len(table)), file=where)]), {}
    for name in names:
        values, missing = cells.numbers(name)
        if missing.any():
            step = int(missing.argmax())
            for episode in episodes:
                if step < episode.length:
                    raise ValueError(
                        f"{name} of episode {episode.number}: step {step} is empty or not finite"
                    )
                step -= episode.length
        arrays[name] = values if values.ndim > 1 else values[:, None]
    return arrays
