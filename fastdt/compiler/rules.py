"""The episode rules of a program, which csrc/engine/episodes.cpp applies."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from fastdt.spec import ActingSpec, Head, ObservationKey, PolicySpec, Shape


@dataclass(frozen=True)
class EpisodeRules:
    """`ActingSpec` and `ModelSpec` document the fields. Here a missing bound is infinite."""

    observation_shape: Shape
    observation_keys: tuple[ObservationKey, ...]
    n_actions: int
    head: Head
    reward_head: bool
    reads_rewards: bool  # the model gets the last reward, or NaN, in place of the return-to-go
    state_mean: tuple[float, ...]
    state_std: tuple[float, ...]
    state_low: tuple[float, ...]
    state_high: tuple[float, ...]
    horizon: int  # 0 if the model reads none
    horizon_restarts: bool
    return_scale: float
    return_low: float
    return_high: float
    reward_scale: float
    whole_returns: bool
    delayed_rewards: bool
    action_offset: tuple[float, ...]
    action_scale: tuple[float, ...]
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    feed_back_clipped: bool
    sample: bool

    @classmethod
    def of(cls, model: PolicySpec, acting: ActingSpec) -> Self:
        values: dict[str, Any] = {
            "observation_shape": acting.observation_shape(model),
            "n_actions": model.n_actions,
            "head": model.head,
            "reward_head": model.reward_head,
            "reads_rewards": acting.search is not None,
            "horizon": 0,
        }
        for side, bound in (("low", -math.inf), ("high", math.inf)):
            values |= {
                f"state_{side}": (bound,),
                f"action_{side}": (bound,),
                f"return_{side}": bound,
            }
        values |= {name: value for name, value in vars(acting).items() if value is not None}
        return cls(**{field.name: values[field.name] for field in fields(cls)})
