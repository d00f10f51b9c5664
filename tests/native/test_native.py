"""Builds the C++ core without Python, and runs its checks under sanitizers and on Arm."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
SOURCES = [
    *CSRC.glob("simd/*.cpp"),
    *CSRC.glob("threads/*.cpp"),
    *CSRC.glob("program/*.cpp"),
    *CSRC.glob("engine/*.cpp"),
    *CSRC.glob("buffer/*.cpp"),
    *Path(__file__).parent.glob("*.cpp"),
]


def build_and_run(folder, compiler, flags, launcher=(), uninstrumented=()):
    def compile_one(source):
        options = [] if source.stem in uninstrumented else flags
        built = folder / f"{source.parent.name}-{source.stem}.o"
        command = [compiler, "-std=c++20", "-O1", f"-I{CSRC}", *options, "-c", source, "-o", built]
        subprocess.run(command, check=True)
        return built

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, SOURCES))
    subprocess.run([compiler, *flags, *objects, "-pthread", "-o", folder / "check"], check=True)
    result = subprocess.run([*launcher, folder / "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = "buffer agrees", "training agrees", "beams agree", "threads agree"
    assert all(line in result.stdout for line in lines)
    return result.stdout


@pytest.mark.parametrize("sanitizers", ["address,undefined,float-cast-overflow", "thread"])
def test_core_is_clean_under_sanitizers(tmp_path, sanitizers):
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    # Kernels read lanes past a row's end and discard them, also where another thread is writing.
    kernels = ("baseline", "avx2", "avx512", "avx512_bf16") if sanitizers == "thread" else ()
    build_and_run(tmp_path, os.environ.get("CXX", "c++"), flags, uninstrumented=kernels)


def test_neon_kernels_under_emulation(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip(f"needs {compiler} and {emulator}")
    assert "neon kernels agree" in build_and_run(tmp_path, compiler, ["-static"], [emulator])
