"""Random data for the benchmarks of the buffer and of training, and the paper's two recipes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

BATCH, CONTEXT = 64, 20
MILLION = 1_000_000
EPISODE_STEPS = 1000


def d4rl_arrays(steps: int, length: int = 1000) -> dict[str, Any]:
    """Random numbers in the shapes and types of D4RL's HalfCheetah files."""
    rng = np.random.default_rng(0)
    return {
        "observations": rng.random((steps, 17), np.float32),
        "actions": rng.random((steps, 6), np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % length == length - 1,
    }


def atari_episode(steps: int) -> tuple[Any, Any, Any]:
    frames = np.random.default_rng(0).integers(256, size=(steps + 4, 84, 84), dtype=np.uint8)
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0)
    return np.moveaxis(stacks, -1, 1).copy(), np.arange(steps) % 4, np.ones(steps)


@dataclass(frozen=True)
class Recipe:
    images: bool
    batch_size: int
    context: int
    n_layers: int
    n_heads: int

    def arrays(self) -> dict[str, Any]:
        """Random steps: 17 values and 6 actions, or stacks of four Atari frames and 6 choices."""
        rng, steps = np.random.default_rng(0), 4000 if self.images else 200_000
        if self.images:
            frames = rng.integers(256, size=(steps + 3, 84, 84), dtype=np.uint8)
            observations = frames[np.arange(steps)[:, None] + np.arange(4)]
            actions = rng.integers(6, size=steps)
        else:
            observations = rng.standard_normal((steps, 17), np.float32)
            actions = rng.uniform(-1, 1, (steps, 6)).astype(np.float32)
        return {
            "observations": observations,
            "actions": actions,
            "rewards": rng.random(steps, np.float32) / 100,
            "terminals": np.arange(1, steps + 1) % EPISODE_STEPS == 0,
        }


RECIPES = {"gym": Recipe(False, 64, 20, 3, 1), "atari": Recipe(True, 128, 30, 6, 8)}
