"""`make gpu-check`: the GPU tests, the sanitizers and the GPU benchmarks, as one table.

Logs and the benchmarks' JSON go to the folder named by the first argument.
"""

import fcntl
import json
import operator
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# These leave most of a minute of the eight for the build.
CHECK_SECONDS = 290  # for the tests, and for the benchmarks to prepare
TIMING_SECONDS = 130  # more, for those that have prepared to take their turns
N_SHARDS = 8  # compiling kernels takes most of a test's time, and one core

KERNEL_TESTS = [
    f"tests/kernels/test_{name}.py"
    for name in ("attention", "embed", "gates", "linear", "lookback", "mlp", "norm")
]
ENGINE_TESTS = [
    *(
        f"tests/kernels/test_engine.py::test_variant_equals_the_model[{variant}]"
        for variant in ("gym", "sliding", "small_image")
    ),
    "tests/kernels/test_memory.py::test_a_step_given_again_leaves_no_trace",
    "tests/kernels/test_beams.py::test_a_greedy_run_waits_once_and_can_be_extended",
]


class Row(NamedTuple):
    name: str
    passed: bool
    detail: str


Job = Callable[[], Row]


def ends(process: subprocess.Popen[bytes], seconds: int) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.poll() is not None


def run(name: str, command: list[str], folder: Path, **settings: str) -> Row:
    """The process holds a shared lock until it ends, or asks to be timed: see `wait_for_quiet`."""
    if not shutil.which(command[0]):
        return Row(name, False, f"{command[0]} is not on the PATH")
    log = folder / f"{name.replace(' ', '_')}.log"
    with log.open("w") as file, (folder / "turn.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        settings["FASTDT_TURN_LOCK"] = str(lock.fileno())
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=os.environ | settings,
            pass_fds=[lock.fileno()], start_new_session=True,
        )  # fmt: skip
        try:
            in_time = ends(process, CHECK_SECONDS)
            if not in_time and os.lseek(lock.fileno(), 0, os.SEEK_CUR):  # it wrote "prepared"
                in_time = ends(process, TIMING_SECONDS)
            if not in_time:
                os.killpg(process.pid, signal.SIGINT)  # so that pytest reports its failures
                ends(process, 5)
                return Row(name, False, "ran out of time")
        finally:
            if process.poll() is None:  # with its children, which would disturb the timings
                os.killpg(process.pid, signal.SIGKILL)
    return Row(
        name, process.returncode == 0, log.read_text().strip().rpartition("\n")[2].strip("= ")
    )


def collect(*arguments: str) -> list[str]:
    listing = subprocess.run(
        [*PYTEST, "--collect-only", *arguments], capture_output=True, text=True
    )
    if listing.returncode:
        sys.exit(listing.stdout + listing.stderr)
    return [line for line in listing.stdout.splitlines() if "::" in line]


def sanitized(tool: str, tests: list[str]) -> list[str]:
    # CUDA's libraries probe the driver with calls that may fail; PyTorch raises on the others.
    probes = ["--report-api-errors", "no"] if tool == "memcheck" else []
    return ["compute-sanitizer", "--tool", tool, *probes, "--error-exitcode", "1", *PYTEST, *tests]


def checks(tests: list[str], folder: Path) -> Iterator[Job]:
    def job(name: str, command: list[str], **settings: str) -> Job:
        return partial(run, name, command, folder, OMP_NUM_THREADS="1", **settings)

    for i in range(N_SHARDS):
        yield job(f"tests {i + 1}", [*PYTEST, *tests[i::N_SHARDS]])
    kernels = [*KERNEL_TESTS, "-k", "not 32_bits"]
    # Without PyTorch's cache an overrun leaves its allocation, but graphs cannot be captured.
    yield job(
        "memcheck kernels", sanitized("memcheck", kernels), PYTORCH_NO_CUDA_MEMORY_CACHING="1"
    )
    yield job("racecheck kernels", sanitized("racecheck", kernels))
    for tool in ("memcheck", "racecheck"):
        yield job(f"{tool} engine", sanitized(tool, ENGINE_TESTS))


def measure(benchmark: str, folder: Path) -> Row:
    """In a process of its own, so that a crash or a hang loses no other case's figures."""
    name = benchmark.partition("[")[2].rstrip("]")
    results = folder / f"{name}.json"
    results.unlink(missing_ok=True)
    command = [*PYTEST, benchmark, f"--benchmark-json={results}"]
    row = run(name, command, folder, TORCHINDUCTOR_COMPILE_THREADS="1")
    if results.exists() and results.stat().st_size:
        for measured in json.loads(results.read_text())["benchmarks"]:
            row = row._replace(detail=measured["extra_info"]["summary"])
    return row


def main(folder: Path) -> None:
    if not torch.cuda.is_available():
        sys.exit("error: gpu-check needs an NVIDIA GPU, and a PyTorch that was built with CUDA")
    folder.mkdir(parents=True, exist_ok=True)
    listed = collect(
        *("tests/kernels", "tests/training/test_gpu.py", "benchmarks/test_gpu.py"),
        *("benchmarks/test_training.py", "-k", "not test_compile and not _update]"),
    )
    tests = [name for name in listed if name.startswith("tests")]
    jobs = [*checks(tests, folder)]
    jobs += (partial(measure, name, folder) for name in listed if name not in tests)
    with ThreadPoolExecutor(len(jobs)) as pool:
        rows = list(pool.map(operator.call, jobs))

    title = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; logs in {folder}"
    table = Table("check", "result", "detail", title=title, box=None)
    for row in rows:
        table.add_row(row.name, "pass" if row.passed else "FAIL", row.detail)
    Console(width=160, markup=False).print(table)
    sys.exit(not all(row.passed for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
