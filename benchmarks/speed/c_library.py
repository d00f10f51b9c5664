"""Runs c_library.cpp."""

from itertools import islice
from pathlib import Path

import numpy as np

from fastdt import Policy
from fastdt.latency import synthetic_inputs
from support.builds import built, run

UNTIMED_CALLS = 50  # as in c_library.cpp
_PRECISIONS = "float32", "bfloat16", "int16", "int8"  # in the order of fastdt_precision


def c_calls(
    file: Path,
    n_calls: int,
    *,
    pause: float = 0,
    period: float = 0,
    n_swaps: int = 0,
    precision: str = "float32",
    num_envs: int | None = None,
) -> list[list[float]]:
    """Each call's microseconds and how late it started. A call that fails raises."""
    if not (steps := file.with_suffix(".steps")).exists():
        rows = []
        for obs, reward in islice(synthetic_inputs(Policy.load(file).checkpoint, num_envs), 16):
            arrays = obs.values() if isinstance(obs, dict) else [obs]
            flat = np.hstack([np.reshape(x, (num_envs or 1, -1)) for x in arrays])
            rows.append(np.r_[np.ravel(reward)[0], flat.ravel()])
        np.float32(rows).tofile(steps)
    pace = round(1e6 * pause), round(1e6 * period)
    options = _PRECISIONS.index(precision), num_envs or 1
    output = run(built("c_library"), file, steps, n_calls, *pace, n_swaps, *options)
    return np.loadtxt(output.splitlines(), ndmin=2).tolist()
