"""How an environment's units map to a model's."""

import math
from dataclasses import dataclass, field
from typing import Any

from fastdt._util.plain_data import PlainData, check_range
from fastdt.spec.model import PolicySpec, Shape
from fastdt.spec.trajectory import SearchSpec, TrajectorySpec

MAX_HORIZON = 2**24  # float32 counts exactly up to here
UNBOUNDED = 1e38  # stands for an infinite bound, which JSON cannot hold
# Within these, every state and action fits in float32.
_LARGEST_VALUES = {
    "state_low": UNBOUNDED,
    "state_high": UNBOUNDED,
    "data_low": UNBOUNDED,
    "data_high": UNBOUNDED,
    "action_offset": 1e12,
    "action_scale": 1e12,
    "action_low": UNBOUNDED,
    "action_high": UNBOUNDED,
}

# A Trajectory Transformer's bins are in the environment's units, and its search alone decides.
_NOT_PLANNED = (
    *("state_mean", "state_std", "action_offset", "action_scale", "return_scale"),
    *("horizon", "sample", "target_return", "delayed_rewards", "state_low", "state_high"),
)


@dataclass(frozen=True)
class ObservationKey(PlainData):
    """One entry of a dict observation."""

    name: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ActingSpec(PlainData):
    """How an environment's units map to the model's. One value stands for every dimension."""

    # state = (clip(observation, state_low, state_high) - state_mean) / state_std
    state_mean: tuple[float, ...] = (0.0,)
    state_std: tuple[float, ...] = (1.0,)
    state_low: tuple[float, ...] | None = field(default=None, kw_only=True)
    state_high: tuple[float, ...] | None = field(default=None, kw_only=True)
    observation_keys: tuple[ObservationKey, ...] = ()  # a dict is flattened in this order

    # A channel is one value of the flattened observation, or of the action. These change no action.
    observation_names: tuple[str, ...] = field(default=(), kw_only=True)  # none, or one for each
    action_names: tuple[str, ...] = field(default=(), kw_only=True)
    # The range of each observation channel in the training data.
    data_low: tuple[float, ...] | None = field(default=None, kw_only=True)
    data_high: tuple[float, ...] | None = field(default=None, kw_only=True)

    # With a horizon, the steps left follow the observation, as the state's last value.
    horizon: int | None = None  # the default one
    horizon_restarts: bool = False  # after 1 the count begins again, rather than stay there

    # return token = clip(target - rewards so far, return_low, return_high) / return_scale
    return_scale: float = 1.0
    return_low: float | None = None
    return_high: float | None = None
    whole_returns: bool = False  # the token is rounded toward zero
    delayed_rewards: bool = False  # the return-to-go holds still, whatever the rewards
    reward_scale: float = field(default=1.0, kw_only=True)  # the unit of a reward head's prediction

    # action = clip(action_offset + action_scale * model's action, action_low, action_high)
    action_offset: tuple[float, ...] = (0.0,)
    action_scale: tuple[float, ...] = (1.0,)
    action_low: tuple[float, ...] | None = None
    action_high: tuple[float, ...] | None = None
    feed_back_clipped: bool = False  # the next step sees the action after clipping, not before
    sample: bool = False
    search: SearchSpec | None = None  # a Trajectory Transformer's

    target_return: float | None = None
    dataset_best_return: float | None = None  # only for marking plots
    env_id: str | None = None
    env_options: dict[str, Any] = field(default_factory=dict, hash=False)  # for `env_id`

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("state_std", "action_scale"):
            if any(value <= 0 for value in getattr(self, name)):
                raise ValueError(
                    f"{name} is a divisor and must be positive; "
                    "for a constant dimension use 1, or the epsilon added in training"
                )
        for name, limit in _LARGEST_VALUES.items():
            if any(abs(value) > limit for value in getattr(self, name) or ()):
                raise ValueError(f"{name} must lie within ±{limit:.0e}")
        if max(abs(self.return_low or 0), abs(self.return_high or 0)) > UNBOUNDED:
            raise ValueError(f"return_low and return_high must lie within ±{UNBOUNDED:.0e}")
        for name in ("return_scale", "reward_scale"):
            if (scale := getattr(self, name)) <= 0:
                raise ValueError(f"{name} must be positive, not {scale}")
        if (self.data_low is None) != (self.data_high is None):
            raise ValueError("data_low and data_high must be given together")
        if self.horizon is not None:
            check_range("horizon", self.horizon, 1, MAX_HORIZON)

    def observation_shape(self, model: PolicySpec) -> Shape:
        """Of a dict, once it is flattened."""
        return model.state_shape if self.horizon is None else (model.state_size - 1,)

    def unflatten(self, flat: Any) -> Any:
        """An array [..., size] as the dict that the environment gives, if it gives one."""
        entries, end = {}, 0
        for key in self.observation_keys:
            end += key.size
            entries[key.name] = flat[..., end - key.size : end].reshape(flat.shape[:-1] + key.shape)
        return entries or flat

    def check_fits(self, model: PolicySpec) -> None:
        """Raises a ValueError unless these units can belong to that network."""
        of_states = "state_mean", "state_std", "state_low", "state_high"
        sizes = dict.fromkeys(of_states, model.state_size) | dict.fromkeys(
            ("action_offset", "action_scale", "action_low", "action_high"), model.n_actions
        )
        n_channels = math.prod(self.observation_shape(model))
        sizes |= dict.fromkeys(("data_low", "data_high"), n_channels)
        for name, size in (("observation_names", n_channels), ("action_names", model.n_actions)):
            names = getattr(self, name)
            if len(names) not in (0, size):
                raise ValueError(f"{name} has {len(names)} names, but the model needs {size}")
            if len(set(names)) < len(names) or not all(x and x.isprintable() for x in names):
                raise ValueError(f"{name} must be distinct, printable and not empty")
        for name, size in sizes.items():
            values = getattr(self, name)
            if values is not None and len(values) not in (1, size):
                raise ValueError(f"{name} has {len(values)} values, but the model needs {size}")
        for low, high in ((f"{x}_low", f"{x}_high") for x in ("state", "action", "data")):
            lows, highs = getattr(self, low), getattr(self, high)
            pairs = range(sizes[low] if lows and highs else 0)
            if any(lows[i % len(lows)] > highs[i % len(highs)] for i in pairs):
                raise ValueError(f"{low} must not exceed {high}")
        if self.sample and model.head not in ("gaussian", "categorical"):
            raise ValueError(f"sample=True needs a distribution, but the head is {model.head!r}")
        if (self.search is not None) != isinstance(model, TrajectorySpec):
            raise ValueError("a Trajectory Transformer needs a search, and no other model has one")
        for name in _NOT_PLANNED if self.search else ():
            if getattr(self, name) != getattr(ActingSpec, name):
                raise ValueError(f"{name} has no meaning for a Trajectory Transformer")
        if self.horizon and len(model.state_shape) > 1:
            raise ValueError("a horizon needs observations that are vectors or dicts, not images")
        size = sum(key.size for key in self.observation_keys)
        if self.observation_keys and (size,) != self.observation_shape(model):
            raise ValueError(
                f"observation_keys hold {size} values, but the state has shape {model.state_shape}"
            )
