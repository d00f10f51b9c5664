"""The arrays of an HDF5 file: large ones a few rows at a time, and short ones whole."""

import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array
from fastdt.data.readers.rows import LazyRows
from fastdt.data.store import BLOCK_BYTES


class Group(Mapping[str, Any]):
    """Opens a member only when it is asked for."""

    def __init__(self, group: h5py.Group) -> None:
        self._group = group

    def __getitem__(self, name: str) -> Any:
        return _lazy(self._group, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)


class _ChunkedRows(LazyRows):
    """Reads to the end of a chunk and keeps the rest, so that each chunk is decompressed once."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._name = dataset, dataset.name
        self.shape, self.nbytes = dataset.shape, dataset.nbytes
        self._chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        self._kept, self._kept_start = np.empty((0, *self.shape[1:]), dataset.dtype), 0

    def __getitem__(self, rows: Any) -> Array:
        """A slice, rows at an array of indices, or with `()` a single value."""
        if isinstance(rows, slice):
            return self._range(*rows.indices(len(self))[:2])
        if isinstance(rows, np.ndarray):
            return self._range(int(rows.min()), int(rows.max()) + 1)[rows - rows.min()]
        return self._dataset[rows]

    def _range(self, start: int, stop: int) -> Array:
        kept = (
            self._kept[start - self._kept_start :] if start >= self._kept_start else self._kept[:0]
        )
        if len(kept) < stop - start:
            end = min(stop + -stop % self._chunk_rows, len(self))
            check_fits_in_memory(self._name, self.nbytes // len(self) * (end - start))
            rows, done = np.zeros((end - start, *self.shape[1:]), self._dataset.dtype), len(kept)
            rows[:done] = kept
            self._kept = kept = rows  # frees the old rows before HDF5 takes its own memory
            self._dataset.read_direct(rows, np.s_[start + done : end], np.s_[done:])
        self._kept, self._kept_start = kept, start
        return kept[: stop - start]


class _MappedRows(LazyRows):
    """Rows that lie in the file as they would in memory, and so need no copy."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.shape, self.nbytes = dataset.shape, dataset.nbytes
        with Path(dataset.file.filename).open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        values = np.frombuffer(self._mapping, dataset.dtype, dataset.size, dataset.id.get_offset())
        self._rows = values.reshape(self.shape)

    def __getitem__(self, rows: Any) -> Array:
        self._mapping.madvise(mmap.MADV_DONTNEED)  # release the pages of earlier blocks
        return self._rows[rows]


def _lazy(parent: h5py.Group, name: str) -> Any:
    node = parent[name]
    if isinstance(node, h5py.Group):
        return Group(node)
    if node.shape is None:  # an empty array, which has no shape
        return None
    if node.chunks:
        # Room for one chunk: with less, HDF5 reads it value by value, and more is never used.
        shape, dtype, cache = node.shape, node.dtype, math.prod(node.chunks) * node.dtype.itemsize
        del node  # HDF5 cannot resize the cache of an open array
        return _ChunkedRows(parent.require_dataset(name, shape, dtype, rdcc_nbytes=cache))
    is_plain = (
        node.id.get_storage_size() == node.nbytes > BLOCK_BYTES
        and node.id.get_offset() is not None
        and node.id.get_type() == h5py.h5t.py_create(node.dtype)
        and node.dtype.kind in "iuf"
    )
    return _MappedRows(node) if is_plain else _ChunkedRows(node)


# The rest uses h5py's low-level interface, because its objects cost more than a short array.


def open_node(parent: h5py.h5g.GroupID, name: str) -> Any:
    try:
        return h5py.h5o.open(parent, name.encode())
    except KeyError:
        raise ValueError(f"{name} is missing") from None


def members(node: Any) -> list[str]:
    """Empty unless the node is a group."""
    names: list[bytes] = []
    if isinstance(node, h5py.h5g.GroupID):
        node.links.iterate(names.append)
    return [name.decode() for name in names]


def read(parent: h5py.h5g.GroupID, name: str) -> Any:
    """An array, or a group as a dict. An attribute stands in for a member that is absent."""
    try:
        node = open_node(parent, name)
    except ValueError:
        if not h5py.h5a.exists(parent, name.encode()):
            raise
        return h5py.Group(parent).attrs[name]
    if isinstance(node, h5py.h5g.GroupID):  # Minari names a tuple's entries _index_N
        return {key.removeprefix("_index_"): read(node, key) for key in members(node)}
    shape, dtype = node.shape, node.dtype
    check_fits_in_memory(name, math.prod(shape) * dtype.itemsize)
    array = np.zeros(shape, dtype)
    node.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array


def read_last_row(parent: h5py.h5g.GroupID, name: str) -> Any:
    """Like `read`, but every row of an array is a view of its last."""
    node = open_node(parent, name)
    if isinstance(node, h5py.h5g.GroupID):
        return {key: read_last_row(node, key) for key in members(node)}
    rows, dtype = node.get_space(), node.dtype
    shape = rows.shape
    check_fits_in_memory(name, math.prod(shape) * dtype.itemsize)
    last = np.zeros((1, *shape[1:]), dtype)
    rows.select_hyperslab((max(shape[0] - 1, 0), *[0] * len(shape[1:])), last.shape)
    node.read(h5py.h5s.create_simple(last.shape), rows, last)
    return np.broadcast_to(last, shape)
