"""A long run with random resets: memory, drift from the PyTorch model, and the slowest steps.

    python -m benchmarks.soak [--model hopper] [--steps N] [--pause-ms MS]

One policy takes all the steps: the first half alone, and the second while other processes keep
every core busy. The last line is a JSON object. The status is 1 if memory grew or actions drifted.
The default, 10 million steps of a small model back to back, tests memory and drift. For the latency
of a control loop, give `--model hopper --steps 40000 --pause-ms 2`.
"""

import json
import mmap
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import numpy as np
import typer

from fastdt import Policy
from fastdt.checkpoint import Checkpoint
from fastdt.engines import EngineOptions
from fastdt.engines.reference import ReferenceEngine
from fastdt.envs.demo import HOPPER
from fastdt.interop import load_checkpoint
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, ModelSpec

# Leaks and drift grow with the number of steps, so a small model shows them soonest.
SMALL = ModelSpec((11,), 3, width=32, n_layers=2, context=8)
N_COMPARED = 2000
MAX_DIFFERENCE = 1e-4
MAX_GROWTH = 2**20  # bytes


class Soak:
    """Records some windows of the episodes, from which PyTorch later recomputes their actions."""

    def __init__(self, checkpoint: Checkpoint, n_steps: int, pause: float, seed: int) -> None:
        self._checkpoint, self._pause = checkpoint, pause
        self._policy = Policy(checkpoint)
        self.counts = {"episodes": 0, "longest_episode": 0}
        self._inputs = self._episodes(np.random.default_rng(seed))
        spec = checkpoint.model
        self._recent: deque[tuple[Any, float, Any]] = deque(maxlen=spec.context)
        # Recording must not add memory, so it uses these arrays and not the harness's lists.
        self.microseconds = np.full(n_steps, np.nan, np.float32)
        self._period = max(1, n_steps // N_COMPARED)
        n_windows, width = n_steps // self._period, spec.n_actions + 1 + spec.state_size
        self._windows = np.ones((n_windows, spec.context, width))
        self._timesteps = np.full(n_windows, -1)

    def run(self, steps: range) -> None:
        act, recent, clock = self._policy.act, self._recent, time.perf_counter_ns
        for step, (timestep, obs, reward, to_go) in zip(steps, self._inputs, strict=False):
            if self._pause:
                time.sleep(self._pause)
            start = clock()
            action = act(obs, reward)
            self.microseconds[step] = (clock() - start) / 1000
            recent.append((action, to_go, obs))
            if (step + 1) % self._period == 0:
                index = step // self._period
                self._timesteps[index] = timestep
                self._windows[index, -len(recent) :] = [np.hstack(each) for each in recent]

    def differences(self) -> np.ndarray:
        """The distance of each recorded action from the float64 model's, oldest first."""
        spec, acting = self._checkpoint.model, self._checkpoint.acting
        model, env = ReferenceEngine(self._checkpoint, EngineOptions(), double=True), np.array([0])
        largest = []
        for window, timestep in zip(self._windows, self._timesteps, strict=True):
            actions, to_go, states = np.split(window, [spec.n_actions, spec.n_actions + 1], -1)
            actions = (actions - acting.action_offset) / acting.action_scale
            states = (states - acting.state_mean) / acting.state_std
            inputs = np.hstack([np.roll(actions, 1, 0), to_go / acting.return_scale, states])
            for age in range(1, min(timestep + 1, spec.context)):
                model.remember(env, np.array([timestep - age]), inputs[-1 - age])
            outputs = model.step(env, np.array([timestep]), inputs[-1])
            largest.append(np.abs(np.tanh(outputs[0, : spec.n_actions]) - actions[-1]).max())
        return np.array(largest)

    def _episodes(self, rng: np.random.Generator) -> Iterator[tuple[int, Any, float, float]]:
        """Resets the policy, and yields (timestep, observation, reward, return-to-go)."""
        acting, counts = self._checkpoint.acting, self.counts
        size = (4099, self._checkpoint.model.state_size)  # a prime, so that windows differ
        observations = rng.normal(acting.state_mean, acting.state_std, size)
        rewards = rng.normal(0, acting.return_scale / 1000, size[0])
        pool = cycle(list(zip(observations, (rewards - rewards.mean()).tolist(), strict=True)))
        while True:
            # Half of the steps lie in episodes that are long enough for an error to build up.
            length = 150_000 if rng.random() < 0.001 else int(10 ** rng.uniform(0, 3))
            to_go = rng.uniform(0.5, 1.5) * acting.return_scale
            self._policy.reset(to_go)
            counts["episodes"] += 1
            for timestep, (obs, reward) in zip(range(length), pool, strict=False):
                to_go -= reward if timestep and not acting.delayed_rewards else 0
                counts["longest_episode"] = max(counts["longest_episode"], timestep + 1)
                yield timestep, obs, reward, to_go


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def latency(microseconds: np.ndarray) -> dict[str, float]:
    values = np.percentile(microseconds, [50, 99, 99.9, 100]).astype(float).round(1).tolist()
    return dict(zip(("p50", "p99", "p99.9", "max"), values, strict=True))


def main(
    model: Literal["small", "hopper"] = "small",
    steps: int = 10_000_000,
    pause_ms: float = 0,
    seed: int = 0,
) -> None:
    small = model == "small"
    checkpoint = untrained(SMALL, ActingSpec(), seed) if small else load_checkpoint(HOPPER)
    soak = Soak(checkpoint, steps, pause_ms / 1000, seed)

    settled, half = steps // 100, steps // 2
    soak.run(range(settled))
    before = resident_bytes()
    soak.run(range(settled, half))
    with ExitStack() as stack:
        spin = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        soak.run(range(half, steps))
    growth = resident_bytes() - before

    by_tenth = [float(part.max()) for part in np.array_split(soak.differences(), 10)]
    report = {"model": model, "steps": steps, "pause_ms": pause_ms, "seed": seed} | soak.counts
    report |= {"memory_growth_bytes": growth, "largest_difference_by_tenth": by_tenth}
    halves = {"alone": soak.microseconds[:half], "loaded": soak.microseconds[half:]}
    print(json.dumps(report | {"latency_us": {name: latency(x) for name, x in halves.items()}}))
    sys.exit(not (growth <= MAX_GROWTH and np.max(by_tenth) <= MAX_DIFFERENCE))


if __name__ == "__main__":
    typer.run(main)
