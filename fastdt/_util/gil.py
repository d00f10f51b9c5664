"""Lets a thread do long work in Python beside a control loop."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_TURN = 150e-6  # seconds; Python's own 5 ms is several periods of a fast loop


@contextmanager
def sharing_the_gil() -> Iterator[None]:
    """Meanwhile this thread often gives up the GIL, so that the others seldom wait long for it.

    A shorter switch interval would also take the GIL from them, in the middle of their work.
    """
    turn_ends = 0.0

    def on_each_call(*_: object) -> None:
        nonlocal turn_ends
        if time.perf_counter() > turn_ends:
            time.sleep(1e-6)  # long enough for a waiting thread to wake up and take it
            turn_ends = time.perf_counter() + _LONGEST_TURN

    if sys.getprofile() is not None:  # do not replace the user's profiler
        yield
        return
    sys.setprofile(on_each_call)
    try:
        yield
    finally:
        sys.setprofile(None)
