"""HDF5 files: D4RL's and d3rlpy 1's flat arrays, and the episodes of d3rlpy 2 and Minari."""

import itertools
import math
import mmap
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array
from fastdt.data.environment import Environment
from fastdt.data.readers.flat import read_table
from fastdt.data.readers.names import Rename, role_of, suggests_flag
from fastdt.data.readers.rows import LazyRows
from fastdt.data.readers.tables import (
    Dataset,
    ReadOptions,
    all_have_rewards,
    counted_role,
    find_roles,
    has_rewards,
    read_episodes,
)
from fastdt.data.store import BLOCK_BYTES


@contextmanager
def open_dataset(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    rename = options.rename
    with h5py.File(path, "r") as file:
        if "num_episodes" in file and "columns" in file:
            yield _read_d3rlpy_episodes(file, options)
        elif isinstance(demos := file.get("data"), h5py.Group) and "demo_0" in demos:
            # robomimic's `states` are the simulator's, and its `dones` may mean success.
            rename = {"states": None, **rename} if "obs" in demos["demo_0"] else rename
            options = options._replace(rename=rename)
            yield episode_groups(demos, options).dataset(options, is_one_episode=True)
        elif not _has_steps(file, rename) and (groups := episode_groups(file, options)).steps:
            yield groups.dataset(options, is_one_episode="episode_0/terminations" in file)  # Minari
        else:
            discrete = bool(file["discrete_action"][()]) if "discrete_action" in file else None
            yield read_table(_Group(file), options)._replace(discrete=discrete)


def _has_steps(names: Iterable[str], rename: Rename) -> bool:
    return any(role_of(rename.get(name, name)) in ("actions", "rewards") for name in names)


class _Group(Mapping[str, Any]):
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
        return _Group(node)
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


class EpisodeGroups(NamedTuple):
    steps: int
    tables: Iterator[tuple[int, dict[str, Any]]]  # each group's number and arrays
    has_rewards: bool

    def dataset(self, options: ReadOptions, is_one_episode: bool) -> Dataset:
        return Dataset(
            self.steps,
            read_episodes(self.tables, options, is_one_episode),
            environment=Environment(has_rewards=self.has_rewards),
            split_by="one group an episode",
        )


def episode_groups(file: h5py.Group, options: ReadOptions) -> EpisodeGroups:
    """The groups such as `episode_N`."""
    steps, used, rewarded, rename = 0, {}, {}, options.rename
    for name in sorted(file, key=_natural_order):
        node = h5py.h5o.open(file.id, name.encode())
        members = set(map(bytes.decode, node)) if isinstance(node, h5py.h5g.GroupID) else set()
        if _has_steps(members, rename):
            if not re.search(r"\d", name):
                raise ValueError(
                    f"its group {name!r} has no number, so it may be no episode. "
                    f"To read it as a dataset, load h5py.File(path)[{name!r}]"
                )
            names = find_roles(members, options, where := f" of {name}")
            steps += (length := _count_rows(file, f"{name}/{names[counted_role(names)]}"))
            group = _Group(h5py.Group(node))
            rewarded[name] = has_rewards(group, names, rename, length, where)
            flags = (m for m in members if m not in rename and suggests_flag(m))
            used[name] = {*names.values(), *flags}

    def read_group(index: int, name: str) -> tuple[int, dict[str, Any]]:
        group, numbers = h5py.h5g.open(file.id, name.encode()), re.findall(r"\d+", name)
        number = int(numbers[0]) if len(numbers) == 1 else index
        return number, {array: _read(group, array) for array in used[name]}

    tables = itertools.starmap(read_group, enumerate(used))
    return EpisodeGroups(steps, tables, all_have_rewards(rewarded))


def _natural_order(name: str) -> list[int | str]:
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


def _count_rows(file: h5py.Group, name: str) -> int:
    return _open(file.id, name).shape[0]


def _open(parent: h5py.h5g.GroupID, name: str) -> Any:
    try:
        return h5py.h5o.open(parent, name.encode())
    except KeyError:
        raise ValueError(f"{name} is missing") from None


def _read(parent: h5py.h5g.GroupID, name: str) -> Array | dict[str, Any]:
    """Uses h5py's low-level interface, because its objects cost more than a short array."""
    node = _open(parent, name)
    if isinstance(node, h5py.h5g.GroupID):  # Minari names a tuple's entries _index_N
        return {key.removeprefix("_index_"): _read(node, key) for key in map(bytes.decode, node)}
    shape, dtype = node.shape, node.dtype
    check_fits_in_memory(name, math.prod(shape) * dtype.itemsize)
    array = np.zeros(shape, dtype)
    node.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array


def _read_d3rlpy_episodes(file: h5py.File, options: ReadOptions) -> Dataset:
    names = set(file)

    def read_column(name: str) -> Any:
        if name in names:
            return _read(file.id, name)
        entries = itertools.takewhile(lambda i: f"{name}_{i}" in names, itertools.count())
        if not (parts := {str(i): _read(file.id, f"{name}_{i}") for i in entries}):
            raise ValueError(f"{name} is missing")
        return parts  # a tuple observation

    numbers = range(int(file["num_episodes"][()]))
    columns = ("observations", "actions", "rewards", "terminated")
    tables = ((n, {name: read_column(f"{name}_{n}") for name in columns}) for n in numbers)
    steps = sum(_count_rows(file, f"rewards_{n}") for n in numbers)
    return Dataset(steps, read_episodes(tables, options), split_by="one entry an episode")
