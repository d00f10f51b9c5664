"""The one way in which the benchmarks time things, built on the timer of `fastdt bench`.

Contenders take turns for several rounds, so that a noisy second slows all of them alike.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import count, repeat
from pathlib import Path
from statistics import median
from subprocess import PIPE, CalledProcessError, Popen
from typing import Any, NamedTuple

from fastdt.latency import Latency, Stopwatch

Inputs = Iterator[tuple[Any, Any]]  # of (observation, reward)

SETTLE = 0.05  # seconds in which the previous contender's threads stop spinning


class Contender(NamedTuple):
    runtime: str
    setup: str
    precision: str = "float32"


class Schedule(NamedTuple):
    rounds: int
    seconds: float = 0  # A turn lasts at least this long,
    calls: int = 1  # and makes at least this many calls.
    settle: float = 0  # seconds of sleep before each turn
    # The other contenders have evicted the CPU's caches. Either of these lets them refill.
    warm_up: bool = False  # one untimed call before each turn
    discard: int = 0  # samples at the start of each turn, but at most half of them


ACTING = Schedule(5, 0.25, calls=12, settle=SETTLE, discard=5)
HEAT = ACTING._replace(rounds=2, seconds=0.04, calls=4, discard=2)  # finds who needs a longer look
BRIEF_ACTING = ACTING._replace(seconds=0.05, calls=2)
BUFFER = Schedule(7, 0.1, warm_up=True)
BRIEF_BUFFER = BUFFER._replace(seconds=0.05)
TRAINING = Schedule(5, 1, settle=SETTLE)


def timed(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    watch = Stopwatch(lambda *_: call(*args, **kwargs))
    result = watch.act(None, None)
    return watch.samples[0] / 1e6, result


def take_turns[Name, Sample](
    turns: Mapping[Name, Callable[[], Iterable[Sample]]], rounds: int, settle: float = 0
) -> dict[Name, list[Sample]]:
    """Runs each contender's turn once a round, and pools the samples that its turns give."""
    samples: dict[Name, list[Sample]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            if settle:
                time.sleep(settle)
            samples[name] += turn()
    return samples


def _microseconds[Name](
    watches: Mapping[Name, Stopwatch], inputs: Inputs, pause: float, schedule: Schedule
) -> dict[Name, list[float]]:
    def turn(watch: Stopwatch) -> list[float]:
        if schedule.warm_up:
            watch.act(*next(inputs))
        watch.pause, watch.samples = pause, []
        deadline = time.perf_counter() + schedule.seconds
        while time.perf_counter() < deadline or len(watch.samples) < schedule.calls:
            watch.act(*next(inputs))
        return watch.samples[min(schedule.discard, len(watch.samples) // 2) :]

    turns = {name: partial(turn, watch) for name, watch in watches.items()}
    return take_turns(turns, schedule.rounds, schedule.settle)


def latencies[Name](
    watches: Mapping[Name, Stopwatch], inputs: Inputs, pause: float, schedule: Schedule
) -> dict[Name, Latency]:
    """Times each `act`, with `pause` seconds between calls. Each watch holds its first call."""
    first_calls = {name: watch.samples[0] for name, watch in watches.items()}
    samples = _microseconds(watches, inputs, pause, schedule)
    return {name: Latency.of(samples[name], first_calls[name]) for name in watches}


def median_seconds(calls: Mapping[str, Callable[[], Any]], schedule: Schedule) -> dict[str, float]:
    """Freeing a call's result is not timed."""
    watches = {name: Stopwatch(lambda *_, call=call: call()) for name, call in calls.items()}
    samples = _microseconds(watches, repeat((None, None)), 0, schedule)
    return {name: median(each) / 1e6 for name, each in samples.items()}


def median_update_seconds(
    updates: Mapping[str, Callable[[int], Any]], schedule: Schedule = TRAINING
) -> dict[str, float]:
    """Each update function takes the step's number. Step 0 is not timed."""
    calls = {name: map(update, count()).__next__ for name, update in updates.items()}
    for call in calls.values():
        call()
    return median_seconds(calls, schedule)


def _serve(module: str, name: str) -> None:
    """Answers each line of arguments with a line that holds the function's result."""
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # Libraries log to the standard output.
        function = getattr(import_module(module), name)
        for line in sys.stdin:
            print(json.dumps(function(*json.loads(line))), file=replies)


@contextmanager
def served_by(python: str, function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """A module's function, in a process of that Python that lasts from call to call.

    The arguments and the result pass as JSON.
    """
    script = f"from {__name__} import _serve; _serve{function.__module__, function.__name__}"
    command, root = [python, "-c", script], Path(__file__).parents[1]
    with Popen(command, stdin=PIPE, stdout=PIPE, cwd=root, text=True) as process:

        def call(*arguments: Any) -> Any:
            print(json.dumps(arguments), file=process.stdin, flush=True)
            if reply := process.stdout.readline():
                return json.loads(reply)
            raise CalledProcessError(process.wait(), command)

        yield call


def in_subprocess(python: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with served_by(python, function) as call:
        return call(*arguments)
