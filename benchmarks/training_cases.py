"""The paper's two recipes, as every trainer is timed on them. This imports only NumPy."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

EPISODE_STEPS = 1000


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


def seconds_an_update(*updates: Callable[[int], Any], n_turns: int = 5) -> list[float]:
    """Each one's median. They take turns of a second, or of one update, after a first."""
    times: list[list[float]] = [[] for _ in updates]
    for update in updates:
        update(0)
    for _ in range(n_turns):
        for update, own in zip(updates, times, strict=True):
            time.sleep(0.05)  # the last one's threads stop spinning
            deadline = time.perf_counter() + 1
            while (start := time.perf_counter()) < deadline:
                update(len(own) + 1)
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]
