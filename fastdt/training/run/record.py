"""What a run's folder says about its policy. Reading this needs no PyTorch."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from safetensors import SafetensorError, safe_open

from fastdt._util.plain_data import PlainData, convert
from fastdt.checkpoint import FILE_NAME, Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array, as_parts
from fastdt.data.episodes import Episode
from fastdt.training.parts.matching import policy_columns
from fastdt.training.parts.steps import side_by_side

STATE, BEST, LATEST = "state.safetensors", "best.safetensors", "latest.safetensors"
HEADER_KEY = "fastdt_run"
_ARRAYS = "seen", "discarded", "held_out"


@dataclass(frozen=True)
class DataRecord(PlainData):
    """How an offline run used its dataset."""

    seen: Any  # the `episode_hashes` of all that the policy was trained on, in earlier runs too
    discarded: Any  # and of those that `best_fraction` left out
    held_out: Any  # the indices of the validation episodes, among those that were kept
    is_complete: bool  # false if it began from a policy whose own episodes are not known
    has_reward_function: bool
    env_time_limit: int | None

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Its entry in the state's header, and its tensors."""
        plain = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        return plain, {f"data.{name}": getattr(self, name) for name in _ARRAYS}

    @classmethod
    def read(cls, header: dict[str, Any], tensor: Callable[[str], Any]) -> Self | None:
        if "data" not in header:
            return None
        arrays = {name: np.ravel(tensor(f"data.{name}")).astype(np.int64) for name in _ARRAYS}
        return cls(**header["data"] | arrays)


class RunRecord(NamedTuple):
    settings: dict[str, Any]
    data_fingerprint: str
    data: DataRecord | None
    init_fingerprint: str | None


def read_record(source: object) -> RunRecord | None:
    """For the path of a run's folder or of one of its policies. Anything else has none."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    file = path.with_name(STATE) if path.name in (FILE_NAME, BEST, LATEST) else path / STATE
    if not file.is_file():
        return None
    try:
        with safe_open(file, "numpy") as stored:
            header = json.loads(stored.metadata()[HEADER_KEY])
            return RunRecord(
                convert("settings", header["settings"], dict[str, Any]),
                convert("data_fingerprint", header["data_fingerprint"], str),
                DataRecord.read(header, stored.get_tensor),
                convert("init_fingerprint", header.get("init_fingerprint"), str | None),
            )
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{file} is truncated or damaged ({error})") from None


class EpisodeHasher:
    """A number for each episode, which finds it in another file.

    Columns are hashed in the order that a policy reads them. For training that is the data's own.
    """

    def __init__(self, data: TrajectoryBuffer, policy: Checkpoint | None = None) -> None:
        spaces = data.layout.observation_spaces
        self._images = {space.name for space in spaces if space.kind == "image"}
        own_order = slice(None), slice(None)
        self._observed, self._acted = policy_columns(data, policy) if policy else own_order
        self._digests = bytearray()

    def add(self, episode: Episode) -> None:
        parts, n_steps = as_parts("observations", episode.observations), len(episode.actions)
        # The first and last images are enough to tell apart episodes with the same actions.
        arrays = [x[[0, n_steps - 1]] for name, x in parts.items() if name in self._images]
        if others := [x[:n_steps] for name, x in parts.items() if name not in self._images]:
            arrays.append(side_by_side(others)[:, self._observed])
        arrays.append(side_by_side([episode.actions])[:, self._acted])
        self._digests += hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()[:8]

    def hashes(self) -> Array:
        return np.frombuffer(self._digests, np.int64).copy()


def episode_hashes(data: TrajectoryBuffer, policy: Checkpoint | None = None) -> Array:
    hasher = EpisodeHasher(data, policy)
    for index in range(data.n_episodes):
        hasher.add(data.episode(index))
    return hasher.hashes()
