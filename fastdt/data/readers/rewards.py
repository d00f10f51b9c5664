"""Rewards that are absent, or that a success flag stands in for."""

import re
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from fastdt.data.arrays import Array, Parts, as_column, as_flags
from fastdt.data.readers.flags import step_values
from fastdt.data.readers.names import role_of, suggests_flag, words_of

_REWARD_WORDS = re.compile(r"reward|(?<![a-z])(rew|rwd|r|rtg|return|score|payoff)s?(?![a-z])")
_OTHER_WORDS = re.compile(
    r"success|time|stamp|index|indices|prob|(?<![a-z])(t|dt|idx|id|step|frame|seed)s?(?![a-z])"
)


def rewards_from_success(name: str, success: Any, lengths: Array) -> Array:
    """1 at the first true step of each episode, and 0 elsewhere. The episodes lie end to end.

    A flag that stays on earns no more, so that a return is whether the episode succeeded.
    """
    steps = np.flatnonzero(flags := as_flags(name, success))
    episodes = np.cumsum(lengths).searchsorted(steps, side="right")
    rewards = np.zeros(len(flags), np.float32)
    rewards[steps[np.diff(episodes, prepend=-1) > 0]] = 1
    return rewards


def step_rewards(names: Mapping[str, str], columns: Parts, lengths: Array) -> Array:
    """From the column of the role "rewards" or "success", or else zeros."""
    if "rewards" in columns:
        return as_column(names["rewards"], columns["rewards"])
    if "success" in columns:
        return rewards_from_success(names["success"], columns["success"], lengths)
    return np.zeros(lengths.sum(), np.float32)


def suggests_rewards(name: str) -> bool:
    return bool(_REWARD_WORDS.search(words_of(name)))


def check_no_rewards(
    table: Mapping[str, Any], known: Container[str], steps: int, where: str = ""
) -> None:
    """Refuses a table in which an array that is not `known` could be the missing rewards."""
    for key in sorted((key for key in table if key not in known), key=str):
        if role_of(key) is None and (name := _possible_rewards(table, key, steps, known)):
            raise ValueError(
                f"the rewards{where} are missing, but {name!r} could be them. Pass "
                f"rewards={name!r} or, if it is something else, rename={{{name!r}: None}}"
            )


def _possible_rewards(
    table: Mapping[str, Any], key: str, steps: int, known: Container[str]
) -> str | None:
    """The name of this array, or of one in this group, if it could hold the rewards."""
    if suggests_rewards(name := str(key)):
        return name
    if suggests_flag(name) or _OTHER_WORDS.search(words_of(name)):
        return None
    values = step_values(table, key, steps)
    if isinstance(values, Mapping):
        inner = (f"{name}/{each}" for each in values if suggests_rewards(str(each)))
        return min((each for each in inner if each not in known), default=None)
    return name if values is not None and values.dtype != bool else None
