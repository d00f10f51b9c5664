"""Lets a thread do long work in Python beside a control loop."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SHORT_INTERVAL = 20e-6  # seconds; Python's default of 5 ms is several periods of a fast loop

_lock = threading.Lock()
_usual_intervals: list[float] = []  # the first is the program's own


@contextmanager
def quick_thread_switches() -> Iterator[None]:
    """Meanwhile, a thread that wants the GIL gets it almost at once."""
    with _lock:
        _usual_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(min(_SHORT_INTERVAL, _usual_intervals[0]))
    try:
        yield
    finally:
        with _lock:
            # Python keeps whole microseconds and rounds down, which must not shorten the interval.
            sys.setswitchinterval(_usual_intervals.pop() + 1e-7)
