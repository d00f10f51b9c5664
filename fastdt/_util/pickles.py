"""Unpickling that builds only arrays, numbers, text and plain containers.

A pickle never reaches NumPy's own constructors either, since they trust their arguments (an
object array can be made of raw pointers). Substitutes record what it asks for, and arrays are
then built from bytes.
"""

import codecs
import mmap
import os
import pickle
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import numpy as np

from fastdt._util.memory import check_fits_in_memory

TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file in torch.save's older format
_LARGE_BYTES = 2**17


class NeedsCodeError(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"its pickle needs {name}, but only NumPy arrays and plain containers "
            "are loaded, so that no file can run code. Save the data as those"
        )
        self.name = name


class TakesState:
    """The only objects on which a pickle may set state."""

    def __setstate__(self, state: Any) -> None:
        pass


class _Dict(dict[Any, Any], TakesState):
    """Its attributes, such as a state dict's `_metadata`, are dropped."""


class _Attributes(dict[Any, Any], TakesState):
    """Stands in for any class or function, and keeps only the attributes of its object."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})


class _Dtype(TakesState):
    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufcOSU]\d+", code):
            raise ValueError(f"its pickle holds an array of the unsupported type {code!r}")
        self.dtype = np.dtype("O" if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(TakesState):
    def __init__(self, *_: Any) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state[-4:]  # shape, type, Fortran order, contents


def _from_bytes(data: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> Any:
    raw = data.encode("latin-1") if isinstance(data, str) else data  # text if from Python 2
    values = np.frombuffer(raw, dtype.dtype)  # refuses objects
    if axes is not None:
        return values.reshape(shape).transpose(axes)
    return values.reshape(shape, order=order)


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return _from_bytes(data, dtype, (), "C")[()] if data else ""


_SUBSTITUTES: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": None,  # only ever an argument
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_bytes,
    "collections.OrderedDict": lambda *_: _Dict(),
    "collections.defaultdict": lambda *_: _Dict(),
    "collections.deque": lambda *_: [],
    "builtins.list": None,  # a defaultdict's factory
    "builtins.set": lambda items=(): set(items),
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin-1"),
}


# The C unpickler would allocate gigabytes for one damaged memo index.
class _Unpickler(pickle._Unpickler):
    substitutes: Mapping[str, Any]
    as_attributes: bool

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{module}.{name}" not in self.substitutes:
            if self.as_attributes:
                return _Attributes
            if not self.read(1):  # type: ignore[attr-defined]
                raise EOFError("its pickle ends within a name")
            raise NeedsCodeError(f"{module}.{name}")
        return self.substitutes[f"{module}.{name}"]

    def load_build(self: Any) -> None:
        """The standard version lets a pickle set lasting attributes on a function or a class."""
        state, target = self.stack.pop(), self.stack[-1]
        if not isinstance(target, TakesState):
            raise ValueError(f"its pickle sets the state of a {type(target).__name__}")
        target.__setstate__(state)

    def load_bytearray8(self: Any) -> None:
        """The standard version allocates the stated length, however damaged, before reading."""
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: load_build,
        pickle.BYTEARRAY8[0]: load_bytearray8,
    }


def load(
    file: IO[bytes] | mmap.mmap,
    substitutes: Mapping[str, Any] | None = None,
    persistent_load: Callable[[Any], Any] | None = None,
    as_attributes: bool = False,
) -> Any:
    """Loads the file's next pickle. `substitutes` maps further allowed names to their values.

    With `as_attributes`, any other object is not refused, but becomes the dict of its attributes.
    The large arrays of a mapped file are views of it, so those that are not used cost nothing.
    """

    def read(size: int) -> bytes | memoryview:
        check_fits_in_memory("its pickle", size)  # a damaged length can be anything
        if isinstance(file, mmap.mmap) and _LARGE_BYTES < size <= len(file) - file.tell():
            file.seek(size, os.SEEK_CUR)
            return memoryview(file)[file.tell() - size : file.tell()]
        return file.read(size)

    unpickler = _Unpickler(SimpleNamespace(read=read, readline=file.readline), encoding="latin-1")
    unpickler.substitutes = {**_SUBSTITUTES, **(substitutes or {})}
    unpickler.as_attributes = as_attributes
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign,assignment]
    value, n_bytes = _build(unpickler.load(), {})
    check_fits_in_memory("its pickle", n_bytes)
    return value


def _build(value: Any, built: dict[int, tuple[Any, int]]) -> tuple[Any, int]:
    """Returns `value` with real arrays, and its bytes, counting a shared part at each use."""
    if isinstance(value, np.ndarray):
        return value, value.nbytes
    if not isinstance(value, _Array | dict | list | tuple):
        return value, 8
    if id(value) not in built:
        built[id(value)] = _build_container(value, built)
    return built[id(value)]


def _build_container(value: Any, built: dict[int, tuple[Any, int]]) -> tuple[Any, int]:
    if isinstance(value, _Array):
        shape, dtype, fortran, contents = value.state
        if not dtype.dtype.hasobject:
            return _build(_from_bytes(contents, dtype, shape, "F" if fortran else "C"), built)
        items, size = _build(contents, built)
        return np.fromiter(items, object, len(items)).reshape(shape), size
    pairs = [_build(item, built) for item in (value.values() if isinstance(value, dict) else value)]
    items, size = [item for item, _ in pairs], 8 + sum(size for _, size in pairs)
    return (dict(zip(value, items, strict=True)) if isinstance(value, dict) else items), size
