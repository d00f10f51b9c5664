"""CSV and Parquet tables, and data frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdt.data.readers.tables import Dataset, ReadOptions


def recognises(path: Path) -> bool:
    return False


@contextmanager
def open_dataset(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    raise NotImplementedError


def is_data_frame(data: object) -> bool:
    return False


def read_data_frame(data: object, options: ReadOptions) -> Dataset:
    raise NotImplementedError
