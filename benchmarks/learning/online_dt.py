"""Online DT on a point mass, from the episodes of a slow and noisy controller."""

from typing import Any

import numpy as np

from benchmarks.learning.common import NUM_ENVS, collect, learned, trained
from fastdt import Policy, finetune
from fastdt.checkpoint import Checkpoint
from fastdt.data.arrays import Array
from fastdt.envs.tasks.point_mass import PointMass

ENV, OPTIONS = "fastdt/PointMass-v0", {"dense": True, "distance": 1.0, "max_steps": 10}
N_EPISODES, N_TESTS = 200, 200
SHARED: dict[str, Any] = {
    "env": ENV,
    "env_options": OPTIONS,
    "batch_size": 128,
    "learning_rate": 3e-3,
    "dropout": 0,
}
OFFLINE: dict[str, Any] = {"width": 32, "n_layers": 1, "context": 1, "steps": 600}
ONLINE: dict[str, Any] = {
    "steps": 3000,
    "eval_every": 3000,
    "episodes_per_round": 256,
    "updates_per_round": 25,
    "buffer_episodes": 256,
    "keep": "best",  # with the newest, this task's weak signal needs far more updates
}


class Steering:
    """Towards the goal at `pace` times the top speed, plus noise."""

    def __init__(self, pace: float, noise: float, seed: int) -> None:
        self._pace, self._noise, self._rng = pace, noise, np.random.default_rng(seed)

    def act(self, obs: Any, *_: Any, **__: Any) -> Array:
        way = (obs["desired_goal"] - obs["achieved_goal"]) / PointMass.SPEED
        velocity = way / np.linalg.norm(way, axis=1, keepdims=True).clip(min=1)
        return self._rng.normal(self._pace * velocity, self._noise).clip(-1, 1)


def run(seed: int) -> dict[str, float]:
    data_seed, test_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
    data = collect(Steering(0.2, 0.3, seed), ENV, N_EPISODES, data_seed, **OPTIONS)
    best = data.episodes.returns.max()
    optimum = collect(Steering(1, 0, seed), ENV, 1, test_seed, **OPTIONS).episodes.returns[0]

    def score(checkpoint: Checkpoint, target: float | None = None) -> float:
        policy = Policy(checkpoint, num_envs=NUM_ENVS)
        policy.reset(target)
        returns = collect(policy, ENV, N_TESTS, test_seed, **OPTIONS).episodes.returns
        return (returns.mean() - best) / (optimum - best)

    start = trained(data, seed=seed, **SHARED | OFFLINE)
    tuned, control = (
        learned(finetune, start, data, seed=seed, **SHARED | ONLINE | change)
        for change in ({}, {"episodes_per_round": 0})
    )
    return {
        "score": score(tuned),
        "control": score(control),
        "control_asked_for_optimum": score(control, optimum),
        "offline": score(start),
    }
