"""Tells the layouts of HDF5 files apart, and reads d3rlpy's."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from fastdt._util import pickles
from fastdt.data.readers import robomimic, tianshou
from fastdt.data.readers.flat import read_table
from fastdt.data.readers.hdf5_arrays import Group, open_node, read
from fastdt.data.readers.hdf5_groups import find_groups, has_steps
from fastdt.data.readers.tables import Dataset, ReadOptions, read_episodes


@contextmanager
def open_dataset(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    with h5py.File(path, "r") as file:
        yield _read(file, options)


def _read(file: h5py.File, options: ReadOptions) -> Dataset:
    if robomimic.recognises(file):
        return robomimic.read_demos(file, options)
    options.refuse("an HDF5 file of arrays")
    if "num_episodes" in file and "columns" in file:
        return _read_d3rlpy_episodes(file, options)
    if tianshou.recognises({*file, *file.attrs}):
        numbers = {name: read(file.id, name) for name in tianshou.RING_FIELDS if name in file}
        return tianshou.read({**file.attrs, **numbers, "_meta": _Batch(file["_meta"])}, options)
    if not has_steps(file, options.rename) and (groups := find_groups(file, options)).steps:
        is_minari = "episode_0/terminations" in file
        return groups.dataset(groups.tables(), options, is_one_episode=is_minari)
    discrete = bool(file["discrete_action"][()]) if "discrete_action" in file else None
    return read_table(Group(file), options)._replace(discrete=discrete)


class _Batch(Group):
    """Tianshou stores an array of objects, such as text, as the bytes of its pickle."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._group[name], h5py.Group):
            return _Batch(self._group[name])
        if self._group[name].attrs.get("__data_type__") == "pickled_ndarray":
            return pickles.load(io.BytesIO(read(self._group.id, name)), as_attributes=True)
        return super().__getitem__(name)


def _read_d3rlpy_episodes(file: h5py.File, options: ReadOptions) -> Dataset:
    names = set(file)

    def read_column(name: str) -> Any:
        if name in names:
            return read(file.id, name)
        entries = itertools.takewhile(lambda i: f"{name}_{i}" in names, itertools.count())
        if not (parts := {str(i): read(file.id, f"{name}_{i}") for i in entries}):
            raise ValueError(f"{name} is missing")
        return parts  # a tuple observation

    numbers = range(int(file["num_episodes"][()]))
    columns = ("observations", "actions", "rewards", "terminated")
    tables = ((n, {name: read_column(f"{name}_{n}") for name in columns}) for n in numbers)
    steps = sum(open_node(file.id, f"rewards_{n}").shape[0] for n in numbers)
    return Dataset(steps, read_episodes(tables, options), split_by="one entry an episode")
