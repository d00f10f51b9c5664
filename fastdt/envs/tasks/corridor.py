"""A task that only memory can solve."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fastdt._util.plain_data import whole_number
from fastdt.envs.adapters import Ids, StepResult

_PERSISTENCE = 0.9  # a distractor's correlation with its value a step earlier


class Corridors:
    """A cue, then `length` steps that no action changes, then a turn that pays 1 if it matches.

    The observation is the cue (±1 on the first step, then 0), whether this is the turn, and
    `distractors` values that drift at random, with unit variance.
    """

    def __init__(self, seeds: Sequence[int], length: int = 20, distractors: int = 0) -> None:
        length = whole_number("length", length, 1, 100_000)
        distractors = whole_number("distractors", distractors, 0, 10_000)
        self.num_envs, self._length = len(seeds), length
        self.observation_space: spaces.Space[Any] = spaces.Box(-np.inf, np.inf, (2 + distractors,))
        self.action_space: spaces.Space[Any] = spaces.Discrete(2)
        self._rng = np.random.default_rng(seeds)
        self._cues, self._positions = np.zeros((2, self.num_envs), np.int64)
        self._distractors = np.zeros((self.num_envs, distractors))

    def reset(self, ids: Ids) -> NDArray[np.float32]:
        self._cues[ids], self._positions[ids] = self._rng.integers(2, size=len(ids)), 0
        self._distractors[ids] = self._noise(ids)
        return self._observe(ids)

    def step(self, actions: NDArray[Any], ids: Ids) -> StepResult:
        turned = self._positions[ids] == self._length
        self._positions[ids] += 1
        self._distractors[ids] *= _PERSISTENCE
        self._distractors[ids] += math.sqrt(1 - _PERSISTENCE**2) * self._noise(ids)
        rewards = (turned & (actions == self._cues[ids])).astype(float)
        return StepResult(self._observe(ids), rewards, turned, np.zeros_like(turned))

    def render(self) -> NoReturn:
        raise ValueError("the corridor has no picture")

    def close(self) -> None:
        """It holds only arrays."""

    def _noise(self, ids: Ids) -> NDArray[np.float64]:
        return self._rng.standard_normal((len(ids), self._distractors.shape[1]))

    def _observe(self, ids: Ids) -> NDArray[np.float32]:
        positions = self._positions[ids]
        cues = (2 * self._cues[ids] - 1) * (positions == 0)
        parts = cues, positions == self._length, self._distractors[ids]
        return np.column_stack(parts).astype(np.float32)
