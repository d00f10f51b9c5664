"""Tells whether a run that resumes is given the data that it began on."""

import hashlib

import numpy as np

from fastdt.data import TrajectoryBuffer


def fingerprint(data: TrajectoryBuffer) -> str:
    """A hash of every step."""
    digest = hashlib.sha256(data.episodes.lengths.tobytes() + data.episodes.terminated.tobytes())
    for index in range(data.n_episodes):
        observations, actions, rewards, _ = data.episode(index)
        parts = list(observations.values()) if isinstance(observations, dict) else [observations]
        if isinstance(observations, np.ndarray) and (stack := data.layout.frame_stack) > 1:
            stacks = observations.reshape(len(observations), stack, -1)
            parts = [stacks[0], stacks[1:, -1]]  # each frame once
        for array in (*parts, actions, rewards):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def sampled_fingerprint(data: TrajectoryBuffer) -> str:
    """What a run of format version 1 holds: a hash of the lengths, the returns and a few steps."""
    steps = data.sample(64, 1, normalize=False, seed=0)
    arrays = (*data.episodes, steps.observations, steps.actions)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
