"""The smallest task with MultiDiscrete actions."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

Values = NDArray[np.int64]
_POSITIONS = np.array([3, 4, 5])
_N_STEPS = 5


class Dials(gymnasium.Env[Values, Values]):
    """Set three dials, of 3, 4 and 5 positions, to the new positions that each step shows.

    A step pays the share of the dials that are right. An episode has five steps.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.MultiDiscrete(_POSITIONS)
        self.action_space = spaces.MultiDiscrete(_POSITIONS)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Values, dict[str, Any]]:
        super().reset(seed=seed)
        self._n_steps = 0
        return self._show(), {}

    def step(self, action: Values) -> tuple[Values, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(f"the action {action} is not in {self.action_space}")
        reward = float(np.mean(action == self._shown))
        self._n_steps += 1
        return self._show(), reward, False, self._n_steps >= _N_STEPS, {}

    def _show(self) -> Values:
        self._shown = self.np_random.integers(_POSITIONS)
        return self._shown.copy()
