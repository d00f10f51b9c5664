"""Cloning an arm's demonstrator from its camera and its joints, and from either alone."""

from typing import Any

import numpy as np

from benchmarks.learning.common import NUM_ENVS, collect, trained
from fastdt import Policy, TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.envs.rollout import Agent
from fastdt.envs.tasks.camera_reach import demonstrator

ENV = "fastdt/CameraReach-v0"
N_EPISODES, N_TESTS = 1000, 500
RECIPE: dict[str, Any] = {
    "env": ENV,
    "behavior_cloning": True,
    "width": 64,
    "n_layers": 2,
    "context": 2,
    "steps": 1500,
    "dropout": 0,
}
INPUTS = {"score": ["camera", "joints"], "camera_alone": ["camera"], "joints_alone": ["joints"]}


class Demonstrator:
    def act(self, obs: Any, *_: Any, **__: Any) -> Array:
        return demonstrator(obs)


def run(seed: int) -> dict[str, float]:
    """Each policy's return is given as a share of the demonstrator's, from the same starts."""
    data_seed, test_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
    data = collect(Demonstrator(), ENV, N_EPISODES, data_seed)

    def mean_return(agent: Agent) -> float:
        return float(collect(agent, ENV, N_TESTS, test_seed).episodes.returns.mean())

    full = mean_return(Demonstrator())
    shares = {}
    for name, keys in INPUTS.items():
        checkpoint = trained(_with_only(keys, data), seed=seed, **RECIPE)
        shares[name] = mean_return(Policy(checkpoint, num_envs=NUM_ENVS)) / full
    control = max(shares["camera_alone"], shares["joints_alone"])
    return shares | {"control": control, "demonstrator_return": full}


def _with_only(keys: list[str], data: TrajectoryBuffer) -> TrajectoryBuffer:
    chosen = TrajectoryBuffer(data.n_steps, observation_keys=keys)
    for index in range(data.n_episodes):
        chosen.add_episode(*data.episode(index))
    return chosen
