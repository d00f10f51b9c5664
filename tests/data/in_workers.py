"""Buffers and policies in the middle of their episodes, and what a worker does with them."""

from importlib.resources import files

import numpy as np

from fastdt import TrajectoryBuffer

HOPPER = str(files("fastdt") / "bundled" / "hopper.safetensors")


def mid_episode(n_steps, kind="vectors", **options):
    """A buffer after this many steps of three environments, and the steps that follow."""
    rng, total = np.random.default_rng(), n_steps + 40
    observations = rng.normal(size=(total + 1, 3, 3))
    if kind == "dicts":
        observations = [{"arm": x[:, :2], "volts": x[:, 2]} for x in observations]
    if kind == "images":
        frames = rng.integers(256, size=(3, total + 2, 5, 5), dtype=np.uint8)
        observations, options["frame_stack"] = [frames[:, t : t + 2] for t in range(total + 1)], 2
    steps = [
        (
            observations[t],
            rng.normal(size=(3, 2)),
            rng.normal(size=3),
            *(t % [[7, 11, 13], [99] * 3] == 0),
        )
        for t in np.arange(1, total + 1)
    ]
    buffer = TrajectoryBuffer(200, **options)
    buffer.start_episodes(observations[0])
    for step in steps[:n_steps]:
        buffer.add_steps(*step, autoreset="same_step")
    return buffer, steps[n_steps:]


def continued(buffer, steps):
    """All that can be seen of the buffer after these steps."""
    for step in steps:
        buffer.add_steps(*step, autoreset="same_step")
    buffer.end_episodes()
    episodes = [buffer.episode(index) for index in range(buffer.n_episodes)]
    return episodes, buffer.normalization, buffer.action_range, buffer.sample(32, 5, seed=1)


def play(policy, observations):
    return np.array([policy.act(obs, 1.0) for obs in observations])
