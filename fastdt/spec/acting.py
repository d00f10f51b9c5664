"""How an environment's units map to a model's."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdt._util.plain_data import PlainData, check_range
from fastdt.spec.model import ModelSpec, PolicySpec
from fastdt.spec.spaces import Shape, Space, SpaceKind, is_composite, sensor_channels, with_columns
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
class ActingSpec(PlainData):
    """How an environment's units map to the model's. One value stands for every dimension."""

    # state = (clip(observation, state_low, state_high) - state_mean) / state_std
    state_mean: tuple[float, ...] = (0.0,)
    state_std: tuple[float, ...] = (1.0,)
    state_low: tuple[float, ...] | None = field(default=None, kw_only=True)
    state_high: tuple[float, ...] | None = field(default=None, kw_only=True)
    # The observation's arrays, in the order in which they are flattened, and the action. Without
    # them, the model's shapes tell: see `observation_spaces` and `action_space_for`.
    observation_keys: tuple[Space, ...] = ()
    action_space: Space | None = field(default=None, kw_only=True)

    # A channel is one value of the action, or of the observation outside its images. These fields
    # change no action. A Discrete action has a name for each choice.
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
    delayed_rewards: bool = False  # the return-to-go stays at the target, whatever the rewards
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
        low, high = self.return_low, self.return_high
        if low is not None and high is not None and low > high:
            raise ValueError("return_low must not exceed return_high")
        for name in ("return_scale", "reward_scale"):
            if (scale := getattr(self, name)) <= 0:
                raise ValueError(f"{name} must be positive, not {scale}")
        if (self.data_low is None) != (self.data_high is None):
            raise ValueError("data_low and data_high must be given together")
        if self.horizon is not None:
            check_range("horizon", self.horizon, 1, MAX_HORIZON)

    def observation_shape(self, model: PolicySpec) -> Shape:
        """As `act` takes it. For a dict or a tuple, once it is flattened."""
        if self.observation_keys and not is_composite(self.observation_keys):
            return self.observation_keys[0].shape
        return model.state_shape if self.horizon is None else (model.state_size - 1,)

    def observation_spaces(self, model: PolicySpec) -> tuple[Space, ...]:
        kind: SpaceKind = "image" if isinstance(model, ModelSpec) and model.convs else "box"
        return self.observation_keys or (Space("", self.observation_shape(model), kind),)

    def action_space_for(self, model: PolicySpec) -> Space:
        if self.action_space:
            return self.action_space
        discrete = model.head == "categorical"
        return Space.discrete(model.n_actions) if discrete else Space("", (model.n_actions,))

    def observation_near(self, model: PolicySpec, flat: NDArray[Any]) -> Any:
        """The valid observation that is nearest to these raw values [..., state size]."""
        entries = {}
        for space, columns in with_columns(self.observation_spaces(model)):
            values, starts = flat[..., columns], np.array(space.all_starts)
            if space.all_choices:
                values = values.round().clip(starts, starts + space.all_choices - 1).astype(int)
            entries[space.name] = values.reshape(flat.shape[:-1] + space.shape)
        return entries.get("", entries)

    def check_fits(self, model: PolicySpec) -> None:
        """Raises a ValueError unless these units can belong to that network."""
        of_states = "state_mean", "state_std", "state_low", "state_high"
        sizes = dict.fromkeys(of_states, model.state_size) | dict.fromkeys(
            ("action_offset", "action_scale", "action_low", "action_high"), model.n_actions
        )
        self._check_spaces(model)
        n_channels = len(sensor_channels(self.observation_spaces(model)))
        n_action_names = self.action_space_for(model).n_action_names
        sizes |= dict.fromkeys(("data_low", "data_high"), n_channels)
        for name, size in (("observation_names", n_channels), ("action_names", n_action_names)):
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

    def _check_spaces(self, model: PolicySpec) -> None:
        keys, action = self.observation_keys, self.action_space_for(model)
        names, size = [key.name for key in keys], sum(key.size for key in keys)
        if len(set(names)) < len(names) or ("" in names and len(names) > 1):
            raise ValueError(f"observation_keys need distinct names, not {names}")
        if keys and size + bool(self.horizon) != model.state_size:
            raise ValueError(
                f"observation_keys hold {size} values, but the state has shape {model.state_shape}"
            )
        if is_composite(keys) and len(model.state_shape) > 1:
            raise ValueError(f"observation_keys need a flat state, not {model.state_shape}")
        n_choices = sum(action.all_choices)
        if bool(n_choices) != (model.head == "categorical") or action.kind == "image":
            raise ValueError(f"a {model.head} head cannot give the actions {action}")
        if (n_choices or action.size) != model.n_actions:
            raise ValueError(f"the actions are {action}, but n_actions is {model.n_actions}")
        if self.search and len(action.all_choices) > 1:
            raise ValueError(f"a Trajectory Transformer cannot plan the actions {action}")
