"""The episode rules of a program, which csrc/engine applies."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from fastdt.spec import ActingSpec, Head, PolicySpec, Shape, Space
from fastdt.spec.spaces import sensor_channels

# Without a stored range, a channel is implausible this many standard deviations from its mean.
_MOST_DEVIATIONS = 100
_LEAST_WIDTH = 1e-5  # A range below this share of its values, or of 1, may be only rounding.


@dataclass(frozen=True)
class EpisodeRules:
    """`ActingSpec` and `ModelSpec` document the fields. Here a missing bound is infinite."""

    observation_shape: Shape
    observation_spaces: tuple[Space, ...]
    action_space: Space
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
    reads_returns: bool
    target_return: float  # NaN if there is none
    history_steps: int
    recurrent: bool  # an LSTM, which remembers more than `history_steps`
    observation_names: tuple[str, ...]
    action_names: tuple[str, ...]
    # For each named channel, a value outside these is far from the training data.
    # They are empty if that is unknown.
    plausible_low: tuple[float, ...]
    plausible_high: tuple[float, ...]

    @classmethod
    def of(cls, model: PolicySpec, acting: ActingSpec) -> Self:
        values: dict[str, Any] = {
            "observation_shape": acting.observation_shape(model),
            "n_actions": model.n_actions,
            "head": model.head,
            "reward_head": model.reward_head,
            "reads_rewards": acting.search is not None,
            "horizon": 0,
            "reads_returns": model.return_token,
            "target_return": math.nan,
            # A planner keeps its own history.
            "history_steps": 1 if acting.search else model.history_steps,
            "recurrent": model.lstm,
        }
        for side, bound in (("low", -math.inf), ("high", math.inf)):
            values |= {
                f"state_{side}": (bound,),
                f"action_{side}": (bound,),
                f"return_{side}": bound,
            }
        values |= {name: value for name, value in vars(acting).items() if value is not None}
        if not model.return_token:  # any target will do
            values["target_return"] = 0.0
        values["observation_spaces"] = acting.observation_spaces(model)
        values["action_space"] = acting.action_space_for(model)
        values["plausible_low"], values["plausible_high"] = _plausible_range(model, acting)
        return cls(**{field.name: values[field.name] for field in fields(cls)})


def _plausible_range(model: PolicySpec, acting: ActingSpec) -> list[tuple[float, ...]]:
    """The training data's range, widened on both sides by its own width."""
    spaces = acting.observation_spaces(model)
    channels = sensor_channels(spaces)
    if acting.data_low and acting.data_high:
        low, high = (np.resize(x, len(channels)) for x in (acting.data_low, acting.data_high))
        magnitude = np.maximum(abs(low + high) / 2, 1)
        margin = np.where(high - low < _LEAST_WIDTH * magnitude, magnitude, high - low)
    elif len(acting.state_std) == model.state_size and acting.state_std != (1,):
        # One value for many channels would be a scale, and not a statistic.
        low = high = np.resize(acting.state_mean, model.state_size)[channels]
        deviations, magnitude = np.take(acting.state_std, channels), np.maximum(abs(low), 1)
        margin = np.where(
            deviations < _LEAST_WIDTH * magnitude, magnitude, _MOST_DEVIATIONS * deviations
        )
    else:
        return [(), ()]
    # Any valid choice is plausible, and an invalid one is refused.
    is_choice = np.repeat([bool(x.all_choices) for x in spaces], [x.size for x in spaces])
    margin[is_choice[channels]] = math.inf
    return [tuple((low - margin).tolist()), tuple((high + margin).tolist())]
