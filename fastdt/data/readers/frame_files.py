"""Reads a CSV or Parquet file as an Arrow table."""

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.readers.frame_cells import Sheet
from fastdt.data.readers.frame_columns import names_actions
from fastdt.data.readers.tables import ReadOptions

_SAMPLE = 2**16  # characters, which show the header and how numbers are written
_LONGEST_LINE = 2**20  # Arrow parses blocks of this size
_LATEST_HEADER = 100  # lines
_NOT_UTF8 = "it is not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8')"
# A number with this decimal mark. 1,234 and 1.234 prove nothing: they could be grouped thousands.
_DECIMAL = r"[-+]?(?![1-9]\d?\d?{0}\d\d\d(?![\de]))\d+{0}\d+(e[-+]?\d+)?"


def read_parquet(path: Path, columns: list[str] | None = None) -> Sheet:
    check_fits_in_memory("its columns", _decoded_size(path))
    with pyarrow.parquet.ParquetFile(path) as file:
        return Sheet.of(file.read(columns))


def _decoded_size(path: Path) -> int:
    """In bytes, from a Parquet file's metadata. With these options, no values are read."""
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=64) as file:
        # PyArrow's `column` aborts the process if the metadata is damaged. Reading zero rows of
        # each group first finds the same damage, and raises an exception instead.
        for index in range(file.num_row_groups):
            next(file.reader.iter_batches(0, [index]), None)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        return sum(max(8 * each.num_values, each.total_uncompressed_size) for each in chunks)


def read_csv(path: Path, options: ReadOptions) -> Sheet:
    check_fits_in_memory("its columns", 2 * path.stat().st_size)
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = (file.read(_SAMPLE) + file.readline(_LONGEST_LINE)).split("\n")
    except UnicodeDecodeError:
        raise ValueError(_NOT_UTF8) from None
    if "\0" in lines[0]:
        raise ValueError(_NOT_UTF8)
    header, delimiter, names = _find_header(lines, options)
    if header == len(lines) - 1:
        raise ValueError("it holds no steps")
    decimal_comma = _has_decimal_commas("\n".join(lines[header + 1 :]), delimiter)
    skipped: list[Any] = []

    def read(use_threads: bool, **parsing: Any) -> Any:
        return pyarrow.csv.read_csv(
            pa.input_stream(path, compression=None),
            pyarrow.csv.ReadOptions(
                use_threads=use_threads, skip_rows=header + 1, column_names=names
            ),
            # Empty lines are dropped later, so that the other rows keep their numbers.
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False, **parsing),
            pyarrow.csv.ConvertOptions(
                decimal_point=",."[not decimal_comma], strings_can_be_null=True
            ),
        )

    def on_invalid_row(row: Any) -> str:
        skipped.append(row)
        return "skip" if _is_comment_or_blank(row.text) else "error"

    try:
        table = read(use_threads=True)
    except pa.ArrowInvalid:  # Only a single thread knows the number of the row at fault.
        try:
            table = read(
                use_threads=False, newlines_in_values=True, invalid_row_handler=on_invalid_row
            )
        except pa.ArrowInvalid as error:
            if not skipped or _is_comment_or_blank((row := skipped[-1]).text):
                raise ValueError(f"its rows cannot be read: {error}") from None
            raise ValueError(
                f"row {row.number} has {row.actual_columns} cells, but the header has "
                f"{len(names)}: {row.text[:80]!r}"
            ) from None
    first = header + 2  # as a spreadsheet numbers them
    numbers = np.arange(first, first + len(table) + len(skipped))
    numbers = np.delete(numbers, [row.number - first for row in skipped])
    return Sheet.of(table, numbers, decimal_comma)


def _is_comment_or_blank(line: str) -> bool:
    return line.strip()[:1] in ("", "#")


def _find_header(lines: list[str], options: ReadOptions) -> tuple[int, str, list[str]]:
    """The header's index, delimiter and names. A title or comments may lie above it."""
    candidates = []
    for index, line in enumerate(lines[:_LATEST_HEADER]):
        delimiter, names = _split(re.sub(r"^# ?", "", line))  # np.savetxt begins it with "# "
        if len(names) > 1 and names_actions(names, options):
            # A sentence may mention the actions too, but it does not line up with the rows.
            may_be_prose = _is_comment_or_blank(line) or delimiter == " "
            below = next(
                (each for each in lines[index + 1 :] if not _is_comment_or_blank(each)), ""
            )
            if not may_be_prose or len(_cells(below, delimiter)) == len(names):
                return index, delimiter, names
        if line.strip():
            candidates.append((index, delimiter, names))
    if not candidates:
        raise ValueError("it is empty")
    # No line names the actions. The error will list the names in the likeliest.
    return max(candidates, key=lambda each: (each[1] != " ", len(each[2])))


def _split(line: str) -> tuple[str, list[str]]:
    """The delimiter that gives the most cells, and those. A space counts only if no other does."""
    delimiter = max(",;\t|", key=re.sub(r'"[^"]*"', "", line).count)
    delimiter = delimiter if delimiter in line else " "
    return delimiter, [name.strip() for name in _cells(line, delimiter)]


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "))


def _has_decimal_commas(text: str, delimiter: str) -> bool:
    def find(number: str) -> str | None:
        quote, edge = '"' if delimiter == "," else '"?', f"[{delimiter}\n]"
        cell = re.search(f"{edge} *{quote}({number}){quote} *{edge}", f"\n{text}\n", re.IGNORECASE)
        return cell[1] if cell else None

    if ('"' if delimiter == "," else ",") in text and find(_DECIMAL.format(",")):
        return True
    # Where semicolons separate cells, points often group thousands.
    if delimiter == ";" and not find(_DECIMAL.format(r"\.")) and (cell := find(r"-?\d+\.\d+")):
        raise ValueError(
            f"{cell!r} could have a decimal point or a separator of thousands, and no cell shows "
            "which. Save it with commas between the cells"
        )
    return False
