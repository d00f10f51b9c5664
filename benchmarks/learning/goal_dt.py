"""A goal-conditioned DT in a U-shaped maze, from data whose policy ignores the goal."""

from contextlib import closing
from typing import Any

import numpy as np

from benchmarks.learning.common import NUM_ENVS, collect, trained
from fastdt import Policy
from fastdt.data.arrays import Array
from fastdt.envs import make_envs, rollout
from fastdt.envs.adapters import map_observations
from fastdt.envs.rollout import Agent

ENV, N_EPISODES, N_TESTS = "PointMaze_UMaze-v3", 300, 100
CELLS = np.array([(-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)])  # along the U
RECIPE: dict[str, Any] = {
    "env": ENV,
    "hindsight": "future",
    "hindsight_share": 1,
    "goal_reward": "success",
    "goal_tolerance": 0.45,
    "width": 64,
    "n_layers": 1,
    "context": 1,  # with more, repeating the last action would predict the data best
    "n_timesteps": 0,
    "steps": 1000,
    "batch_size": 256,
    "learning_rate": 5e-3,
    "dropout": 0,
}


def steer(obs: Any, target: Array) -> Array:
    return (10 * (target - obs["achieved_goal"]) - obs["observation"][:, 2:]).clip(-1, 1)


class Straight:
    def act(self, obs: Any, *_: Any, **__: Any) -> Array:
        return steer(obs, obs["desired_goal"])


class Wanderer:
    """As in D4RL's undirected mazes: noisily along the cells, to one random spot after another."""

    def __init__(self, seed: int) -> None:
        self._rng, self._spots = np.random.default_rng(seed), np.zeros((NUM_ENVS, 2))

    def act(self, obs: Any, *_: Any, first: Array, env_ids: Array) -> Array:
        here, rng = obs["achieved_goal"], self._rng
        done = env_ids[first | (np.linalg.norm(self._spots[env_ids] - here, axis=1) < 0.2)]
        self._spots[done] = rng.choice(CELLS, len(done)) + rng.uniform(-0.25, 0.25, (len(done), 2))
        spots = self._spots[env_ids]
        cell, last = (np.abs(x[:, None] - CELLS).sum(2).argmin(1) for x in (here, spots))
        target = np.where((cell == last)[:, None], spots, CELLS[cell + np.sign(last - cell)])
        return rng.normal(steer(obs, target), 0.5).clip(-1, 1)


class BehindTheWall:
    """Environments that reset until the wall, at x < 0.5 and |y| < 0.5, hides the goal."""

    def __init__(self, envs: Any) -> None:
        self._envs, self.num_envs, self.step = envs, envs.num_envs, envs.step

    def reset(self, ids: Array) -> Any:
        obs = map_observations(np.copy, self._envs.reset(ids))
        start, goal = obs["achieved_goal"], obs["desired_goal"]
        again = ((start * goal)[:, 1] > 0) | (np.maximum(start, goal)[:, 0] > 0.5)
        for key, rows in self.reset(ids[again]).items() if again.any() else ():
            obs[key][again] = rows
        return obs


def test(agent: Agent, seed: int) -> tuple[float, float]:
    """The share of goals reached, and an episode's mean steps, of at most 300."""
    with closing(make_envs(ENV, NUM_ENVS, seed, continuing_task=False)) as envs:
        ends = np.concatenate([x.terminated for x in rollout(agent, BehindTheWall(envs), N_TESTS)])
    return ends.sum() / N_TESTS, len(ends) / N_TESTS


def run(seed: int) -> dict[str, float]:
    data_seed, test_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
    data = collect(Wanderer(seed), ENV, N_EPISODES, data_seed)

    def policy(**settings: Any) -> Policy:
        return Policy(trained(data, seed=seed, **RECIPE | settings), num_envs=NUM_ENVS)

    agents = {
        "score": policy(),
        "control": Straight(),
        "no_relabelling": policy(hindsight=None),
        "wanderer": Wanderer(seed),
    }
    results = {}
    for name, agent in agents.items():
        results[name], results[f"{name}_steps"] = test(agent, test_seed)
    return results
