"""Datasets that `torch.save` wrote, as a zip archive or in its older format."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastdt._util import pickles
from fastdt._util.extras import require
from fastdt._util.memory import check_fits_in_memory
from fastdt.data.readers.names import role_of

_MAGIC = pickles.TORCH_MAGIC.to_bytes(10, "little")  # as a pickle holds it


def recognises(path: Path) -> bool:
    return _is_legacy(path) or _pickle_name(path) is not None


def holds_actions(path: Path) -> bool:
    """Tells a dataset from a checkpoint, without PyTorch and without reading any tensor."""
    with suppress(Exception):  # the loader reports any damage later
        if name := _pickle_name(path):
            with zipfile.ZipFile(path) as archive, archive.open(name) as file:
                return _has_actions(pickles.load(file, None, id, as_attributes=True))
        if _is_legacy(path):
            with path.open("rb") as file:
                *_, content = (pickles.load(file, None, id, as_attributes=True) for _ in range(4))
                return _has_actions(content)
    return False


def load(path: Path) -> Any:
    """What was saved, with arrays in place of tensors."""
    require("torch", extra="torch")
    import torch

    from fastdt.interop import torch_file

    with path.open("rb") as file:
        try:
            if _is_legacy(path):
                pickles.load(file)  # the magic number
                content = torch_file.read_legacy(file, path.stat().st_size)
            else:
                content = torch_file.read_zip(file, mapped=True)
        except torch_file.UnsupportedFileError as error:
            raise ValueError(str(error)) from None
    n_bytes, numpy_floats = 0, (torch.float16, torch.float32, torch.float64)

    def convert(value: Any) -> Any:
        nonlocal n_bytes
        if isinstance(value, dict):
            return {key: convert(part) for key, part in value.items()}
        if isinstance(value, list):
            return [convert(part) for part in value]
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_meta:  # sparse or quantised, which is an error only if it is needed
            return None
        n_bytes += value.nbytes  # views can claim far more than the file holds
        check_fits_in_memory("its tensors", n_bytes)
        is_other_float = value.is_floating_point() and value.dtype not in numpy_floats
        return (value.float() if is_other_float else value).numpy()

    return convert(content)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _is_legacy(path: Path) -> bool:
    start = _start(path)
    return start.startswith(b"\x80") and _MAGIC in start


def _pickle_name(path: Path) -> str | None:
    if not _start(path).startswith(b"PK"):
        return None
    with zipfile.ZipFile(path) as archive:
        return next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)


def _has_actions(content: Any) -> bool:
    """Looks where `read_object` would: at the top, or in a list or wrapper of episodes."""
    if isinstance(content, list):
        return bool(content) and _has_actions(content[0])
    if not isinstance(content, dict) or not content:
        return False
    is_wrapper = len(content) == 1 or all(isinstance(key, int) for key in content)
    return "actions" in map(role_of, content) or (is_wrapper and _has_actions([*content.values()]))
