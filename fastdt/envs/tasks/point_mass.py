"""The smallest goal environment with continuous actions."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fastdt._util.plain_data import convert, whole_number

Vector = NDArray[np.float32]
Observation = dict[str, Vector]


class PointMass(gymnasium.Env[Observation, Vector]):
    """Reach a goal in the plane and stay. An action is a velocity, cut to a length of 1.

    Start and goal are uniform in [-1, 1]², or with `distance` the goal is that far from the start.
    A step costs 1 unless it ends within `TOLERANCE` of the goal; if `dense`, it costs the distance.
    """

    SPEED = 0.1
    TOLERANCE = 0.05

    def __init__(
        self, dense: bool = False, distance: float | None = None, max_steps: int = 30
    ) -> None:
        max_steps = whole_number("max_steps", max_steps, 1, 10**6)
        plane = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict({"achieved_goal": plane, "desired_goal": plane})  # type: ignore[assignment]
        self.action_space = spaces.Box(-1, 1, (2,))
        self._dense, self._max_steps = convert("dense", dense, bool), max_steps
        self._distance = convert("distance", distance, float | None)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._goal = self.np_random.uniform(-1, 1, (2, 2)) @ (1, 1j)
        if self._distance is not None:
            angle = self.np_random.uniform(0, 2 * np.pi)
            self._goal = self._position + self._distance * np.exp(1j * angle)
        self._n_steps = 0
        return self._observe(), {}

    def step(self, action: Vector) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        velocity = complex(*action)
        self._position += self.SPEED * velocity / max(abs(velocity), 1)
        self._n_steps += 1
        distance = abs(self._goal - self._position)
        cost = distance if self._dense else distance > self.TOLERANCE
        return self._observe(), -float(cost), False, self._n_steps >= self._max_steps, {}

    def _observe(self) -> Observation:
        points = {"achieved_goal": self._position, "desired_goal": self._goal}
        return {key: np.array([z.real, z.imag], np.float32) for key, z in points.items()}
