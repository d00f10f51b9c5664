"""The bit-flipping task of Andrychowicz et al. (2017)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fastdt._util.plain_data import whole_number

Observation = dict[str, NDArray[np.float32]]


class BitFlip(gymnasium.Env[Observation, int]):
    """Turn random bits into other random bits, one flip a step, within as many steps as bits.

    A step costs 1 unless it reaches the goal, which ends the episode.
    """

    def __init__(self, n_bits: int = 20) -> None:
        n_bits = whole_number("n_bits", n_bits, 1, 1000)
        bits = spaces.Box(0, 1, (n_bits,))
        self.observation_space = spaces.Dict({"achieved_goal": bits, "desired_goal": bits})  # type: ignore[assignment]
        self.action_space = spaces.Discrete(n_bits)  # type: ignore[assignment]
        self._n_bits = n_bits

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._bits = self._goal = np.zeros(self._n_bits, np.float32)
        while (self._bits == self._goal).all():
            self._bits, self._goal = self.np_random.integers(2, size=(2, self._n_bits)).astype(
                np.float32
            )
        self._n_steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._bits[action] = 1 - self._bits[action]
        self._n_steps += 1
        reached = bool((self._bits == self._goal).all())
        late = not reached and self._n_steps >= self._n_bits
        return self._observe(), reached - 1.0, reached, late, {}

    def _observe(self) -> Observation:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
