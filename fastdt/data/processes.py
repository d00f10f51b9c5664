"""Handing a buffer's episodes to a process that `multiprocessing` starts without a fork."""

import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

from fastdt.data import storage
from fastdt.data.store import Store


class Snapshot:
    """A store's episodes in a temporary file. Every worker maps it, so they share one copy."""

    def __init__(self, store: Store) -> None:
        self._state = _state_of(store)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        storage.write(store, self._file, trim=False)
        self._file.flush()

    def is_current(self, store: Store) -> bool:
        return self._state == _state_of(store)

    def handle(self) -> Any:
        """For `open_snapshot` in the other process."""
        return reduction.DupFd(self._file.fileno())


def open_snapshot(handle: Any, seed: int | None) -> Store:
    with os.fdopen(handle.detach(), "rb") as file:
        return storage.read(file, {"seed": seed}, max_steps=None, memory_map=True)


def _state_of(store: Store) -> tuple[Any, ...]:
    mean, std, return_scale = store.core.normalization()
    steps_seen = store.core.statistics()[0]
    return steps_seen, store.settings, store.frozen, mean.tobytes(), std.tobytes(), return_scale
