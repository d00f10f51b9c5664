"""Reaching goals on a point mass: TDM beside HER and plain DDPG, and planning for a new reward."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.learning.common import NUM_ENVS, collect
from fastdt import Planner, Policy, learn
from fastdt._util.plots import plot_lines
from fastdt.data.arrays import Array
from fastdt.envs.rollout import Agent
from fastdt.envs.tasks.point_mass import PointMass
from fastdt.training.run.folder import METRICS

ENV, N_TESTS, N_PLANNED = "fastdt/PointMass-v0", 200, 50
STAGES = (200, 400, 800, 1400)  # updates. Each resumption anneals the rate to zero again.
RADIUS = 0.5
RECIPE: dict[str, Any] = {
    "env": ENV,
    "random_episodes": 16,
    "episodes_per_round": 4,
    "eval_episodes": 0,
    "batch_size": 128,
    "warmup_steps": 0,
    "learning_rate": 1e-3,
}
METHODS: dict[str, tuple[Any, dict[str, Any]]] = {
    "tdm": ("tdm", {}),
    "her": ("her", {"goal_tolerance": PointMass.TOLERANCE}),
    "no_relabelling": ("her", {"goal_tolerance": PointMass.TOLERANCE, "hindsight_share": 0}),
}


def on_the_circle(points: Array) -> Array:
    """A reward that is no distance to a goal."""
    return -np.abs(np.linalg.norm(points, axis=-1) - RADIUS)


def run(seed: int) -> dict[str, Any]:
    def endings(agent: Agent, episodes: int) -> list[Any]:
        played = collect(agent, ENV, episodes, seed)
        return [played.episode(i) for i in range(episodes)]

    def success(policy: Policy) -> float:
        """At the goal on the last step, so that passing through does not count."""
        return np.mean([episode.rewards[-1] == 0 for episode in endings(policy, N_TESTS)])

    curves: dict[str, dict[int, float]] = {name: {} for name in METHODS}
    with tempfile.TemporaryDirectory() as folder:
        for name, (method, settings) in METHODS.items():
            for steps in STAGES:
                out = Path(folder, name)
                learn(method, out, resume=True, steps=steps, seed=seed, **RECIPE | settings)
                env_steps = json.loads((out / METRICS).read_text().splitlines()[-1])["env_steps"]
                curves[name][env_steps] = success(Policy.load(out, num_envs=NUM_ENVS))

        planner = Planner(Path(folder, "tdm"), on_the_circle, num_envs=NUM_ENVS, seed=seed)
    ends = np.array([x.observations["achieved_goal"][-1] for x in endings(planner, N_PLANNED)])

    plot_lines({"success": curves}, "environment steps", plot := Path(f"build/tdm-{seed}.png"))
    return {
        "score": curves["tdm"][env_steps],
        "control": curves["no_relabelling"][env_steps],
        "planned": np.mean(on_the_circle(ends) >= -PointMass.TOLERANCE),
        "curves": curves,
        "plot": str(plot),
    }
