"""Runs one pytest process, so that a crash or a hang loses no other job's results."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_TRACEBACK_LINES = 40  # the log has the rest


class Job(NamedTuple):
    name: str
    arguments: Sequence[str]  # pytest's
    wrapper: Sequence[str] = ()  # a command that runs pytest
    variables: Sequence[tuple[str, str]] = ()
    advisory: bool = False  # whether a failure is reported without failing the check


class Row(NamedTuple):
    name: str
    verdict: str
    seconds: float
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict} {self.name} ({self.seconds:.0f} s)\n{indent(self.detail, '    ')}"


def run(job: Job, logs: Path, seconds: int) -> Row:
    start, stem = time.monotonic(), re.sub(r"\W+", "_", job.name)
    log, figures = logs / f"{stem}.log", logs / f"{stem}.json"
    command = [*job.wrapper, *PYTEST, *job.arguments, f"--benchmark-json={figures}"]
    if not shutil.which(command[0]):
        return Row(job.name, "FAIL", 0, f"{command[0]} is not on the PATH")
    status = _execute(command, dict(job.variables), log, seconds)

    lines = log.read_text(errors="replace").strip().splitlines()
    measured = json.loads(figures.read_text() or "{}") if figures.exists() else {}
    summaries = [each["extra_info"].get("summary", "") for each in measured.get("benchmarks", [])]
    detail = summaries or lines[-1:]
    missed_target = summaries and any("Failed: target missed" in line for line in lines)
    if status and not missed_target:
        detail = lines[-_TRACEBACK_LINES:] + ["ran out of time"] * (status < 0)
    verdict = "pass" if status == 0 else "note" if job.advisory else "FAIL"
    return Row(job.name, verdict, time.monotonic() - start, "\n".join(detail))


def wait_for_other_jobs() -> None:
    """A benchmark calls this once it has compiled. It then runs alone, until its process ends."""
    if lock := os.environ.get("FASTDT_TURN_LOCK"):
        fcntl.flock(int(lock), fcntl.LOCK_UN)
        fcntl.flock(int(lock), fcntl.LOCK_EX)


def _execute(command: list[str], variables: dict[str, str], log: Path, seconds: int) -> int:
    """The process holds a shared lock, which `wait_for_other_jobs` makes exclusive."""
    with log.open("w") as file, log.with_name("turn.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        # Many jobs run at once, so none gets a pool of threads.
        variables |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        process = subprocess.Popen(
            command,
            stdout=file,
            stderr=file,
            env=os.environ | variables | {"FASTDT_TURN_LOCK": str(lock.fileno())},
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # so that pytest reports its failures so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            return -signal.SIGINT
        finally:
            with suppress(ProcessLookupError):  # its children too, which would disturb timings
                os.killpg(process.pid, signal.SIGKILL)
