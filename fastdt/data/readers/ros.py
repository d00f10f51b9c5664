"""ROS 2 bags and MCAP files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdt.data.readers.tables import Dataset, ReadOptions


def recognises(path: Path) -> bool:
    return False


@contextmanager
def open_dataset(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    raise NotImplementedError
