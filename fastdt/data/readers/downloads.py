"""What a download or a clone can leave in place of a data file."""

from pathlib import Path

_NOT_DATA: dict[bytes | tuple[bytes, ...], str] = {
    b"version ": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    (b"<!DOC", b"<!doc", b"<html"): "is a web page, not the data. Download it again",
}


def first_bytes(path: Path, name: str = "it") -> bytes:
    """The file's first eight bytes. Raises a ValueError if they show that it is not data."""
    with path.open("rb", buffering=0) as file:
        start = file.read(8)
    for signature, cause in _NOT_DATA.items():
        if start.startswith(signature):
            raise ValueError(f"{name} {cause}")
    return start
