"""How soon a step could be on this machine: reading its weights once, or its bare arithmetic."""

import ctypes
import functools
import mmap
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_policy
from fastdt.compiler.ops import Conv, Linear
from fastdt.compiler.program import Stage
from fastdt.latency import Stopwatch


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cpp"), Path(folder, "limits.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(
            [*os.environ.get("CXX", "c++").split(), *flags, source, "-o", built], check=True
        )
        return ctypes.CDLL(str(built))


def _time(function: str, amount: int, n_bytes: int, case: Case) -> float:
    """The median microseconds when the case's threads each do their share, at the case's pace."""
    routine = getattr(_library(), function)
    routine.argtypes = ctypes.c_void_p, ctypes.c_size_t

    def share(core: int) -> float:
        os.sched_setaffinity(0, {core})
        memory = mmap.mmap(-1, n_bytes + (4 << 20), mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        floats = np.frombuffer(memory, np.float32)
        floats[:] = 0.5
        start = floats.ctypes.data + -floats.ctypes.data % (2 << 20)
        watch = Stopwatch(routine)
        for _ in range(60):
            if case.pause:  # until a moment that all threads share, so that they compete for memory
                time.sleep(case.pause - time.monotonic() % case.pause)
            watch.act(start, amount // case.threads)
        return statistics.median(watch.samples)

    with ThreadPoolExecutor(case.threads) as pool:
        return max(pool.map(share, sorted(os.sched_getaffinity(0))[: case.threads]))


def hardware_limit(
    checkpoint: Checkpoint, case: Case, with_caches: bool = False
) -> tuple[str, float]:
    """The slower of the two limits, and its microseconds.

    Both count the matrices that are left after fastdt's folding, as dense, and no attention.
    `with_caches` also counts reading one environment's keys and values.
    """
    spec = checkpoint.model
    program = compile_policy(spec, checkpoint.weights)

    def weights(stage: Stage) -> int:
        return sum(op.weight.size for op in stage.ops if isinstance(op, Linear | Conv))

    def per_row(stage: Stage) -> int:
        convs = (op for op in stage.ops if isinstance(op, Conv))
        return weights(stage) + sum(op.weight.size * (len(op.origins) - 1) for op in convs)

    # A pause hides the rebuild of all but the step's own tokens.
    window_rows = spec.tokens_per_step if case.pause else spec.tokens_per_step * spec.context - 1
    rows = [
        (program.encode, 1),
        (program.token, spec.tokens_per_step),
        (program.window, window_rows),
        (program.final, 1),
    ]
    n_bytes = 4 * sum(weights(stage) for stage, _ in rows)
    if with_caches:
        n_bytes += 4 * 2 * spec.n_layers * spec.context * spec.tokens_per_step * spec.width
    n_products = (case.num_envs or 1) * sum(per_row(stage) * count for stage, count in rows)
    limits = {
        f"reading {n_bytes / 1e6:.1f} MB": _time("read_once", n_bytes, n_bytes, case),
        f"{n_products / 1e6:.1f} M multiply-adds": _time("multiply_add", n_products, 0, case),
    }
    return max(limits.items(), key=lambda item: item[1])
