"""A program as bytes, which csrc/program/reader.cpp reads without Python.

After a magic string and the format version, each record's fields follow in the order in which its
class declares them. All numbers are little-endian.

| Type | Bytes |
|---|---|
| int, bool | an int32 |
| float | a float64 |
| Literal | the index of the choice |
| X or None | a bool, and then the X if there is one |
| a union of ops | the index of the class, and then the op |
| list, tuple | the count, and then the items |
| bytes | the count, and then the bytes, padded with zeros to a multiple of four |
| str | its UTF-8 bytes |
| array | its shape as a tuple, and then its values: float32, or int32 if it is declared so |
"""

import io
import math
import struct
from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from fastdt.compiler.ops import Floats, Indices

FORMAT_VERSION = 1
MAGIC = b"fastdt\n\0"
_START = MAGIC + struct.pack("<i", FORMAT_VERSION)
_SCALARS = {int: struct.Struct("<i"), bool: struct.Struct("<i"), float: struct.Struct("<d")}
_ARRAYS: dict[Any, str] = {Floats: "<f4", Indices: "<i4"}

_fields = cache(get_type_hints)


def encode(record: Any) -> bytes:
    return b"".join([_START, *_pieces(record, type(record))])


def decode[Record](data: bytes, kind: type[Record]) -> Record:
    """Raises a ValueError for bytes of another form. It does not check what they mean."""
    stream = io.BytesIO(data)
    if stream.read(len(_START)) != _START:
        raise ValueError(f"this is not a program of format version {FORMAT_VERSION}")
    try:
        return _read(stream, kind)
    except (struct.error, IndexError, OverflowError) as error:
        raise ValueError(f"the program is damaged ({error})") from None


def _pieces(value: Any, kind: Any) -> Iterator[Any]:
    origin, options = get_origin(kind), get_args(kind)
    if kind in _SCALARS:
        yield _SCALARS[kind].pack(value)
    elif kind in _ARRAYS:
        yield from _pieces(value.shape, tuple[int, ...])
        yield np.ascontiguousarray(value, _ARRAYS[kind])
    elif kind is bytes:
        yield from (*_pieces(len(value), int), value, bytes(-len(value) % 4))
    elif kind is str:
        yield from _pieces(value.encode(), bytes)
    elif origin is Literal:
        yield from _pieces(options.index(value), int)
    elif origin in (Union, UnionType) and NoneType in options:
        yield from _pieces(value is not None, bool)
        yield from () if value is None else _pieces(value, options[0])
    elif origin in (Union, UnionType):
        yield from _pieces(options.index(type(value)), int)
        yield from _pieces(value, type(value))
    elif kind == tuple[float, ...]:  # an image's mean has many values
        yield struct.pack(f"<i{len(value)}d", len(value), *value)
    elif origin in (list, tuple):
        yield from _pieces(len(value), int)
        for item in value:
            yield from _pieces(item, options[0])
    else:
        for name, field in _fields(kind).items():
            yield from _pieces(getattr(value, name), field)


def _read(stream: io.BytesIO, kind: Any) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    if kind in _SCALARS:
        return kind(*_SCALARS[kind].unpack(stream.read(_SCALARS[kind].size)))
    if kind in _ARRAYS:
        shape = _read(stream, tuple[int, ...])
        return np.frombuffer(stream.read(4 * math.prod(shape)), _ARRAYS[kind]).reshape(shape).copy()
    if kind is bytes:
        size = _read(stream, int)
        return stream.read(size + -size % 4)[:size]
    if kind is str:
        return _read(stream, bytes).decode()
    if origin is Literal:
        return options[_read(stream, int)]
    if origin in (Union, UnionType) and NoneType in options:
        return _read(stream, options[0]) if _read(stream, bool) else None
    if origin in (Union, UnionType):
        return _read(stream, options[_read(stream, int)])
    if origin in (list, tuple):
        return origin(_read(stream, options[0]) for _ in range(_read(stream, int)))
    return kind(**{name: _read(stream, field) for name, field in _fields(kind).items()})
