"""A goal-conditioned DT that flips 12 bits, from random flips. The control does not relabel."""

from typing import Any

import numpy as np

from benchmarks.learning.common import NUM_ENVS, collect, trained
from fastdt import Policy

ENV, OPTIONS = "fastdt/BitFlip-v0", {"n_bits": 12}
N_EPISODES, N_TESTS = 5000, 500
RECIPE: dict[str, Any] = {
    "env": ENV,
    "env_options": OPTIONS,
    "hindsight": "future",
    "hindsight_share": 1,
    "goal_tolerance": 0,
    "goal_ends_episode": True,
    "width": 64,
    "n_layers": 2,
    "context": 1,
    "n_timesteps": 0,
    "steps": 2000,
    "batch_size": 256,
    "learning_rate": 5e-3,
    "dropout": 0,
}


def run(seed: int) -> dict[str, float]:
    data_seed, test_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
    data = collect(None, ENV, N_EPISODES, data_seed, **OPTIONS)

    def success(**settings: Any) -> float:
        policy = Policy(trained(data, seed=seed, **RECIPE | settings), num_envs=NUM_ENVS)
        return collect(policy, ENV, N_TESTS, test_seed, **OPTIONS).episodes.terminated.mean()

    return {
        "score": success(),
        "control": success(hindsight=None),
        "data": data.episodes.terminated.mean(),
    }
