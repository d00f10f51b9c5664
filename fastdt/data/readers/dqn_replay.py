"""The DQN Replay dataset's Atari shards, which are dumps of Dopamine's replay ring.

Shard N is the gzipped .npy files `$store$_{observation,action,reward,terminal}_ckpt.N.gz`. It
holds one frame a step, and up to three blank steps that pad the start of each episode.
"""

import gzip
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastdt._util import pickles
from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array, as_flags, check_rows
from fastdt.data.episodes import EpisodeBlock, one_episode
from fastdt.data.layout import ATARI_STACK
from fastdt.data.readers import npz
from fastdt.data.readers.tables import Dataset

_FILE_NAME = re.compile(r"\$store\$_(?:observation|action|reward|terminal)_ckpt\.(\d+)\.gz")
_PADDING = ATARI_STACK - 1


@dataclass(frozen=True, order=True)
class Shard:
    folder: Path
    number: int

    def path(self, name: str) -> Path:
        return self.folder / f"{name}_ckpt.{self.number}.gz"

    def open(self, name: str) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path(name)))

    def read(self, name: str) -> Any:
        with self.open(name) as file:
            return npz.read_npy(self.path(name).name, file)

    def written_rows(self) -> list[range]:
        """The ring's rows in the order in which they were written."""
        with self.open("$store$_terminal") as file:
            size = npz.read_header(file)[0][0]
        check_fits_in_memory(f"shard {self.number}", 16 * size)
        added = int(self.read("add_count")) if self.path("add_count").exists() else size
        if added <= size:
            return [range(added)]
        cursor = added % size
        # A logged shard's last row is left from before the ring wrapped. It is skipped, because
        # reading it first would decompress the file twice.
        return [range(cursor)] if cursor == size - 1 else [range(cursor, size), range(cursor)]


def find_shards(path: Path) -> list[Shard]:
    """The shard that a file belongs to, or all those in a folder or in its `replay_logs`."""
    files = [*path.glob("*.gz"), *path.glob("replay_logs/*.gz")] if path.is_dir() else [path]
    matches = ((file.parent, _FILE_NAME.fullmatch(file.name)) for file in files)
    return sorted({Shard(folder, int(match[1])) for folder, match in matches if match})


def read(shards: list[Shard]) -> Dataset:
    steps = sum(len(rows) for shard in shards for rows in shard.written_rows())
    numbers = itertools.count()
    episodes = (episode for shard in shards for episode in _read_shard(shard, numbers))
    return Dataset(steps, episodes, discrete=True, split_by="terminal flags and the ends of shards")


def _read_shard(shard: Shard, numbers: Iterator[int]) -> Iterator[EpisodeBlock]:
    order = np.concatenate([np.arange(rows.start, rows.stop) for rows in shard.written_rows()])
    actions, rewards, terminals = (
        shard.read(f"$store$_{name}") for name in ("action", "reward", "terminal")
    )
    where = f" of shard {shard.number}"
    check_rows("action" + where, actions, len(terminals), "terminal")
    check_rows("reward" + where, rewards, len(terminals), "terminal")
    terminated = as_flags("terminal" + where, terminals[order])  # unwritten rows hold anything
    is_last = terminated.copy()
    if shard.path("episode_end_indices").exists():  # time-outs, in later versions of Dopamine
        with shard.open("episode_end_indices") as file:
            is_last |= np.isin(order, list(pickles.load(file)))

    with shard.open("$store$_observation") as file:
        shape, fortran, dtype = npz.read_header(file)
        if len(shape) != 3 or shape[0] != len(terminals) or dtype != np.uint8 or fortran:
            raise ValueError(
                f"observation{where} must be {len(terminals)} uint8 frames, "
                f"not {dtype} with shape {shape}"
            )
        start = file.tell()
        for rows in np.split(order, np.flatnonzero(is_last) + 1):
            frames = _read_frames(file, start, shape[1:], rows)
            blank = 0
            while blank < min(_PADDING, len(rows)) and not frames[_PADDING + blank].any():
                blank += 1
            if blank < len(rows):
                stacks = sliding_window_view(frames[blank:], ATARI_STACK, axis=0)  # [T, H, W, 4]
                rows = rows[blank:]
                yield one_episode(
                    next(numbers),
                    np.moveaxis(stacks, -1, 1),
                    actions[rows],
                    rewards[rows],
                    bool(terminals[rows[-1]]),
                )


def _read_frames(file: IO[bytes], start: int, shape: tuple[int, ...], rows: Array) -> Array:
    """The frames of these rows, which wrap at most once, after `_PADDING` blank ones."""
    frame_bytes = math.prod(shape)
    check_fits_in_memory("an episode", 2 * len(rows) * frame_bytes)
    pieces = [bytes(_PADDING * frame_bytes)]
    for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
        if len(run):
            file.seek(start + int(run[0]) * frame_bytes)
            pieces.append(file.read(len(run) * frame_bytes))
            if len(pieces[-1]) != len(run) * frame_bytes:
                raise EOFError("the frames end early")
    return np.frombuffer(b"".join(pieces), np.uint8).reshape(-1, *shape)
