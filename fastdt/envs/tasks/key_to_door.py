"""The long-term credit assignment task of Chen et al. (2021), after Mesnard et al. (2020)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fastdt._util.plain_data import convert, whole_number

Observation = NDArray[np.float32]
_MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
_KEY_ROOM, _EMPTY_ROOM, _DOOR_ROOM = range(3)


class KeyToDoor(gymnasium.Env[Observation, int]):
    """Three rooms in turn, each for a fixed time: one with a key, an empty one, one with a door.

    Reaching the door ends the episode, and pays 1 if the key was taken. Nothing else pays.
    The observation is the agent's cell, the offset to the key or door (zero if there is none),
    and the room, one-hot. After the first room it does not show whether the key was taken.
    """

    def __init__(self, size: int = 4, room_steps: tuple[int, int, int] = (10, 5, 10)) -> None:
        size = whole_number("size", size, 2, 1000)
        room_steps = convert("room_steps", room_steps, tuple[int, ...])
        if len(room_steps) != 3 or min(room_steps) < 1:
            raise ValueError(f"room_steps must be three positive numbers, not {room_steps}")
        self.observation_space = spaces.Box(-size, size, (7,))
        self.action_space = spaces.Discrete(len(_MOVES))  # type: ignore[assignment]
        self._size, self._room_steps = size, room_steps
        self._agent = self._object = np.zeros(2, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._has_key = False
        self._enter(_KEY_ROOM)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._agent = (self._agent + _MOVES[action]).clip(0, self._size - 1)
        self._steps_left -= 1
        reached = bool((self._agent == self._object).all())
        if self._room == _DOOR_ROOM:
            reward, over = float(reached and self._has_key), reached or self._steps_left == 0
            return self._observe(), reward, over, False, {}
        self._has_key |= reached and self._room == _KEY_ROOM
        if self._steps_left == 0:
            self._enter(self._room + 1)
        return self._observe(), 0.0, False, False, {}

    def _enter(self, room: int) -> None:
        self._room, self._steps_left = room, self._room_steps[room]
        cells = self.np_random.choice(self._size**2, 2, replace=False)
        self._agent, self._object = np.stack(divmod(cells, self._size), 1)

    def _observe(self) -> Observation:
        shown = self._room == _DOOR_ROOM or (self._room == _KEY_ROOM and not self._has_key)
        parts = (self._agent, (self._object - self._agent) * shown, np.arange(3) == self._room)
        return np.concatenate(parts, dtype=np.float32)
