"""Handing a buffer's episodes to a process that `multiprocessing` starts without a fork."""

import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

from fastdt.data import storage
from fastdt.data.store import Store, StoreState


class Snapshot:
    """A store's episodes in a temporary file. Every worker maps it, so they share one copy."""

    def __init__(self, store: Store) -> None:
        self._version = _version_of(store)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        storage.write(store, self._file, trim=False)
        self._file.flush()

    def is_current(self, store: Store) -> bool:
        return self._version == _version_of(store)

    def handle(self) -> Any:
        """For `open_snapshot` in the other process."""
        return reduction.DupFd(self._file.fileno())


def open_snapshot(handle: Any, state: StoreState) -> Store:
    with os.fdopen(handle.detach(), "rb") as file:
        store = storage.read(file, {"seed": state.settings.seed}, max_steps=None, memory_map=True)
    store.restore(state)
    return store


def _version_of(store: Store) -> tuple[Any, ...]:
    """It changes with the finished episodes and their returns-to-go."""
    steps_seen = store.core.statistics()[0]
    return steps_seen, store.settings
