"""NumPy's .npz archives. Arrays are read when asked for, and object arrays without running code."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from fastdt._util import pickles
from fastdt._util.memory import check_fits_in_memory
from fastdt.spec import Shape


def read_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    """A .npy file's shape, whether it is in Fortran order, and its type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def read_npy(name: str, file: IO[bytes]) -> Any:
    shape, _, dtype = read_header(file)
    check_fits_in_memory(name, math.prod(shape) * dtype.itemsize)
    if dtype.hasobject:
        return pickles.load(file)[()]  # unwraps a dict that np.savez was given
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


class NpzTable(Mapping[str, Any]):
    """The members under a prefix. Names such as `observations/position` make a nested dict."""

    def __init__(self, archive: zipfile.ZipFile, prefix: str = "") -> None:
        self._archive, self._prefix = archive, prefix
        members = (n for n in archive.namelist() if n.startswith(prefix) and n.endswith(".npy"))
        self._names = {member[len(prefix) : -4].split("/")[0] for member in members}

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        member = f"{self._prefix}{name}.npy"
        if member not in self._archive.namelist():
            return NpzTable(self._archive, f"{self._prefix}{name}/")
        with self._archive.open(member) as file:
            return read_npy(name, file)

    def is_cheap(self, name: str) -> bool:
        """Whether this is a nested table, or has at most one number for each row."""
        if (member := f"{self._prefix}{name}.npy") not in self._archive.namelist():
            return True
        with self._archive.open(member) as file:
            shape, _, dtype = read_header(file)
        return math.prod(shape[1:]) == 1 and not dtype.hasobject

    def __contains__(self, name: object) -> bool:  # Mapping's would read the array
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
