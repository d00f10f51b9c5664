"""What a running policy can tell about its control loop."""

import warnings
from dataclasses import dataclass

_MOST_NAMED = 8


@dataclass(frozen=True)
class Health:
    """Counts since `load`, `refresh` or `clear_health`. Times are in seconds."""

    steps: int  # calls that gave actions
    # From a call's arguments to its actions. A quantile is at most 3.2% too high.
    latency_p50: float
    latency_p99: float
    latency_p999: float
    latency_max: float
    deadline_misses: int  # calls that took longer than `load`'s deadline
    late_prefills: int  # calls that had to compute the window, or wait for the worker to
    dropped_frames: int  # steps without an observation
    out_of_range: dict[str, int]  # by channel: how often it was far outside the training data
    swaps: int  # that have taken over


class OutOfRangeWarning(RuntimeWarning):
    """An observation lies far outside the training data, so its action means little."""


def warn_out_of_range(counts: dict[str, int]) -> None:
    """The engine calls this from within `Policy.act`."""
    names = ", ".join(list(counts)[:_MOST_NAMED]) + ", ..." * (len(counts) > _MOST_NAMED)
    warnings.warn(
        f"far outside the training data: {names}. Check the sensors and their units. "
        "policy.health() counts such steps from now on",
        OutOfRangeWarning,
        stacklevel=3,
    )
