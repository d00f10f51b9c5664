"""Stacks of frames, in which each step drops the oldest frame and adds a new one."""

import numpy as np

from fastdt.data.arrays import Array
from fastdt.data.episodes import EpisodeBlock

_COMPARED_BYTES = 2**20  # at a time, to keep temporary arrays in the cache


def look_stacked(images: Array, depth: int, consecutive: bool) -> bool:
    if images.ndim < 4 or images.shape[1] not in (depth, 3 * depth) or not images.size:
        return False
    stacks = images.reshape(len(images), depth, -1)
    if consecutive and len(stacks) > 1:
        return _first_break(stacks) is None
    return bool((stacks[:, 1:-1] == stacks[:, :1]).all())  # a reset pads with one repeated frame


def _first_break(stacks: Array) -> int | None:
    """The first step of [steps, stack, frame] that is not the one before, shifted by a frame."""
    rows = max(1, _COMPARED_BYTES // stacks[0].size)
    for start in range(0, len(stacks) - 1, rows):
        run = stacks[start : start + rows + 1]
        if (broken := (run[1:, :-1] != run[:-1, 1:]).any(axis=(1, 2))).any():
            return start + 1 + int(broken.argmax())
    return None


def check_stacks(stacks: Array, finals: Array, episodes: EpisodeBlock) -> None:
    for i, steps in enumerate(np.split(stacks, episodes.lengths.cumsum()[:-1])):
        step = _first_break(steps)
        if step is None and episodes.has_final[i] and (finals[i, :-1] != steps[-1, 1:]).any():
            step = len(steps)
        if step is not None:
            raise ValueError(
                f"observations of episode {episodes.first_number + i}: step {step} does not "
                "continue the stack of frames. Pass frame_stack=1 to store images whole"
            )
