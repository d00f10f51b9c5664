"""Recognises ROS 2 bags and MCAP files, which ros_episodes.py reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdt._util.extras import require
from fastdt.data.readers.downloads import first_bytes
from fastdt.data.readers.listing import entries_in_order
from fastdt.data.readers.tables import Dataset, ReadOptions

_METADATA = "metadata.yaml"
_STORAGE = (".mcap", ".db3")


def recognises(path: Path) -> bool:
    return bool(_bags(path)) or (path.suffix == ".bag" and path.is_file())


@contextmanager
def open_dataset(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    if not (bags := _bags(path)):
        raise ValueError("it is a ROS 1 bag. Convert it with `rosbags-convert --src BAG --dst NEW`")
    options.refuse("a bag", but=("observations", "actions", "rate"), also=("rename",))
    for bag in bags:
        for file in bag.iterdir() if bag.is_dir() else [bag]:
            if file.suffix in _STORAGE:
                first_bytes(file, file.name)  # refuses what a failed download leaves
    require("rosbags", extra="ros")
    from fastdt.data.readers.ros_episodes import read_bags

    yield read_bags(bags, options)


def _bags(path: Path) -> list[Path]:
    if _is_bag(path):
        return [path]
    entries = entries_in_order(path) if path.is_dir() else []
    bags = [entry for entry in entries if _is_bag(entry)]
    for folder in sorted(set(entries) - set(bags)) if bags else ():
        if any(file.suffix in _STORAGE for file in folder.glob("*")):  # as a crash leaves it
            raise ValueError(f"{folder.name} has no {_METADATA}. Run `ros2 bag reindex` on it")
    return bags


def _is_bag(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix in _STORAGE
    if not (metadata := path / _METADATA).is_file():
        return False
    with metadata.open("rb") as file:
        return b"rosbag2_bagfile_information" in file.read(4096)
