"""Times whole steps, observation in to action out, the same way for fastdt and for its peers."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Self

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.spec.spaces import is_composite

Act = Callable[..., Any]  # (observation, reward) -> action


@dataclass(frozen=True)
class Latency:
    """In microseconds."""

    p50: float
    p99: float
    max: float
    first_call: float

    @classmethod
    def of(cls, samples: list[float], first_call: float) -> Self:
        p50, p99, worst = np.percentile(samples, [50, 99, 100]).tolist()
        return cls(p50, p99, worst, first_call)


def synthetic_inputs(
    checkpoint: Checkpoint, num_envs: int | None = None, seed: int = 0
) -> Iterator[tuple[Any, Any]]:
    """An endless stream of (observation, reward), of the sizes that the checkpoint expects."""
    model, acting = checkpoint.model, checkpoint.acting
    rng = np.random.default_rng(seed)
    rows = () if num_envs is None else (num_envs,)

    spaces = acting.observation_spaces(model)

    def observation() -> Any:
        flat = rng.normal(acting.state_mean, acting.state_std, (*rows, model.state_size))
        near = acting.observation_near(model, flat)
        entries = near if is_composite(spaces) else {"": near}
        for space in spaces:
            shape = rows + space.shape
            # A traced model describes its images as boxes.
            if space.kind == "image" or (space.kind == "box" and len(space.shape) == 3):
                entries[space.name] = rng.integers(0, 256, shape, np.uint8)
            elif space.all_choices:
                choices = rng.integers(space.all_choices, size=(*rows, space.size))
                entries[space.name] = (choices + space.all_starts).reshape(shape)
        return entries.get("", entries)

    # Rewards that sum to nothing keep the return-to-go in its usual range for any length of run.
    rewards = [sign * acting.return_scale / 1000 for sign in (1, -1)] * 8
    return cycle([(observation(), np.full(rows, reward) if rows else reward) for reward in rewards])


class Stopwatch:
    """Sleeps for `pause` seconds before each call of `act`, and records the call's microseconds."""

    def __init__(self, act: Act, pause: float = 0) -> None:
        self._act, self.pause = act, pause
        self.samples: list[float] = []

    def act(self, obs: Any, reward: Any, **options: Any) -> Any:
        if self.pause:
            time.sleep(self.pause)
        start = time.perf_counter_ns()
        action = self._act(obs, reward, **options)
        self.samples.append((time.perf_counter_ns() - start) / 1000)
        return action


def measure(
    act: Act, inputs: Iterator[tuple[Any, Any]], history: int, n_steps: int, pause: float = 0
) -> Latency:
    """The first call, and `n_steps` after the `history` has filled, when steps cost the most."""
    watch = Stopwatch(act)
    for step in range(history + 1 + n_steps):
        watch.pause = 0 if 0 < step < history else pause
        watch.act(*next(inputs))
    return Latency.of(watch.samples[-n_steps:], watch.samples[0])
