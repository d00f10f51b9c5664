from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[Any]

MAX_STEPS: int
MAX_SLOTS: int
TERMINATED: int
HAS_FINAL: int

class Layout:
    @staticmethod
    def create(
        frame_size: int,
        frame_stack: int,
        images: bool,
        action_size: int,
        choices: Sequence[tuple[int, int]],
        pixels: Sequence[tuple[int, int]],
    ) -> Layout: ...

class Hindsight:
    @staticmethod
    def create(
        strategy: str,
        probability: float,
        achieved_column: int,
        desired_column: int,
        goal_size: int,
        reward: str,
        tolerance: float,
        ends_episode: bool,
    ) -> Hindsight: ...

class Request:
    @staticmethod
    def create(
        batch_size: int,
        context: int,
        transitions: bool,
        by_length: bool,
        anchor: str,
        pad_left: bool,
        normalize: bool,
        max_horizon: int,
        hindsight: Hindsight | None,
    ) -> Request: ...

class Buffer:
    @staticmethod
    def create(layout: Layout, capacity: int, max_episodes: int, seed: int, /) -> Buffer: ...
    def add(self, packed: tuple[_Array, ...], first_number: int, /) -> None: ...
    def start_episodes(self, env_ids: _Array, observations: _Array, /) -> None: ...
    def add_steps(
        self,
        env_ids: _Array,
        observations: _Array,
        actions: _Array,
        rewards: _Array,
        terminated: _Array,
        truncated: _Array,
        autoreset: str | None,
        /,
    ) -> None: ...
    def truncate_open_episodes(self) -> None: ...
    def load(
        self,
        lengths: _Array,
        flags: _Array,
        edges: _Array,
        descriptor: int,
        offsets: Sequence[int],
        memory_map: bool,
        statistics: tuple[Any, ...],
        /,
    ) -> None: ...
    def set_return_rule(self, discount: float, delayed: bool, /) -> None: ...
    def freeze(self, mean: _Array, std: _Array, return_scale: float, /) -> None: ...
    def sample(
        self,
        request: Request,
        seed: int | None,
        arrays: tuple[_Array, ...],
        reward_function: Callable[[_Array, _Array], _Array] | None,
        steps: NDArray[np.int64] | None = None,  # each row's, in place of a drawn one
        /,
    ) -> None: ...
    def copy(self, indices: NDArray[np.int64], /) -> tuple[_Array, ...]: ...
    def episode_table(self) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.uint8]]: ...
    def statistics(self) -> tuple[int, _Array, _Array, _Array, _Array]: ...
    def normalization(self) -> tuple[_Array, _Array, float]: ...
    def state(self) -> tuple[Any, ...]: ...
    def restore(self, *state: Any) -> None: ...
    def steps(self) -> int: ...
    def episode_count(self) -> int: ...
    def spawn_seed(self) -> int: ...
    def next_seed(self) -> int: ...
