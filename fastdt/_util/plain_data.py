"""Frozen dataclasses whose fields are checked against their annotations.

Specs are filled from JSON files and from users' keywords. Acting must work with only NumPy and
safetensors installed, which rules out a validation library.
"""

import dataclasses
import functools
import numbers
import reprlib
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, Union

_annotations = functools.cache(typing.get_type_hints)
_EXACT_BELOW = 2**53  # a larger float may not be the whole number that was typed


class PlainData:
    """Converts each field to its annotated type, or raises a ValueError that names the field."""

    def __post_init__(self) -> None:
        for name, kind in _annotations(type(self)).items():  # type: ignore[arg-type]
            if typing.get_origin(kind) is not typing.ClassVar:
                object.__setattr__(self, name, convert(name, getattr(self, name), kind))


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as the type `kind`, from the forms that JSON, NumPy and PyTorch give it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()

    def refuse(expected: str) -> ValueError:
        return ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}")

    if origin in (Union, types.UnionType):  # always `X | None`
        return None if value is None else convert(name, value, arguments[0])
    if origin is Literal:
        if not isinstance(value, str) or value not in arguments:
            raise refuse("one of " + ", ".join(map(repr, arguments)))
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) == 1 and isinstance(items[0], list):  # statistics saved as [1, size]
            items = items[0]
        return tuple(convert(name, item, arguments[0]) for item in items)
    if origin is dict:  # always of any values by name
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise refuse("a table of names and values")
        return dict(value)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        try:
            return value if isinstance(value, kind) else kind(**value)
        except TypeError as error:
            raise ValueError(f"{name} has the wrong fields: {error}") from None
    if kind is float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not abs(value) <= sys.float_info.max:
            raise refuse("a finite number")
        return float(value)
    if kind is int and type(value) is float and value.is_integer() and abs(value) < _EXACT_BELOW:
        return int(value)  # as in steps = 1e5
    if type(value) is not kind:
        raise refuse({int: "an integer", bool: "true or false", str: "text"}[kind])
    return value


def check_range(name: str, value: int, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be between {lowest} and {highest:,}, not {value}")


def whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    check_range(name, number := convert(name, value, int), lowest, highest)
    return number
