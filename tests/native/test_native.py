"""Builds the C++ core without Python, and runs its checks under sanitizers and on Arm."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from fastdt.compiler.binary import encode
from fastdt.compiler.evaluator import Evaluator
from fastdt.compiler.ops import Op
from fastdt.compiler.rules import EpisodeRules
from fastdt.spec import ActingSpec, ModelSpec
from tests.compiler.random_programs import N_ACTIONS, STATE_SIZE, Generator
from tests.episodes import assert_close

CSRC = Path(__file__).parents[2] / "csrc"
SOURCES = [
    *CSRC.glob("simd/*.cpp"),
    *CSRC.glob("threads/*.cpp"),
    *CSRC.glob("program/*.cpp"),
    *CSRC.glob("engine/*.cpp"),
    *CSRC.glob("buffer/*.cpp"),
    *Path(__file__).parent.glob("*.cpp"),
]


def write_policies(folder):
    """Random programs, which between them have every op, and the actions that Python gets."""
    spec = ModelSpec((STATE_SIZE,), N_ACTIONS, head="linear")
    rules, expected, kinds = EpisodeRules.of(spec, ActingSpec()), {}, set()
    for seed in count():
        program = replace(Generator(seed).program(), rules=rules)
        if new := {type(op) for stage in program.stages.values() for op in stage.ops} - kinds:
            kinds |= new
            (file := folder / f"{seed}.program").write_bytes(encode(program))
            evaluator, actions = Evaluator(program), [np.zeros(N_ACTIONS)]
            for _ in range(8):
                actions.append(evaluator.step(np.r_[actions[-1], 1, np.ones(STATE_SIZE)]))
            expected[file] = np.ravel(actions[1:])
        if kinds == set(get_args(Op)):
            return expected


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
    expected = write_policies(folder)
    result = subprocess.run(
        [*launcher, folder / "check", *expected], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    lines = "buffer agrees", "training agrees", "beams agree", "threads agree"
    assert all(line in result.stdout for line in lines)
    printed = [
        line.split()[1:] for line in result.stdout.splitlines() if line.startswith("actions")
    ]
    assert_close(np.array(printed, float), list(expected.values()))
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
