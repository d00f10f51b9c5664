"""The least time that a step could take here: reading its weights once, or its multiply-adds."""

import ctypes
import functools
import math
import mmap
import os
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from benchmarks.cases import Case
from fastdt.engines import Precision
from fastdt.latency import Stopwatch
from fastdt.spec import ModelSpec
from support.builds import built

NEAR_LIMIT = 1.25  # a step within this factor of its limit passes, whatever its speed-up


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(built("limits"))


def _time(function: str, amount: int, n_bytes: int, case: Case) -> float:
    """The median microseconds when the case's threads each do their share.

    Nothing sleeps. A pause counts as time in which to bring the weights as near as they fit.
    """
    routine, warm = getattr(_library(), function), _library().warm
    routine.argtypes = warm.argtypes = ctypes.c_void_p, ctypes.c_size_t
    together = threading.Barrier(case.threads)

    def share(core: int) -> float:
        os.sched_setaffinity(0, {core})
        memory = mmap.mmap(-1, n_bytes + (4 << 20), mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        floats = np.frombuffer(memory, np.float32)
        floats[:] = 0.5
        start = floats.ctypes.data + -floats.ctypes.data % (2 << 20)
        watch = Stopwatch(routine)
        for _ in range(60):
            if case.pause:
                warm(start, n_bytes // case.threads)
            together.wait()  # so that the threads compete for memory
            watch.act(start, amount // case.threads)
        return statistics.median(watch.samples)

    with ThreadPoolExecutor(case.threads) as pool:
        return max(pool.map(share, sorted(os.sched_getaffinity(0))[: case.threads]))


def step_work(spec: ModelSpec, paced: bool) -> tuple[int, int]:
    """The weights that one environment's step must read, and its multiply-adds.

    Only dense matrices count, and attention itself does not. The counts follow from the sizes
    alone, and assume every exact saving that is known, whether or not fastdt makes it.
    """
    square = spec.width**2
    # With one head, the query and key matrices fold into one, as do the value and output matrices.
    folded = spec.n_heads == 1 and not spec.scores_by_distance
    qkv, attention_out = (2 * square, 0) if folded else (3 * square, square)
    gates = 12 * square if spec.gated else 0
    after_attention = attention_out + 2 * spec.width * spec.hidden_width + gates

    # Older tokens cost nothing if a pause hides their prefill, or if attention slides.
    new = spec.tokens_per_step
    window = new if paced or spec.attention == "sliding" else new * spec.context - 1
    # A token's first projection is reused, unless its embedding changes as the window moves.
    first_layer = window if spec.positions_follow_window else new
    tokens = [window] * (spec.n_layers - 1) + [1]  # the last layer serves only the newest token

    # Pairs of a matrix's size and the number of rows that it multiplies.
    n_inputs = spec.action_token * spec.n_actions + spec.return_token
    n_features = spec.n_state_features
    matrices = [((n_inputs + spec.n_outputs) * spec.width, 1)]
    widths = [n_features, *(layer.width for layer in spec.dense), spec.width]
    matrices += [(before * after, 1) for before, after in pairwise(widths)]
    for part in spec.state_parts:
        for conv, (before, after) in zip(part.convs, pairwise(part.feature_shapes), strict=True):
            matrices.append((conv.channels * before[0] * conv.kernel**2, math.prod(after[1:])))
    for layer, n in enumerate(tokens):
        matrices += [(qkv, n if layer else min(n, first_layer)), (after_attention, n)]
    return sum(size for size, _ in matrices), sum(size * rows for size, rows in matrices)


def hardware_limit(
    spec: ModelSpec, case: Case, precision: Precision, with_caches: bool = False
) -> tuple[str, float]:
    """The slower of the two limits, and its microseconds.

    Every value and product counts as narrow, even those that fastdt keeps in float32.
    `with_caches` also counts reading one environment's keys and values.
    """
    n_values, n_products = step_work(spec, paced=case.pause > 0)
    if with_caches:
        n_values += 2 * spec.n_layers * spec.context * spec.tokens_per_step * spec.width
    n_bytes, n_products = np.dtype(precision).itemsize * n_values, n_products * (case.num_envs or 1)
    limits = {
        f"{n_bytes / 1e6:.1f} MB": _time("read_once", n_bytes, n_bytes, case),
        f"{n_products / 1e6:,.1f} M MACs": _time(f"multiply_add_{precision}", n_products, 0, case),
    }
    return max(limits.items(), key=lambda item: item[1])
