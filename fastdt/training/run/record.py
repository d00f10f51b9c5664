"""What a run's folder says about its policy. Reading this needs no PyTorch."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from fastdt._util.plain_data import convert
from fastdt.checkpoint import FILE_NAME
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.training.parts.steps import affordable

STATE, BEST, LATEST = "state.safetensors", "best.safetensors", "latest.safetensors"
HEADER_KEY, SEEN = "fastdt_run", "seen_episodes"
_HASHED_STEPS = 4
_EPISODES_AT_ONCE = 4096


class RunRecord(NamedTuple):
    settings: dict[str, Any]
    seen_episodes: Array | None  # the `episode_hashes` of those that it trained on, if known


def read_record(source: str | os.PathLike[str]) -> RunRecord | None:
    """For a run's folder or one of its policies. Any other checkpoint has none."""
    path = Path(source).expanduser()
    file = path.with_name(STATE) if path.name in (FILE_NAME, BEST, LATEST) else path / STATE
    if not file.is_file():
        return None
    try:
        with safe_open(file, "numpy") as stored:
            header = json.loads(stored.metadata()[HEADER_KEY])
            seen = stored.get_tensor(SEEN) if SEEN in stored.keys() else None  # noqa: SIM118
        return RunRecord(convert("settings", header["settings"], dict[str, Any]), seen)
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{file} is truncated or damaged ({error})") from None


def episode_hashes(data: TrajectoryBuffer) -> Array:
    """A number for each episode, from its length and last steps, that finds it in another file.

    A step's values are sorted first, so the order of a table's columns does not matter.
    """
    windows, hashes = data.dataset(_HASHED_STEPS, anchor="end", normalize=False), []
    last_steps = data.episodes.lengths.cumsum() - 1
    size = max(affordable(data, _HASHED_STEPS * _EPISODES_AT_ONCE) // _HASHED_STEPS, 1)
    for first in range(0, len(last_steps), size):
        batch = windows.batch(last_steps[first : first + size])
        arrays = batch.observations, batch.actions, batch.timesteps
        values = [np.sort(x.reshape(*batch.mask.shape, -1), kind="stable") for x in arrays]
        for rows in zip(*values, strict=True):
            hashes.append(hashlib.blake2b(b"".join(map(bytes, rows)), digest_size=8).digest())
    return np.frombuffer(bytearray().join(hashes), np.int64)
