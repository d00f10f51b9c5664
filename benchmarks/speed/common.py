"""What the benchmarks on the CPU share."""

import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from benchmarks.harness import Contender, timed
from fastdt.latency import Latency

Results = dict[Contender, Latency]
RUNTIMES = ("onnx", "onnxruntime", "openvino")
_PRELUDE = """
import atexit, sys
def megabytes(field):
    return int(open("/proc/self/status").read().split(f"{field}:")[1].split()[0]) * 1024 / 1e6
figures = []
atexit.register(lambda: print("\\n", *figures, megabytes("VmHWM")))
"""


def run_script(script: str, *arguments: str | Path, cwd: Path | None = None) -> list[float]:
    """A new process's seconds, the numbers that it adds to `figures`, and its peak megabytes."""
    command = [sys.executable, "-c", _PRELUDE + script, *arguments]
    seconds, output = timed(subprocess.check_output, command, cwd=cwd, text=True)
    return [seconds, *map(float, output.splitlines()[-1].split())]


def require(*packages: str) -> None:
    for package in packages:
        pytest.importorskip(package, reason=f"{package} is not installed: run `make bench`")


@contextmanager
def confined_to(n_cores: int) -> Iterator[None]:
    """Restricts every thread of this process to the same cores."""

    def confine(cores: Collection[int]) -> None:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    allowed = os.sched_getaffinity(0)
    if len(allowed) < n_cores:
        pytest.skip(f"this case needs {n_cores} cores")
    confine(sorted(allowed)[:n_cores])
    try:
        yield
    finally:
        confine(allowed)


def fastest_setups(results: Results) -> Results:
    """Each runtime's fastest set-up in each precision. The fastest of all is first."""
    best: dict[tuple[str, str], Contender] = {}
    for name in sorted(results, key=lambda name: results[name].p50):
        best.setdefault((name.runtime, name.precision), name)
    return {name: results[name] for name in best.values()}
