"""Recognising other projects' dataset files by their content, and opening them as episodes."""

import mmap
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from fastdt._util import pickles
from fastdt._util.extras import require
from fastdt.data.arrays import holds_objects
from fastdt.data.readers import (
    dqn_replay,
    frames,
    imitation,
    lerobot,
    minari,
    npz,
    ros,
    tensors,
    tianshou,
)
from fastdt.data.readers.downloads import first_bytes
from fastdt.data.readers.flat import read_table
from fastdt.data.readers.tables import Dataset, ReadOptions, read_episode_list

_ZIP, _NPY, _PICKLE, _HDF5 = b"PK", b"\x93NUMPY", b"\x80", b"\x89HDF\r\n\x1a\n"
_KNOWN_CLASSES = ("tianshou.", "imitation.")  # whose objects' attributes hold all of the data


def locate(source: str | os.PathLike[str]) -> Path:
    """The path itself or, if there is nothing there, the Minari dataset of that id."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if minari.data_folder(by_id := minari.root() / path):
        return by_id
    raise FileNotFoundError(
        f"{source} is no file or folder, and no Minari dataset in {minari.root()}"
    )


@contextmanager
def open_dataset(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    if folder := minari.data_folder(path):
        with minari.open_dataset(folder, options) as dataset:
            yield dataset
        return
    if path.is_file() and _is_hdf5(path):  # first, since a user block can hold anything
        require("h5py", extra="data")
        from fastdt.data.readers import hdf5

        with hdf5.open_dataset(path, options) as dataset:
            yield dataset
        return
    for reader in (lerobot, ros, frames):
        if reader.recognises(path):
            options.refuse("this format", but=("observations", "actions", "episode", "rate"))
            with reader.open_dataset(path, options) as dataset:
                yield dataset
            return
    if shards := dqn_replay.find_shards(path):
        options.refuse("DQN Replay", also=("rewards", "success"))
        yield dqn_replay.read(shards)
        return
    if not path.is_file():
        raise ValueError(
            "it is no file, no LeRobot dataset, no folder of tables or ROS 2 bags, no Minari "
            "dataset and no folder of DQN-replay shards"
        )

    start = first_bytes(path)
    if tensors.recognises(path):
        yield read_object(tensors.load(path), options)
    elif start.startswith(_ZIP):
        with zipfile.ZipFile(path) as archive:
            if not (arrays := npz.NpzTable(archive)):
                raise ValueError("it is a zip archive with no .npy arrays. Unpack it first")
            yield read_object(arrays, options)
    elif start.startswith(_NPY):
        with path.open("rb") as file:
            yield read_object(npz.read_npy(path.name, file), options)
    elif start.startswith(_PICKLE) or path.suffix in (".pkl", ".pickle"):
        yield read_object(_unpickle(path), options)
    else:
        raise ValueError(
            "it is not a saved buffer, HDF5, .npz, .npy, a pickle, Parquet, .csv or a ROS 2 bag"
        )


def _is_hdf5(path: Path) -> bool:
    """Its signature is at the start, or after a user block of 512, 1024, 2048... bytes."""
    with path.open("rb", buffering=0) as file:
        offsets = [0, *(2**power for power in range(9, path.stat().st_size.bit_length()))]
        return any(os.pread(file.fileno(), len(_HDF5), offset) == _HDF5 for offset in offsets)


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _unpickle_all(file, path.stat().st_size)
        except pickles.NeedsCodeError as error:
            if not error.name.startswith(_KNOWN_CLASSES):
                raise
        # Mapped, because Tianshou's vector buffers hold every step twice.
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return _unpickle_all(mapping, len(mapping), as_attributes=True)


def _unpickle_all(file: IO[bytes] | mmap.mmap, size: int, as_attributes: bool = False) -> Any:
    """The file's object or, if `pickle.dump` was called once an episode, the list of them."""
    objects = [pickles.load(file, as_attributes=as_attributes)]
    while file.tell() < size:
        objects.append(pickles.load(file, as_attributes=as_attributes))
    if len(objects) == 1:
        return objects[0]
    if not all(isinstance(each, Mapping) for each in objects):
        raise ValueError(f"it holds {len(objects)} pickles, which are not one episode each")
    return objects


def read_object(data: Any, options: ReadOptions) -> Dataset:
    if frames.is_data_frame(data):
        return frames.read_data_frame(data, options)
    options.refuse("a dataset of arrays")
    if isinstance(data, Mapping) and len(data) == 1:  # as np.savez(file, episodes) wraps them
        (inner,) = data.values()
        if isinstance(inner, Mapping) or holds_objects(inner):
            data = inner
    if isinstance(data, dict) and all(isinstance(number, int | np.integer) for number in data):
        data = [data[number] for number in sorted(data)]
    if isinstance(data, Mapping):
        if tianshou.recognises(data.keys()):
            return tianshou.read(data, options)
        if imitation.recognises(data, options):
            return imitation.read(data, options)
        return read_table(data, options)
    if holds_objects(data):
        return read_episode_list(data, options)
    raise ValueError(
        f"a dataset is a dict of arrays or a list of episodes, not {type(data).__name__}"
    )
