"""The jobs of each stage, the most valuable stage first. Each takes whether this is a rehearsal."""

import subprocess
import sys
from collections.abc import Callable

from benchmarks.gpu.jobs import PYTEST, Job

_SPEED = "benchmarks/gpu/test_speed.py"
_HEADLINE = f"{_SPEED}::test_act[gym_paced]"
_EPISODE = "tests/kernels/test_engine.py::test_variant_equals_the_model[{}]"
_N_SHARDS = 12  # compiling kernels takes most of a test's time, and one core

_KERNEL_TESTS = [
    f"tests/kernels/test_{name}.py"
    for name in ("norm", "attention", "embed", "gates", "linear", "decode_attention", "mlp")
]
_ENGINE_TESTS = [
    *map(_EPISODE.format, ["gym", "sliding", "small_image"]),
    "tests/kernels/test_memory.py::test_a_step_given_again_leaves_no_trace",
    "tests/kernels/test_beams.py::test_a_greedy_run_waits_once_and_can_be_extended",
]


def _collect(*arguments: str) -> list[str]:
    command = [*PYTEST, "--collect-only", *arguments]
    listing = subprocess.run(command, capture_output=True, text=True)
    if listing.returncode:
        sys.exit(listing.stdout[-3000:] + listing.stderr)
    return [line for line in listing.stdout.splitlines() if "::" in line]


def _one_job_each(tests: list[str]) -> list[Job]:
    return [Job(test.partition("::test_")[2], [test]) for test in tests]


def first(rehearsal: bool) -> list[Job]:
    return _one_job_each([_HEADLINE, _EPISODE.format("gym")])


def benchmarks(rehearsal: bool) -> list[Job]:
    return _one_job_each([test for test in _collect(_SPEED) if test != _HEADLINE])


def tests(rehearsal: bool) -> list[Job]:
    listed = _collect("benchmarks/gpu/test_peers.py", "tests/kernels", "-k", "not test_compile")
    if rehearsal:  # `make test` runs them all in the interpreter
        listed = listed[-_N_SHARDS:]
    return [Job(f"tests {i + 1}", listed[i::_N_SHARDS]) for i in range(_N_SHARDS)]


def training(rehearsal: bool) -> list[Job]:
    timed = _one_job_each(_collect("benchmarks/gpu/test_training.py"))
    return [*timed, Job("training tests", ["tests/training/test_gpu.py"])]


def tuning(rehearsal: bool) -> list[Job]:
    return _one_job_each(_collect("benchmarks/gpu/test_tuning.py"))


def sanitizers(rehearsal: bool) -> list[Job]:
    def job(tool: str, name: str, tests: list[str], **variables: str) -> Job:
        wrapper = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        wrapper += ["--kernel-name", "regex=^_[a-z_]+_kernel$"]  # fastdt's, and not PyTorch's
        if tool == "memcheck":  # CUDA's libraries probe the driver with calls that may fail
            wrapper += ["--report-api-errors", "no"]
        wrapper = [] if rehearsal else wrapper
        arguments = [*tests, "-k", "not 32_bits"]
        advisory = tool == "racecheck"  # it flags Triton's own reductions
        return Job(f"{tool} {name}", arguments, wrapper, [*variables.items()], advisory)

    return [
        # Without PyTorch's cache an overrun leaves its allocation, but graphs cannot be captured.
        *(
            job("memcheck", file, [file], PYTORCH_NO_CUDA_MEMORY_CACHING="1")
            for file in _KERNEL_TESTS
        ),
        job("memcheck", "engine", _ENGINE_TESTS),
        job("racecheck", "engine", _ENGINE_TESTS),
    ]


STAGES: dict[str, Callable[[bool], list[Job]]] = {
    stage.__name__: stage for stage in (first, benchmarks, tests, training, tuning, sanitizers)
}
