"""Tries EnvPool's options in another process, since it aborts or hangs over those it cannot use."""

import functools
import pickle
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

TIMEOUT_SECONDS = 60

_TRIAL = """
import pickle, sys, envpool, numpy
env_id, options = pickle.load(sys.stdin.buffer)
pool = envpool.make(env_id, "gymnasium", num_envs=1, **options)
pool.reset()
pool.step(numpy.array([pool.action_space.sample()]))
"""


def check_in_subprocess(env_id: str, options: Mapping[str, Any]) -> None:
    """Raises a ValueError unless such an environment can be made, reset and stepped."""
    if problem := _problem(pickle.dumps((env_id, dict(options)))):
        given = ", ".join(f"{name}={value!r}" for name, value in options.items())
        raise ValueError(f"EnvPool cannot run {env_id} with {given}: {problem}")


@functools.cache  # online training makes its environments again for each round
def _problem(arguments: bytes) -> str | None:
    command = [sys.executable, "-P", "-W", "ignore", "-c", _TRIAL]
    try:
        trial = subprocess.run(
            command, input=arguments, capture_output=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"its first step did not end within {TIMEOUT_SECONDS} s"
    if trial.returncode == 0:
        return None
    output = trial.stderr.decode(errors="replace").strip()
    if failed := re.search(r"Check failed: .*", output):  # a stack trace follows it
        return failed[0].strip()
    return output.rpartition("\n")[2] or f"it crashed with status {trial.returncode}"
