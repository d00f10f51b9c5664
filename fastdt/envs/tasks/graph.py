"""The shortest-path task of Chen et al. (2021)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fastdt._util.plain_data import check_range, convert, whole_number

Observation = NDArray[np.float32]
_MOST_DRAWS = 1000


class Graph(gymnasium.Env[Observation, int]):
    """Reach node 0 of a fixed, random, directed graph. The observation is the node, one-hot.

    An action names the next node; without such an edge the agent stays. Each step costs 1.
    Running out of steps costs `max_steps` more, so that a return-to-go tells failure from success.
    """

    def __init__(
        self, n_nodes: int = 20, density: float = 0.1, max_steps: int = 10, graph_seed: int = 0
    ) -> None:
        n_nodes = whole_number("n_nodes", n_nodes, 2, 1000)
        max_steps = whole_number("max_steps", max_steps, 1, 1000)
        density = convert("density", density, float)
        self.observation_space = spaces.Box(0, 1, (n_nodes,))
        self.action_space = spaces.Discrete(n_nodes)  # type: ignore[assignment]
        self.max_steps = max_steps
        rng = np.random.default_rng(graph_seed)
        for _ in range(_MOST_DRAWS):
            self.edges = rng.random((n_nodes, n_nodes)) < density  # [from, to]
            np.fill_diagonal(self.edges, False)
            self.distances = self._distances_to_goal()
            if np.isfinite(self.distances).mean() > 0.5:
                return
        raise ValueError(f"at density {density}, most nodes cannot reach the goal")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """options: {"start": node}, in place of a random one."""
        super().reset(seed=seed)
        n_nodes = len(self.edges)
        self._node = (options or {}).get("start", int(self.np_random.integers(1, n_nodes)))
        check_range("start", self._node, 1, n_nodes - 1)
        self._n_steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if self.edges[self._node, action]:
            self._node = int(action)
        self._n_steps += 1
        arrived = self._node == 0
        late = not arrived and self._n_steps >= self.max_steps
        return self._observe(), -1.0 - late * self.max_steps, arrived, late, {}

    def _observe(self) -> Observation:
        return (np.arange(len(self.edges)) == self._node).astype(np.float32)

    def _distances_to_goal(self) -> NDArray[np.float64]:
        """Infinite beyond `max_steps`."""
        distances = np.full(len(self.edges), np.inf)
        distances[0] = 0
        for distance in range(self.max_steps):
            leads_there = self.edges[:, distances == distance].any(1)
            distances[leads_there & np.isinf(distances)] = distance + 1
        return distances
