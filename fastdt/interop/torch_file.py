"""Reads what `torch.save` writes, in its zip format or its older one, without running its code.

`torch.load(weights_only=True)` refuses the older format and pickle protocols 4 and 5, and what it
allows depends on a list that the whole process shares.
"""

import mmap
import struct
import zipfile
import zlib
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO, Any

import torch

from fastdt._util import pickles
from fastdt._util.memory import check_fits_in_memory

_CHUNK_BYTES = 2**18  # zipfile copies what it reads, which is quicker within the cache


class UnsupportedFileError(ValueError):
    """The file is whole, but is not one that fastdt reads."""


class _Namespace(dict[str, Any], pickles.TakesState):
    def __setstate__(self, state: Any) -> None:
        self.update(state)


def _tensor(storage: torch.Tensor, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    if any(rest[2:]):  # after requires_grad and the hooks: a lazy negation or conjugation
        return _without_values()
    return storage.as_strided(shape, strides, offset)  # which checks the bounds


def _tensor_with_dtype(storage: torch.Tensor, *fields: Any) -> Any:
    *view, dtype = fields[:6]
    if dtype not in _DTYPES.values():
        raise TypeError("a tensor's type is not a dtype")
    return _tensor(storage.view(dtype), *view, *fields[6:])


def _without_values(*_: Any) -> torch.Tensor:
    """For sparse and quantised tensors, which may lie beside a model but cannot be its weights."""
    return torch.empty(0, device="meta")


def _first(value: Any, *_: Any) -> Any:
    return value


_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
    "QInt32": torch.int32,
}
# Tensors, and what training checkpoints hold beside them. None does more than store values.
_STAND_INS: dict[str, Any] = {
    **_DTYPES,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_sparse_tensor": _without_values,
    "torch._utils._rebuild_qtensor": _without_values,
    "torch._utils._rebuild_meta_tensor_no_storage": _without_values,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, fields, state: rebuild(*fields),
    "torch.serialization._get_layout": _first,
    **dict.fromkeys(("torch.Tensor", "torch.per_tensor_affine", "torch.per_channel_affine")),
    "torch.Size": _first,
    "torch.device": _first,
    "argparse.Namespace": _Namespace,
    "collections.Counter": _first,
    "builtins.bytearray": lambda data=b"", *_: data,
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
    **dict.fromkeys(
        ("pathlib.PosixPath", "pathlib._local.PosixPath"), lambda *parts: PurePosixPath(*parts)
    ),
    **dict.fromkeys(
        ("pathlib.WindowsPath", "pathlib._local.WindowsPath"),
        lambda *parts: PureWindowsPath(*parts),
    ),
}


class _Storages(dict[str, torch.Tensor]):
    """The arrays that a pickle's tensors view. They are filled after it has been read."""

    def __init__(self, n_bytes: int) -> None:
        check_fits_in_memory("it", n_bytes)
        self._room = n_bytes
        self.mapped: dict[str, torch.Tensor] = {}  # the bytes of those that need no filling

    def declare(self, record: Any) -> torch.Tensor:
        kind, dtype, key, _device, size, *view = record
        if kind != "storage" or any(view):
            raise ValueError("a record is not that of a whole storage")
        if key in self.mapped:
            return self.mapped[key].view(dtype)
        if key not in self:
            self._room -= size * dtype.itemsize
            if self._room < 0:
                raise EOFError("the storages are larger than the file")
            self[key] = torch.empty(size, dtype=dtype, device="cpu")
        return self[key]

    def fill(self, key: str, stream: Any) -> None:
        target = self.pop(key).view(torch.uint8).numpy()
        for start in range(0, target.size, _CHUNK_BYTES):
            chunk = target[start : start + _CHUNK_BYTES]
            if stream.readinto(chunk) != chunk.size:
                raise EOFError("a storage is cut short")


def _map(mapping: mmap.mmap, member: zipfile.ZipInfo) -> torch.Tensor:
    """The bytes of a member that is not compressed."""
    name_and_extra = struct.unpack_from("<HH", mapping, member.header_offset + 26)
    start = member.header_offset + 30 + sum(name_and_extra)
    values = torch.frombuffer(mapping, dtype=torch.uint8, count=member.file_size, offset=start)
    if hasattr(member, "CRC") and zlib.crc32(values.numpy().data) != member.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.filename!r}")
    return values


def read_zip(stream: IO[bytes], mapped: bool = False) -> Any:
    """With `mapped`, tensors view the file rather than copy it, so it must not change."""
    archive = zipfile.ZipFile(stream)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "constants.pkl" in members:
        raise UnsupportedFileError("it is a TorchScript program, which fastdt never runs")
    if not members["data.pkl"].CRC:  # torch can be told to compute no checksums
        for member in members.values():
            del member.CRC
    storages = _Storages(sum(member.file_size for member in members.values()))
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise UnsupportedFileError("it was written on a big-endian machine")
    if mapped:
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        for name, member in members.items():
            is_plain = member.compress_type == zipfile.ZIP_STORED and member.file_size
            if name.startswith("data/") and is_plain:
                storages.mapped[name.removeprefix("data/")] = _map(mapping, member)
    with archive.open(members["data.pkl"]) as pickled:
        content = pickles.load(pickled, _STAND_INS, storages.declare)
    for key in list(storages):
        with archive.open(members[f"data/{key}"]) as values:
            storages.fill(key, values)
    return content


def read_legacy(stream: IO[bytes], n_bytes: int) -> Any:
    """From after `pickles.TORCH_MAGIC`, in a file of `n_bytes`."""
    _version, _machine = pickles.load(stream), pickles.load(stream)
    storages = _Storages(n_bytes)
    content = pickles.load(stream, _STAND_INS, storages.declare)
    for key in pickles.load(stream):
        if int.from_bytes(stream.read(8), "little") != len(storages[key]):
            raise ValueError("a storage has another size than its record")
        storages.fill(key, stream)
    if storages:
        raise EOFError("a storage is missing")
    return content
