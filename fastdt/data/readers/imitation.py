"""The imitation library's .npz files, in which `indices` says where episodes begin."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastdt.data.arrays import as_array, as_flags
from fastdt.data.readers.flat import open_table, read_split
from fastdt.data.readers.splitting import Split
from fastdt.data.readers.tables import Dataset, ReadOptions


def recognises(data: Mapping[str, Any], options: ReadOptions) -> bool:
    if not {"obs", "acts", "indices", "terminal"} <= data.keys() - options.rename.keys():
        return False
    # A flat table that happens to have these names has a row a step in both.
    return np.size(data["terminal"]) == np.size(data["indices"]) + 1


def read(data: Mapping[str, Any], options: ReadOptions) -> Dataset:
    starts = as_array("indices", data["indices"]).ravel()  # of all episodes but the first
    options = options._replace(rename={"indices": None, "terminal": None, **options.rename})
    table = open_table(data, options)
    ends = np.append(starts, table.steps)
    if (starts.size and starts.dtype.kind not in "iu") or (np.diff(ends, prepend=0) < 1).any():
        raise ValueError(f"indices must be whole numbers that rise from 1 to {table.steps - 1}")
    terminated = as_flags("terminal", data["terminal"])
    return read_split(table, Split(None, ends.astype(int), terminated, "indices"), options)
