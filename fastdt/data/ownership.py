"""Creating a buffer's store, and carrying it through copies, pickles and forks."""

import copy
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.environment import Environment
from fastdt.data.episodes import PackedEpisodes
from fastdt.data.layout import Layout
from fastdt.data.processes import Snapshot, open_snapshot
from fastdt.data.steps import VectorReset
from fastdt.data.store import BufferSettings, Store


class StoreOwner:
    """The base class of `TrajectoryBuffer`, which holds its state and its lock."""

    def __init__(self, capacity: int) -> None:
        # This lock makes each change or copy atomic. Sampling takes only the C++ core's lock.
        self._lock = threading.Lock()
        self._settings, self._stated = BufferSettings(capacity), Environment()
        self._store: Store | None = None  # None until the first action completes the layout
        self._pending_resets: list[VectorReset] = []  # those that came before the store existed
        self._snapshot: Snapshot | None = None
        _live_buffers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce(lambda store: (Store.from_blocks, [*_whole(store)], store.state()))

    def __copy__(self) -> Self:
        """Copies a few episodes at a time, and so needs less memory than a pickle."""
        with self._lock:
            if (store := self._store) is None:
                return self._unused(self._settings, self._stated, self._pending_resets)
            return self._rebuilt(Store.from_blocks, _whole(store), copy.deepcopy(store.state()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def _reduce_for_process(self) -> tuple[Any, ...]:
        """`multiprocessing`'s workers share the finished episodes, but not the random stream."""

        def shared(store: Store) -> tuple[Any, ...]:
            if self._snapshot is None or not self._snapshot.is_current(store):
                self._snapshot = Snapshot(store)
            return open_snapshot, self._snapshot.handle(), store.state(own_stream=True)

        return self._reduce(shared)

    def _reduce(self, describe: Callable[[Store], tuple[Any, ...]]) -> tuple[Any, ...]:
        """`describe` gives a function that makes the store again, and then its arguments."""
        with self._lock:
            if self._store is None:
                return self._unused, (self._settings, self._stated, list(self._pending_resets))
            return self._rebuilt, describe(self._store)

    @classmethod
    def _rebuilt(cls, make_store: Callable[..., Store], *arguments: Any) -> Self:
        return cls._from_store(make_store(*arguments))

    @classmethod
    def _unused(
        cls, settings: BufferSettings, stated: Environment, resets: list[VectorReset]
    ) -> Self:
        buffer = cls(settings.capacity)
        buffer._settings, buffer._stated, buffer._pending_resets = settings, stated, list(resets)
        return buffer

    @classmethod
    def _from_store(cls, store: Store) -> Self:
        buffer = cls._unused(store.settings, store.environment, [])
        buffer._adopt(store)
        return buffer

    def _new_store(self, layout: Layout, stated: Environment) -> Store:
        store = Store(self._settings, layout, stated)
        for resets in self._pending_resets:
            resets.add_to(store)
        return store

    def _adopt(self, store: Store) -> None:
        if self._store is None:
            self._store = store
            self._pending_resets.clear()

    def _require_store(self) -> Store:
        if self._store is None:
            raise ValueError("the buffer is empty")
        return self._store


def _renew_locks() -> None:
    """A lock held at a fork would stay locked in the child. The C++ core renews its own."""
    for buffer in _live_buffers:
        buffer._lock = threading.Lock()


_live_buffers: weakref.WeakSet[StoreOwner] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)


def _whole(store: Store) -> Iterator[PackedEpisodes]:
    """The episodes for a copy, which is in memory even if the original is a mapped file."""
    check_fits_in_memory("a copy of the buffer", store.core.steps() * store.layout.step_bytes)
    return store.all_blocks()
