"""Plays the bundled Hopper policy at its control pace, then replays it in plain PyTorch."""

from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastdt._util.extras import is_installed
from fastdt._util.progress import progress_bar
from fastdt.checkpoint import Checkpoint
from fastdt.envs.adapters import make_envs
from fastdt.envs.rollout import RolloutStep, rollout
from fastdt.latency import Latency, Stopwatch
from fastdt.policy import Policy

HOPPER = Path(__file__).parents[1] / "bundled" / "hopper.safetensors"
ENV_ID = "Hopper-v4"
TARGETS = (1000, 2000, 3000)
PAUSE = 0.008  # Hopper's own time step
PACED_PYTORCH_STEPS = 100  # of each episode; the others are only compared


class DemoResult(NamedTuple):
    returns: list[float]  # for each of TARGETS
    latencies: dict[str, Latency]  # of "fastdt" and, if it is installed, of "pytorch"
    largest_difference: float | None


def run_demo(steps: int, seed: int) -> DemoResult:
    policy = Policy.load(HOPPER, num_envs=1)
    watches = {"fastdt": Stopwatch(policy.act, PAUSE)}
    returns, episodes = [], []
    with closing(make_envs(ENV_ID, 1, seed)) as envs, progress_bar() as bar:
        for target in TARGETS:
            policy.reset(target)
            episode = islice(rollout(watches["fastdt"], envs, episodes=1), steps)
            played = list(bar.track(episode, steps, description=f"steps, asked for {target:,}"))
            returns.append(sum(float(step.rewards[0]) for step in played))
            episodes.append(played)
        difference = None
        if is_installed("torch"):
            replayed = bar.track(episodes, description="episodes, replayed in PyTorch")
            watches["pytorch"], difference = _replay_in_pytorch(policy.checkpoint, replayed)

    rows = {name: Latency.of(each.samples[1:], each.samples[0]) for name, each in watches.items()}
    return DemoResult(returns, rows, difference)


def _replay_in_pytorch(
    checkpoint: Checkpoint, episodes: Iterable[list[RolloutStep]]
) -> tuple[Stopwatch, float]:
    """Returns PyTorch's times, and its largest difference from the actions that were played."""
    import torch

    torch.set_num_threads(1)  # more do not help at this size, and are slow on a busy machine
    reference = Policy(checkpoint, device="reference", num_envs=1)
    watch, difference = Stopwatch(reference.act, PAUSE), 0.0
    for target, episode in zip(TARGETS, episodes, strict=True):
        reference.reset(target)
        reward: ArrayLike = 0.0
        for t, step in enumerate(episode):
            agent = watch if t < PACED_PYTORCH_STEPS else reference
            actions = agent.act(step.observations, reward)
            difference = max(difference, float(np.abs(actions - step.actions).max()))
            reward = step.rewards
    return watch, difference
