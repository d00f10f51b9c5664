"""Turns the columns of Arrow tables into arrays, or names the cell that prevents it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastdt.data.arrays import Array
from fastdt.data.readers.listing import natural_key

Locate = Callable[[int], str]  # names the cell at an index

_NO_VALUE = ["", "na", "n/a", "nan", "none", "null"]
_NUMBER = r"^[-+]?(inf|(\d+{0}?\d*|{0}\d+)(e[-+]?\d+)?)$"


class Sheet(NamedTuple):
    """One file's table, or a data frame."""

    table: Any
    numbers: Array | range  # of the rows, as their user would count them
    decimal_comma: bool = False
    file: str = ""  # its name, if it is part of a folder

    @classmethod
    def of(cls, table: Any, numbers: Array | None = None, decimal_comma: bool = False) -> Self:
        """Spreads structs over columns such as "obs.x", and drops rows that are wholly empty."""
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()
        if not all(column.null_count for column in table.itercolumns()):
            return cls(table, range(len(table)) if numbers is None else numbers, decimal_comma)
        kept = np.zeros(len(table), bool)
        for column in table.itercolumns():
            kept |= column.is_valid().to_numpy()
        numbers = np.flatnonzero(kept) if numbers is None else numbers[kept]
        return cls(table.filter(kept), numbers, decimal_comma)

    def locate(self, name: str, index: int) -> str:
        file = f" of {self.file}" * bool(self.file)
        return f"row {self.numbers[index]}{file}, column {name!r}"

    def column(self, name: str) -> Any:
        if len(found := self.table.schema.get_all_field_indices(name)) != 1:
            count = "several columns named" if found else "no column"
            raise ValueError(f"{self.file or 'it'} has {count} {name!r}")
        column = self.table.column(found[0])
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class Column(NamedTuple):
    values: Array  # [rows, ...]
    missing: Array  # [rows]: where a cell is empty, or holds a value that is not finite


class Cells:
    """The rows of several sheets, one after another."""

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self._sheets, self.is_folder = sheets, bool(sheets[0].file)
        self.lengths = np.array([len(sheet.table) for sheet in sheets])
        # Of all sheets, so that a channel which only later files have is not silently left out.
        self.names = list({name: 0 for sheet in sheets for name in sheet.table.column_names})

    def locate(self, name: str, row: int | np.integer) -> str:
        ends = self.lengths.cumsum()
        number = int(ends.searchsorted(row, side="right"))
        return self._sheets[number].locate(name, int(row - ends[number] + self.lengths[number]))

    def numbers(self, name: str) -> Column:
        parts = [
            _numbers(s.column(name), s.decimal_comma, partial(s.locate, name)) for s in self._sheets
        ]
        if len(parts) == 1:
            return parts[0]
        for sheet, part in zip(self._sheets, parts, strict=True):
            if part.values.shape[1:] != parts[0].values.shape[1:]:
                raise ValueError(
                    f"{sheet.locate(name, 0)} has the shape {part.values.shape[1:]}, but in "
                    f"{self._sheets[0].file} it has {parts[0].values.shape[1:]}"
                )
        return Column(*map(np.concatenate, zip(*parts, strict=True)))

    def is_numeric(self, name: str) -> bool:
        """Whether every sheet has that column, with single numbers or times."""
        fields = [(s.table.schema, s.table.schema.get_field_index(name)) for s in self._sheets]
        return all(i >= 0 and pa.types.is_primitive(schema[i].type) for schema, i in fields)

    def labels(self, name: str) -> Array:
        """[rows]: numbers that are equal where the cells are, and sort in natural order."""
        if self.is_numeric(name):
            labels, missing = self.numbers(name)
        else:
            text = pa.chunked_array(
                [sheet.column(name).cast(pa.string()) for sheet in self._sheets]
            )
            text = pc.utf8_trim_whitespace(text).fill_null("")
            distinct = sorted(text.unique().to_pylist(), key=natural_key)
            labels = pc.index_in(text, pa.array(distinct)).to_numpy()
            missing = pc.equal(text, "").to_numpy()
        if missing.any():
            raise ValueError(f"{self.locate(name, missing.argmax())} is empty")
        return labels


def _numbers(array: Any, decimal_comma: bool, locate: Locate) -> Column:
    kind, types = array.type, pa.types
    if types.is_floating(kind):
        values = array.to_numpy(zero_copy_only=False)
        is_finite = np.isfinite(values)
        return Column(values, _none_of(len(array)) if is_finite.all() else ~is_finite)
    if types.is_integer(kind) or types.is_boolean(kind):
        if not array.null_count:
            return Column(array.to_numpy(zero_copy_only=False), _none_of(len(array)))
        values = array.fill_null(pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False)
        return Column(values, array.is_null().to_numpy(zero_copy_only=False))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _lists(array, decimal_comma, locate)
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        array = _parsed(array.cast(pa.large_string()), decimal_comma, locate)
    elif types.is_dictionary(kind):
        array = array.dictionary.cast(pa.large_string()).take(array.indices)
    elif isinstance(kind, pa.BaseExtensionType):
        array = array.storage
    elif types.is_temporal(kind) and kind.bit_width <= 64:
        array = array.view(f"int{kind.bit_width}")
    elif types.is_decimal(kind) or types.is_null(kind):
        array = array.cast(pa.float64())
    else:
        raise ValueError(f"{locate(0)} holds {kind}, not numbers")
    return _numbers(array, decimal_comma, locate)


@lru_cache(maxsize=1)
def _none_of(rows: int) -> Array:
    """One mask for all complete columns, since a mask each would take as long as reading them."""
    return np.zeros(rows, bool)


def _lists(array: Any, decimal_comma: bool, locate: Locate) -> Column:
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    if not len(filled := np.flatnonzero(lengths)):
        raise ValueError(f"{locate(0)} is empty")
    size = int(lengths[filled[0]])
    if (differs := (lengths != size) & (lengths > 0)).any():
        row = int(differs.argmax())
        raise ValueError(f"{locate(row)} has {lengths[row]} values, but earlier rows have {size}")
    inner = _numbers(
        array.flatten(), decimal_comma, lambda index: locate(int(filled[index // size]))
    )
    values = inner.values.reshape(len(filled), size, *inner.values.shape[1:])
    missing = lengths == 0
    missing[filled[np.flatnonzero(inner.missing) // size]] = True
    if len(filled) < len(array):
        values, given = np.zeros((len(array), *values.shape[1:]), values.dtype), values
        values[filled] = given
    return Column(values, missing)


def _parsed(cells: Any, decimal_comma: bool, locate: Locate) -> Any:
    """Numbers from text, or lists of text from cells such as "[0.5 1.5]", which pandas writes."""
    text = pc.utf8_lower(pc.utf8_trim(cells, ' \t\xa0"'))
    text = pc.if_else(pc.is_in(text, pa.array(_NO_VALUE, text.type)), None, text)
    if pc.all(pc.match_substring_regex(text, r"(?s)^\[.*\]$|^\(.*,.*\)$")).as_py():
        spaced = pc.replace_substring_regex(text, r"[][()]|," + " " * decimal_comma, " ")
        return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced))
    text = pc.replace_substring_regex(text, "^(true|yes)$", "1")
    text = pc.replace_substring_regex(text, "^(false|no)$", "0")
    is_number = pc.match_substring_regex(text, _NUMBER.format("," if decimal_comma else r"\."))
    if (row := pc.index(is_number, False).as_py()) >= 0:
        cell = cells[row].as_py()[:60]
        advice = ""
        if decimal_comma and "." in cell:
            advice = ", since other cells have decimal commas"
        elif "," in cell:
            advice = ". Save it with decimal points, and without separators of thousands"
        raise ValueError(f"{locate(row)} is {cell!r}, which is not a number{advice}")
    values = pc.replace_substring(text, ",", ".").cast(pa.float64())
    is_whole = pc.all(pc.match_substring_regex(text, r"^[-+]?\d{1,15}$")).as_py()
    return values.cast(pa.int64()) if is_whole else values
