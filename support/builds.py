"""The configurations in which tests and benchmarks build the C++, and how its programs are run."""

import functools
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLCHAIN = f"-DCMAKE_TOOLCHAIN_FILE={ROOT}/cmake/aarch64-linux-gnu.cmake"
EMULATOR = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def sanitized(sanitizers):
    flags = f"-O1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    return ["-DCMAKE_BUILD_TYPE=Debug", *(f"-DCMAKE_{x}_FLAGS_DEBUG={flags}" for x in ("C", "CXX"))]


CONFIGURATIONS = {
    "release": ["-DFASTDT_BUILD_EXAMPLES=ON", "-DFASTDT_BUILD_BENCHMARKS=ON"],
    "aarch64": [TOOLCHAIN],
    "address": sanitized("address,undefined,float-cast-overflow"),
    "thread": sanitized("thread"),
}


def run(*command, **options):
    """The output of a command that must succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"status {result.returncode}: {result.stdout}{result.stderr}"
    return result.stdout


def cmake(*arguments):
    return run(shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake", *arguments)


def make(folder, *targets):
    cmake("--build", folder, f"-j{os.cpu_count()}", "--target", *(targets or ["all"]))


@functools.cache
def configured(configuration):
    """Its folder outlasts the run, so that the next compiles only what has changed."""
    if configuration == "aarch64":
        for tool in ("aarch64-linux-gnu-g++", EMULATOR[0]):
            if not shutil.which(tool):
                pytest.skip(f"needs {tool}")
    folder = ROOT / "build" / "native" / configuration
    (folder / "CMakeCache.txt").unlink(missing_ok=True)  # it would outlive a change of $CXX
    options = ["-DFASTDT_BUILD_TESTS=ON", f"-DCMAKE_RUNTIME_OUTPUT_DIRECTORY={folder}/bin"]
    cmake("-S", ROOT, "-B", folder, *options, *CONFIGURATIONS[configuration])
    return folder


def launcher(configuration):
    return EMULATOR if configuration == "aarch64" else []


@functools.cache
def built(target, configuration="release"):
    """The file of a test's or a benchmark's CMake target."""
    make(folder := configured(configuration), target)
    return folder / "bin" / target
