"""The small environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from fastdt.envs import make_envs
from fastdt.envs.tasks.camera_reach import demonstrator
from fastdt.envs.tasks.graph import Graph
from fastdt.envs.tasks.key_to_door import KeyToDoor
from fastdt.envs.tasks.point_mass import PointMass


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize(
    "name", ["Graph", "KeyToDoor", "PointMass", "BitFlip", "Dials", "CameraReach"]
)
def test_gymnasium_accepts_them(name):
    check_env(gymnasium.make(f"fastdt/{name}-v0").unwrapped)


@pytest.mark.parametrize("seed", range(3))
def test_graph_pays_minus_the_shortest_path(seed):
    graph = Graph(graph_seed=seed)
    for start in range(1, 20):
        reachable = [np.linalg.matrix_power(graph.edges, k)[start, 0] for k in range(11)]
        obs, total, over = graph.reset(options={"start": start})[0], 0, False
        while not over:
            nearest = np.where(graph.edges[obs.argmax()], graph.distances, np.inf).argmin()
            obs, reward, terminated, truncated, _ = graph.step(nearest)
            total, over = total + reward, terminated or truncated
        assert total == (-reachable.index(True) if any(reachable) else -20)


@pytest.mark.parametrize("takes_key", [True, False])
def test_the_door_pays_only_with_the_key(takes_key):
    env, moves = KeyToDoor(), np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
    for seed in range(20):
        obs, rewards, over = env.reset(seed=seed)[0], [], False
        while not over:
            avoids = obs[4] and not takes_key
            action = (moves @ obs[2:4] * (-1 if avoids else 1)).argmax()
            obs, reward, over, *_ = env.step(action)
            rewards.append(reward)
        assert rewards == [0] * (len(rewards) - 1) + [takes_key]
        assert 16 <= len(rewards) <= 21


@pytest.mark.parametrize("size", [12, 16, 96])
def test_the_demonstrator_reaches_every_spot_from_the_observations(size):
    envs, ids = make_envs("fastdt/CameraReach-v0", 50, 0, size=size), np.arange(50)
    obs = envs.reset(ids)
    for _ in range(10):
        obs, rewards, *_ = envs.step(demonstrator(obs), ids)
    assert rewards.all()


def test_the_point_mass_has_a_top_speed():
    env = PointMass(dense=True, distance=1.0)
    obs = env.reset(seed=0)[0]
    way = obs["desired_goal"] - obs["achieved_goal"]
    rewards = [env.step(5 * way)[1] for _ in range(10)]
    np.testing.assert_allclose(rewards, np.linspace(-0.9, 0, 10), atol=1e-6)
