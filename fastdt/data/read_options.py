"""Checking the arguments of `TrajectoryBuffer.load` that say how to read a dataset."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from fastdt import _buffer
from fastdt._util.plain_data import convert, whole_number
from fastdt.data.arrays import Array
from fastdt.data.readers.names import check_rename
from fastdt.data.readers.tables import ReadOptions

RewardFunction = Callable[[Any, Array], ArrayLike]  # T observations and T actions -> T rewards

_LONGEST_SIDE = 4096


def check_options(
    max_episode_steps: Any,
    env_time_limit: Any,
    rename: Any,
    observations: Any,
    actions: Any,
    rewards: Any,
    success: Any,
    episode: Any,
    rate: Any,
    image_size: Any,
    filter_key: Any,
) -> ReadOptions:
    """A reward function is left out, since no reader applies it."""
    if rewards is not None and success is not None:
        raise ValueError("give either rewards or success, which stands in for them")
    if (rate := convert("rate", rate, float | None)) is not None and rate <= 0:
        raise ValueError(f"rate must be a positive number of steps a second, not {rate:g}")
    check_rename(rename := convert("rename", {} if rename is None else rename, dict[str, Any]))
    return ReadOptions(
        count_of_steps("max_episode_steps", max_episode_steps),
        count_of_steps("env_time_limit", env_time_limit),
        rename,
        convert("observations", observations, tuple[str, ...] | None) or (),
        convert("actions", actions, tuple[str, ...] | None) or (),
        None if callable(rewards) else convert("rewards", rewards, str | None),
        convert("success", success, str | None),
        convert("episode", episode, str | None),
        rate,
        None if image_size is None else _image_size(image_size),
        convert("filter_key", filter_key, str | None),
    )


def count_of_steps(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value, 1, _buffer.MAX_STEPS)


def _image_size(value: Any) -> tuple[int, int]:
    if isinstance(value, str) or len(sides := convert("image_size", value, tuple[int, ...])) != 2:
        raise ValueError(f"image_size must be a height and a width, as (96, 96), not {value!r}")
    height, width = (whole_number("image_size", side, 1, _LONGEST_SIDE) for side in sides)
    return height, width
