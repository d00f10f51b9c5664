"""A task that needs both a camera and joint angles."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fastdt._util.plain_data import whole_number

Vector = NDArray[np.float32]
Observation = dict[str, NDArray[Any]]

_LINK = 0.5  # the length of each of the arm's two
_JOINT_LOW, _JOINT_HIGH = np.array([-1.5, 0.6]), np.array([1.5, 2.4])  # shoulder and elbow, radians
_TOP_SPEED = 0.3  # radians a step
_TOLERANCE = 0.1
_SPOT_RADIUS = 1.0  # pixels
_HALF_VIEW = 1.25  # The arm reaches 1 at most, so the whole spot is in the picture.
_RED = np.array([255, 64, 0])
_N_STEPS = 20


class CameraReach(gymnasium.Env[Observation, Vector]):
    """Move a two-link arm's tip to a spot and stay. An action is the joints' velocities.

    The camera shows the spot but not the arm, and the joint angles show the arm but not the spot.
    A step pays 1 if it ends within 0.1 of the spot.
    """

    def __init__(self, size: int = 16) -> None:
        self._size = size = whole_number("size", size, 12, 256)
        self.observation_space = spaces.Dict(  # type: ignore[assignment]
            camera=spaces.Box(0, 255, (size, size, 3), np.uint8),
            joints=spaces.Box(np.float32(_JOINT_LOW), np.float32(_JOINT_HIGH)),
        )
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._joints, wanted = self.np_random.uniform(_JOINT_LOW, _JOINT_HIGH, (2, 2))
        self._spot, self._n_steps = _tip(wanted), 0
        pixels_away = abs(_pixel_centres(self._size) - self._spot) * self._size / (2 * _HALF_VIEW)
        brightness = np.exp(-0.5 * (pixels_away / _SPOT_RADIUS) ** 2)
        self._picture = (brightness[..., None] * _RED).round().astype(np.uint8)
        return self._observe(), {}

    def step(self, action: Vector) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        moved = self._joints + _TOP_SPEED * np.clip(action, -1, 1)
        self._joints = moved.clip(_JOINT_LOW, _JOINT_HIGH)
        self._n_steps += 1
        reached = abs(_tip(self._joints) - self._spot) <= _TOLERANCE
        return self._observe(), float(reached), False, self._n_steps >= _N_STEPS, {}

    def _observe(self) -> Observation:
        return {"camera": self._picture.copy(), "joints": self._joints.astype(np.float32)}


def demonstrator(obs: Mapping[str, NDArray[Any]]) -> Vector:
    """For a batch of observations: finds the spot, and turns both joints straight towards it."""
    brightness = obs["camera"][..., 0].astype(float)  # [N, size, size]
    spot = (brightness * _pixel_centres(brightness.shape[1])).sum((1, 2)) / brightness.sum((1, 2))
    elbow = 2 * np.arccos(abs(spot) / (2 * _LINK))
    # The tip's bearing lies from -1.2 to 2.7, so `angle` never wraps.
    wanted = np.stack([np.angle(spot) - elbow / 2, elbow], -1)
    return ((wanted - obs["joints"]) / _TOP_SPEED).clip(-1, 1).astype(np.float32)


def _tip(joints: NDArray[np.float64]) -> complex:
    return complex(_LINK * np.exp(1j * joints.cumsum()).sum())


def _pixel_centres(size: int) -> NDArray[np.complex128]:
    """[size, size] points of the plane, with the shoulder at 0."""
    along = ((np.arange(size) + 0.5) / size * 2 - 1) * _HALF_VIEW
    return along + 1j * along[:, None]
