"""Turning what users hold (lists, dicts, tensors, any number type) into the core's arrays."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Parts = dict[str, Array]  # an observation's arrays by key; a plain array has the key ""

_LONG_ROW = 64


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, Mapping):
        raise ValueError(f"{name} must be one array, not a dict of {list(value)}")
    try:
        array = np.asarray(value)
        return np.array(array.tolist()) if array.dtype.hasobject else array
    except ValueError:
        raise ValueError(f"{name} has rows of different shapes") from None


def as_parts(name: str, value: Any, convert: Callable[[str, Any], Any] = as_array) -> Parts:
    """Takes an array, a dict of arrays or a list of dicts. Nested keys are joined by '/'.

    A tuple is read as a dict keyed "0", "1" if its entries are too unlike to be an array's rows.
    """
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"": convert(name, value)}
    if _has_unlike_entries(value):
        if len({len(x) for x in value if isinstance(x, list | np.ndarray) and np.ndim(x)}) <= 1:
            value = dict(enumerate(value))
    elif holds_objects(value) and len(value) and _has_unlike_entries(value[0]):
        value = [dict(enumerate(step)) if isinstance(step, tuple) else step for step in value]
    if holds_objects(value) and len(value) and isinstance(value[0], Mapping):
        if any(not isinstance(step, Mapping) or step.keys() != value[0].keys() for step in value):
            raise ValueError(f"{name} does not have the same keys at every step")
        value = {key: [step[key] for step in value] for key in value[0]}
    if not isinstance(value, Mapping):
        return {"": convert(name, value)}
    if not value:
        raise ValueError(f"{name} is an empty dict")
    return {
        f"{key}/{inner}" if inner else str(key): array
        for key in value
        for inner, array in as_parts(part_name(name, key), value[key], convert).items()
    }


def _has_unlike_entries(value: Any) -> bool:
    return isinstance(value, tuple) and len(set(map(_form, value))) > 1


def _form(entry: Any) -> object:
    if isinstance(entry, Mapping | str) or _has_unlike_entries(entry):
        return "dict" if isinstance(entry, Mapping) else "no array"
    return np.shape(entry)


def split_tuples(value: Any, names: Collection[str]) -> Any:
    """Turns the tuples that these keys, such as "arm/0", lead through into dicts."""
    inner: dict[str, list[str]] = {}
    for key, _, rest in (name.partition("/") for name in names if name):
        inner.setdefault(key, []).append(rest)
    if isinstance(value, tuple) and inner and all(map(str.isdecimal, inner)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return value
    return {key: split_tuples(part, inner.get(str(key), ())) for key, part in value.items()}


def holds_objects(value: Any) -> bool:
    """Whether this is a sequence of Python objects, which need not be alike."""
    is_object_array = isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim > 0
    return is_object_array or isinstance(value, list | tuple)


def part_name(name: str, key: str) -> str:
    return f"{name}[{key!r}]" if key else name


def take_rows(parts: Parts, rows: Any) -> Parts:
    return {key: part[rows] for key, part in parts.items()}


def count_rows(name: str, array: Array) -> int:
    if not array.shape:
        raise ValueError(f"{name} must be an array with a row for each step, not a single value")
    return array.shape[0]


def check_rows(name: str, array: Array, rows: int, source: str = "rewards") -> None:
    if count_rows(name, array) != rows:
        raise ValueError(f"{name} has {array.shape[0]} rows, but {source} has {rows}")


def check_numeric(name: str, array: Array, advice: str = "") -> None:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}{advice}")


def cast(name: str, array: Array, dtype: DTypeLike) -> Array:
    """A contiguous, aligned `dtype` array. An overflow gives infinity, which the core refuses."""
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    check_numeric(name, array)
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, order="C")


def as_column(name: str, value: Any) -> Array:
    """Takes an array of shape [N] or [N, 1], and returns it as [N]."""
    array = as_array(name, value)
    check_numeric(name, array)
    if array.ndim == 1:
        return array
    rows = count_rows(name, array)
    if math.prod(array.shape[1:]) != 1:
        raise ValueError(f"{name} must have one value a row, but its shape is {array.shape}")
    return array.reshape(rows)


def check_flags(name: str, flags: Array, locate: Callable[[int], str] = "row {}".format) -> None:
    if flags.dtype != bool and not (valid := (flags == 0) | (flags == 1)).all():
        row = int(valid.argmin())
        raise ValueError(f"{name} must be 0 or 1, but is {flags[row]} at {locate(row)}")


def as_flags(name: str, value: Any) -> Array:
    flags = as_column(name, value)
    check_flags(name, flags)
    return cast(name, flags, bool)


def as_episode_flag(name: str, value: Any) -> bool:
    flags = as_flags(name, np.ravel(value))
    if len(flags) != 1:
        raise ValueError(f"{name} must be one flag for the episode, not {len(flags)}")
    return bool(flags[0])


def as_statistic(name: str, value: Any, size: int) -> Array:
    """[size], from one number for each value of an observation, or one for them all."""
    values = cast(name, as_array(name, value), np.float32).ravel()
    if len(values) not in (1, size):
        raise ValueError(f"{name} has {len(values)} values, but an observation has {size}")
    return np.resize(values, size)


def column_range(rows: Array) -> tuple[Array, Array]:
    """Each column's lowest and highest value."""
    # NumPy reduces along contiguous memory, which is slow if that holds only a short row.
    columns = rows.T.copy() if rows.shape[1] < _LONG_ROW else rows.T
    return columns.min(1), columns.max(1)
