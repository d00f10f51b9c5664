"""Turns a request to stop into an exception, so that a command can first save its work."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

# From Ctrl-C, a scheduler or `docker stop`, a closed terminal, and a limit on CPU time.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU)


class StopSignals:
    """Within this context, a signal raises only inside `interruptible`, and at most once."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._interruptible = False

    def __enter__(self) -> Self:
        self._handlers = {
            number: signal.signal(number, self._handle)
            for number in _SIGNALS
            if signal.getsignal(number) != signal.SIG_IGN  # nohup ignores SIGHUP
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    def raise_if_received(self) -> None:
        """Call this between steps too, since the user's code may have caught the exception."""
        if self._received:
            self._interruptible = False
            raise SystemExit(128 + self._received)  # the status that a shell gives such a stop

    def _handle(self, number: int, _frame: Any) -> None:
        self._received = number
        if self._interruptible:
            self.raise_if_received()
