"""Reads another codebase's file without running its code."""

import io
from pathlib import Path
from typing import IO, Any

import safetensors.torch

from fastdt._util import pickles
from fastdt._util.memory import TooLargeError
from fastdt.checkpoint import is_safetensors
from fastdt.interop.torch_file import UnsupportedFileError, read_legacy, read_zip

_RESAVE = "Save only the weights: torch.save(model.state_dict(), path)"


def read_file(file: Path) -> Any:
    """Tensors, arrays and plain values, nested as they were saved."""
    try:
        if is_safetensors(file):
            return safetensors.torch.load_file(file)
        with file.open("rb") as stream:
            return _read(stream)
    except (PermissionError, MemoryError, TooLargeError):
        raise
    except UnsupportedFileError as error:
        raise ValueError(f"{error}. {_RESAVE}") from None
    except pickles.NeedsCodeError as error:
        raise ValueError(
            f"it is a pickle that would run {error.name}, and fastdt never runs a file's code. "
            + _RESAVE
        ) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError("it is truncated, damaged or not a checkpoint") from error


def _read(stream: IO[bytes]) -> Any:
    start, n_bytes = stream.read(2), stream.seek(0, io.SEEK_END)
    stream.seek(0)
    if start == b"PK":
        return read_zip(stream)
    if not start.startswith(b"\x80"):  # text would be taken for a pickle of protocol 0
        raise ValueError("it is neither a zip archive nor a pickle")
    content = pickles.load(stream)
    if isinstance(content, int) and content == pickles.TORCH_MAGIC:
        return read_legacy(stream, n_bytes)
    # d3rlpy pickles a dict that holds the bytes of a torch file.
    if not isinstance(content, dict) or not isinstance(content.get("torch"), bytes):
        raise UnsupportedFileError("it is a pickle that neither torch nor d3rlpy wrote")
    return _read(io.BytesIO(content.pop("torch"))) | content
