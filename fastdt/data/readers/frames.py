"""Recognises CSV and Parquet tables, and data frames, which frame_episodes.py reads.

In the names of these modules, "frame" means a data frame, not an image.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdt._util.extras import require
from fastdt.data.readers.downloads import first_bytes
from fastdt.data.readers.listing import entries_in_order
from fastdt.data.readers.tables import Dataset, ReadOptions

_PARQUET = b"PAR1"
_TEXT_SUFFIXES, _PARQUET_SUFFIXES = (".csv", ".tsv"), (".parquet", ".pq")


def recognises(path: Path) -> bool:
    if path.is_dir():
        return bool(_tables_in(path))
    return path.is_file() and (
        path.suffix.lower() in (*_TEXT_SUFFIXES, ".txt") or _is_parquet(path)
    )


@contextmanager
def open_dataset(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    require("pyarrow", extra="arrow")
    from fastdt.data.readers.frame_cells import Sheet
    from fastdt.data.readers.frame_episodes import read_sheets
    from fastdt.data.readers.frame_files import read_csv, read_parquet

    def read(file: Path) -> Sheet:
        first_bytes(file)  # refuses what a failed download leaves
        return read_parquet(file) if _is_parquet(file) else read_csv(file, options)

    def read_one_of_many(file: Path) -> Sheet:
        try:
            return read(file)._replace(file=file.name)
        except (ValueError, OSError) as error:  # Arrow reports damage as either
            raise ValueError(f"{file.name}: {error}") from error

    if not path.is_dir():
        yield read_sheets([read(path)], options)
        return
    files = _tables_in(path)
    if other := next((file for file in files if file.suffix != files[0].suffix), None):
        raise ValueError(
            f"it holds tables of two kinds, {files[0].name} and {other.name}, which could be "
            "copies of one episode. Give each kind a folder"
        )
    yield read_sheets(list(map(read_one_of_many, files)), options)


def is_data_frame(data: object) -> bool:
    return hasattr(data, "__arrow_c_stream__")


def read_data_frame(data: object, options: ReadOptions) -> Dataset:
    require("pyarrow", extra="arrow")
    import pyarrow

    from fastdt.data.readers.frame_cells import Sheet
    from fastdt.data.readers.frame_episodes import read_sheets

    try:
        table = pyarrow.table(data)
    except pyarrow.ArrowException as error:  # such as a column of mixed objects
        raise ValueError(f"Arrow cannot read the data frame: {error}") from error
    return read_sheets([Sheet.of(table)], options)


def _is_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_PARQUET)) == _PARQUET or file.suffix in _PARQUET_SUFFIXES


def _tables_in(folder: Path) -> list[Path]:
    suffixes = (*_TEXT_SUFFIXES, *_PARQUET_SUFFIXES)
    return [f for f in entries_in_order(folder) if f.suffix.lower() in suffixes and f.is_file()]
