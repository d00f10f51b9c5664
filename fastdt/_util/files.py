"""Writing files so that a crash leaves the old one whole, and no command replaces one unasked."""

import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file that takes `path`'s place only once it is complete and on disk."""
    if path.exists() and not path.is_file():  # a rename would replace a device or a pipe
        raise FileExistsError(f"cannot write {path}: something other than a file is there")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(path)
    try:
        with _draft_of(path) as file:
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(path, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # as on a full disk
            error.filename = str(path)
        raise


@contextmanager
def reserve(path: Path, overwrite: bool) -> Iterator[Path]:
    """Keeps other commands from writing `path` meanwhile, and yields it with `~` expanded.

    It fails at once, rather than after the work, if the file exists or cannot be written.
    """
    path = path.expanduser()  # a shell leaves --out=~/data as it is
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, but the name of a file is needed")
    created = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _lock_beside(path):
            check_free(path, overwrite)
            yield path
    except BaseException:
        for folder in created:
            with suppress(OSError):  # it is not empty
                folder.rmdir()
        raise


def check_free(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it")


@contextmanager
def _lock_beside(path: Path) -> Iterator[None]:
    """The lock is released when its process dies, so a leftover lock file blocks nobody."""
    lock = path.with_name(f".{path.name}.lock")
    while True:
        try:
            file = lock.open("ab")
        except OSError as error:
            raise OSError(f"cannot write in {path.parent}: {error.strerror}") from None
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"another command is writing {path}") from None
            except OSError:  # this file system has no locks
                pass
            if os.fstat(file.fileno()).st_nlink:  # 0 if its last holder has just removed it
                try:
                    yield
                    return
                finally:
                    lock.unlink(missing_ok=True)


def remove_abandoned_drafts(path: Path) -> None:
    """Removes the temporary files of killed writers. A running writer holds a lock on its own."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


@contextmanager
def _draft_of(path: Path) -> Iterator[BinaryIO]:
    while True:
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        with draft.open("xb") as file:
            try:
                with suppress(OSError):  # without locks, nobody removes drafts either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # another writer may have removed it before we locked it
                    yield file
                    return
            finally:
                draft.unlink(missing_ok=True)
