"""Reaching goals on a point mass by the likeliest trajectory, learned from short random walks."""

from typing import Any

import numpy as np

from benchmarks.learning.common import NUM_ENVS, collect, trained
from benchmarks.learning.trajectory_transformer import RECIPE
from fastdt import Policy
from fastdt.envs.rollout import Agent
from fastdt.envs.tasks.point_mass import PointMass

ENV, N_EPISODES, WALK_STEPS, N_TESTS = "fastdt/PointMass-v0", 8000, 12, 200
DISTANCE = 0.5  # farther than nearly every walk ends from its start
GOALS: dict[str, Any] = {
    "hindsight": "final",
    "hindsight_share": 1,
    "goal_tolerance": PointMass.TOLERANCE,
    "objective": "likelihood",
    "bins": 64,
    "context": 2,
    "horizon": 2,
    "beam_width": 16,
    "batch_size": 128,
    "steps": 3000,
}


class ShuffledGoals:
    """Gives each environment's policy the goal of the next."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def act(self, obs: Any, reward: Any, **rows: Any) -> Any:
        goals = np.roll(obs["desired_goal"], 1, 0)
        return self._policy.act(obs | {"desired_goal": goals}, reward, **rows)


def run(seed: int) -> dict[str, Any]:
    data = collect(None, ENV, N_EPISODES, seed, max_steps=WALK_STEPS)
    checkpoint = trained(data, env=ENV, seed=seed, **RECIPE | GOALS)
    policy = Policy(checkpoint, num_envs=NUM_ENVS)

    def success(agent: Agent | None, distance: float | None = DISTANCE) -> float:
        """The share of episodes that touch their goal within 30 steps."""
        played = collect(agent, ENV, N_TESTS, seed + 1000, distance=distance)
        return np.mean([played.episode(i).rewards.max() == 0 for i in range(N_TESTS)])

    return {
        "score": success(policy),
        "control": success(ShuffledGoals(policy)),
        "random": success(None),
        "anywhere": success(policy, None),
    }
