"""What a policy is, as plain data: its network (`ModelSpec`) and its units (`ActingSpec`)."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from fastdt._util.plain_data import PlainData, check_range
from fastdt.search_spec import SearchSpec

Activation = Literal["identity", "relu", "gelu", "gelu_tanh", "tanh", "silu"]
Attention = Literal["window", "sliding"]
Head = Literal["tanh", "linear", "gaussian", "categorical"]
Shape = tuple[int, ...]

MAX_WIDTH = 65_536
MAX_LAYERS = 256
MAX_CONTEXT = 65_536
MAX_HORIZON = 2**24  # float32 counts exactly up to here
MAX_VALUES = 2**24  # in one observation, feature map or timestep table column

UNBOUNDED = 1e38  # stands for an infinite bound, which JSON cannot hold
# Within these, every state and action fits in float32.
_LARGEST_VALUES = {
    "state_low": UNBOUNDED,
    "state_high": UNBOUNDED,
    "action_offset": 1e12,
    "action_scale": 1e12,
    "action_low": UNBOUNDED,
    "action_high": UNBOUNDED,
}

EMBED_NORM_EPS = 1e-5  # in every known codebase, whatever its blocks use
SINUSOID_BASE = 10_000.0  # of relative positions: all the sines, then all the cosines


@dataclass(frozen=True)
class ConvLayer(PlainData):
    """An unpadded, square convolution of the state encoder."""

    channels: int
    kernel: int
    stride: int
    activation: Activation = "relu"


@dataclass(frozen=True)
class DenseLayer(PlainData):
    """A hidden layer of the state encoder."""

    width: int
    activation: Activation = "relu"
    norm: bool = False  # a layer norm without gain or bias follows the activation


_TRAJECTORY_FIELDS = (
    *("state_shape", "n_actions", "width", "n_layers", "n_heads", "context", "attention"),
    *("mlp_width", "activation", "norm_eps", "bins"),
)
# Its bins are in the environment's units, and its search alone decides.
_NOT_PLANNED = (
    *("state_mean", "state_std", "action_offset", "action_scale", "return_scale"),
    *("horizon", "sample", "target_return", "delayed_rewards", "state_low", "state_high"),
)

ATARI_CONVS = (ConvLayer(32, 8, 4), ConvLayer(64, 4, 2), ConvLayer(64, 3, 1))
ATARI_EMBEDDING: dict[str, Any] = {  # the `ModelSpec` fields of the paper's Atari code
    "embed_activation": "tanh",
    "embed_norm": False,
    "shared_timestep": True,
    "slots": "from_start",
}


@dataclass(frozen=True)
class ModelSpec(PlainData):
    """A Decision Transformer's architecture. The defaults are the paper's Gym model."""

    state_shape: Shape  # (size,), or (channels, height, width) with `convs`
    n_actions: int  # dimensions, or choices for a categorical head
    width: int = 128
    n_layers: int = 3
    n_heads: int = 1
    context: int = 20  # steps, the current one included
    attention: Attention = "window"
    head: Head = "tanh"

    mlp_width: int | None = None  # None: four times `width`
    activation: Activation = "relu"
    norm_eps: float = 1e-5
    post_norm: bool = False  # norms follow each residual sum, and there is no final norm

    # For long memories: see docs/memory.md.
    relative_positions: bool = False  # Transformer-XL's scores, by distance in tokens
    gated: bool = False  # a ReLU and a GRU gate replace each residual sum
    span_ramp: int | None = None  # each head learns a span, which fades out over this many steps
    lstm: bool = False  # an LSTM lies between the blocks, if there are any, and the head

    # A state passes `convs`, `dense`, a projection to `width` and `state_activation`.
    convs: tuple[ConvLayer, ...] = ()
    dense: tuple[DenseLayer, ...] = ()
    state_activation: Activation = "identity"
    return_token: bool = True
    action_token: bool = True  # without it, the model never sees its actions

    # Every token then gets `embed_activation`, its timestep row, its slot row and the norm.
    embed_activation: Activation = "identity"
    n_timesteps: int = 1000  # 0: no table. Later steps use the last row.
    shared_timestep: bool = False  # the whole window takes the newest step's row
    slots: Literal["none", "from_start", "from_end"] = "none"  # the end a short window touches
    slots_after_norm: bool = False
    embed_norm: bool = True

    # Windows are left-padded to this many steps with stored tokens, which are attended to.
    padded_context: int | None = None

    # A Trajectory Transformer has a token for each value of a step, with up to this many bins.
    bins: int = 0  # 0: a Decision Transformer

    # A second head predicts each step's reward, for callers who have none to give.
    reward_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("n_actions", "width", "n_heads"):
            check_range(name, getattr(self, name), 1, MAX_WIDTH)
        check_range("mlp_width", self.hidden_width, 1, 4 * MAX_WIDTH)
        check_range("n_layers", self.n_layers, 0 if self.lstm else 1, MAX_LAYERS)
        check_range("context", self.context, 1, MAX_CONTEXT)
        check_range("padded_context", self.window_steps, self.context, MAX_CONTEXT)
        check_range("n_timesteps", self.n_timesteps, 0, MAX_VALUES)
        if self.width % self.n_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must divide the width ({self.width})")
        if self.norm_eps <= 0:
            raise ValueError(f"norm_eps must be positive, not {self.norm_eps}")
        if self.attention == "sliding" and self.positions_follow_window:
            raise ValueError(
                "attention='sliding' has no meaning for this model: its position embeddings "
                "or padding are tied to the window"
            )
        self._check_encoder()
        self._check_memory()
        if self.bins:
            self._check_tokens()

    def _check_tokens(self) -> None:
        discrete = self.head == "categorical"
        check_range("bins", self.bins, max(2, self.n_actions * discrete), MAX_WIDTH)
        check_range("context", self.context, 2, MAX_CONTEXT)
        check_range("the tokens in a window", self.context * self.tokens_per_step, 1, MAX_CONTEXT)
        fixed = {"return_token": False, "n_timesteps": 0, "embed_norm": False}
        fixed |= {"head": "categorical" if discrete else "linear"}  # type: ignore[dict-item]
        for name, declared in self.__dataclass_fields__.items():
            value = fixed.get(name, declared.default)
            if name not in _TRAJECTORY_FIELDS and getattr(self, name) != value:
                raise ValueError(f"a Trajectory Transformer needs {name}={value!r}")

    def _check_memory(self) -> None:
        if self.gated and self.post_norm:
            raise ValueError("gates need norms before each sublayer, so not post_norm")
        if self.span_ramp is not None:
            check_range("span_ramp", self.span_ramp, 1, MAX_CONTEXT)
        if (self.lstm or self.span_ramp) and self.attention != "sliding":
            raise ValueError("a model with an LSTM or learned spans needs attention='sliding'")

    def _check_encoder(self) -> None:
        if len(self.state_shape) != (3 if self.convs else 1):
            raise ValueError(
                f"state_shape must be (size,), or (channels, height, width) with convs, "
                f"not {self.state_shape}"
            )
        check_range("the encoder's depth", len(self.convs) + len(self.dense), 0, MAX_LAYERS)
        for conv in self.convs:
            check_range("a convolution's kernel", conv.kernel, 1, MAX_WIDTH)
            check_range("a convolution's stride", conv.stride, 1, MAX_WIDTH)
        for shape in (*self.feature_shapes, *((layer.width,) for layer in self.dense)):
            if min(shape) < 1 or math.prod(shape) > MAX_VALUES:
                raise ValueError(
                    f"the state and its features must hold 1 to {MAX_VALUES:,} values, "
                    f"but one has shape {shape}"
                )

    @property
    def state_size(self) -> int:
        return math.prod(self.state_shape)

    @property
    def hidden_width(self) -> int:
        return 4 * self.width if self.mlp_width is None else self.mlp_width

    @property
    def n_outputs(self) -> int:
        """A Gaussian head gives the means, then the raw log standard deviations."""
        return self.n_actions * (2 if self.head == "gaussian" else 1)

    @property
    def n_reward_outputs(self) -> int:
        """The reward is linear in the action: a slope for each dimension, then the intercept."""
        return self.n_actions + 1 if self.reward_head else 0

    @property
    def tokens_per_step(self) -> int:
        if self.bins:  # the state, the action, the reward and the value
            return self.state_size + (1 if self.head == "categorical" else self.n_actions) + 2
        return self.return_token + 1 + self.action_token

    @property
    def scores_by_distance(self) -> bool:
        """Whether attention depends on how far back a key lies."""
        return self.relative_positions or self.span_ramp is not None

    @property
    def window_steps(self) -> int:
        return self.context if self.padded_context is None else self.padded_context

    @property
    def positions_follow_window(self) -> bool:
        """Whether a token's embedding, or what precedes it, changes with every step."""
        shared = self.shared_timestep and self.n_timesteps > 0
        return shared or self.slots != "none" or self.padded_context is not None

    @property
    def weights_fix_context(self) -> bool:
        """Spans are shares of it, and a Trajectory Transformer has a position for each token."""
        return bool(self.span_ramp or self.bins)

    @property
    def history_steps(self) -> int:
        """How many steps can influence an action, the current one included, LSTMs aside."""
        hops = self.n_layers if self.attention == "sliding" else 1
        return hops * (self.context - 1) + 1

    @property
    def feature_shapes(self) -> list[Shape]:
        """The state's shape, then its shape after each convolution."""
        shapes = [self.state_shape]
        for conv in self.convs:
            sides = ((side - conv.kernel) // conv.stride + 1 for side in shapes[-1][1:])
            shapes.append((conv.channels, *sides))
        return shapes

    def weight_shapes(self) -> dict[str, Shape]:
        """The PyTorch model's `state_dict`, as shapes: for checking a file without torch."""
        shapes: dict[str, Shape] = {}
        width = self.width

        def affine(name: str, *shape: int) -> None:
            shapes[f"{name}.weight"], shapes[f"{name}.bias"] = shape, shape[:1]

        def gate(name: str) -> None:
            for source, n_parts in (("update", 3), ("stream", 2), ("reset", 1)):
                shapes[f"{name}.from_{source}.weight"] = (n_parts * width, width)
            shapes[f"{name}.bias"] = (width,)

        for i, (conv, source) in enumerate(zip(self.convs, self.feature_shapes, strict=False)):
            affine(f"embed_state.convs.{i}", conv.channels, source[0], conv.kernel, conv.kernel)
        size = math.prod(self.feature_shapes[-1])
        for i, layer in enumerate(self.dense):
            affine(f"embed_state.dense.{i}", layer.width, size)
            size = layer.width
        affine("embed_state.project", width, size)
        if self.action_token:
            affine("embed_action", width, self.n_actions)
        if self.return_token:
            affine("embed_return", width, 1)
        if self.n_timesteps:
            shapes["timesteps"] = (self.n_timesteps, width)
        if self.slots != "none":
            shapes["slots"] = (self.window_steps * self.tokens_per_step, width)
        if self.padded_context is not None:
            shapes["padding"] = (self.tokens_per_step, width)
        if self.embed_norm:
            affine("embed_norm", width)
        for i in range(self.n_layers):
            affine(f"blocks.{i}.attention_norm", width)
            affine(f"blocks.{i}.qkv", 3 * width, width)
            affine(f"blocks.{i}.attention_out", width, width)
            affine(f"blocks.{i}.mlp_norm", width)
            affine(f"blocks.{i}.mlp_in", self.hidden_width, width)
            affine(f"blocks.{i}.mlp_out", width, self.hidden_width)
            if self.relative_positions:
                shapes[f"blocks.{i}.positions.project.weight"] = (width, width)
                for name in ("content_bias", "position_bias"):
                    shapes[f"blocks.{i}.positions.{name}"] = (self.n_heads, width // self.n_heads)
            if self.span_ramp:
                shapes[f"blocks.{i}.spans"] = (self.n_heads,)
            if self.gated:
                gate(f"blocks.{i}.attention_gate")
                gate(f"blocks.{i}.mlp_gate")
        if self.n_layers and not self.post_norm:
            affine("final_norm", width)
        if self.lstm and self.n_layers:
            gate("recurrence.gate")
        for part in ("ih", "hh") if self.lstm else ():
            shapes[f"recurrence.lstm.weight_{part}_l0"] = (4 * width, width)
            shapes[f"recurrence.lstm.bias_{part}_l0"] = (4 * width,)
        n_features = 2 * width if self.lstm else width
        affine("head", self.n_outputs, n_features)
        if self.reward_head:
            affine("reward_head", self.n_reward_outputs, n_features)
        if self.bins:
            shapes = {name: x for name, x in shapes.items() if not name.startswith("embed_")}
            shapes["bin_starts"] = shapes["bin_values"] = table = (self.tokens_per_step, self.bins)
            shapes |= {"embeddings": (*table, width), "positions": (self.context * table[0], width)}
            affine("head", math.prod(table), width)
        return shapes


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
        if self.horizon is not None:
            check_range("horizon", self.horizon, 1, MAX_HORIZON)

    def observation_shape(self, model: ModelSpec) -> Shape:
        """Of a dict, once it is flattened."""
        return model.state_shape if self.horizon is None else (model.state_size - 1,)

    def check_fits(self, model: ModelSpec) -> None:
        """Raises a ValueError unless these units can belong to that network."""
        of_states = "state_mean", "state_std", "state_low", "state_high"
        sizes = dict.fromkeys(of_states, model.state_size) | dict.fromkeys(
            ("action_offset", "action_scale", "action_low", "action_high"), model.n_actions
        )
        for name, size in sizes.items():
            values = getattr(self, name)
            if values is not None and len(values) not in (1, size):
                raise ValueError(f"{name} has {len(values)} values, but the model needs {size}")
        for low, high in (("state_low", "state_high"), ("action_low", "action_high")):
            lows, highs = getattr(self, low), getattr(self, high)
            pairs = range(sizes[low] if lows and highs else 0)
            if any(lows[i % len(lows)] > highs[i % len(highs)] for i in pairs):
                raise ValueError(f"{low} must not exceed {high}")
        if self.sample and model.head not in ("gaussian", "categorical"):
            raise ValueError(f"sample=True needs a distribution, but the head is {model.head!r}")
        if (self.search is None) != (model.bins == 0):
            raise ValueError("a Trajectory Transformer needs a search, and no other model has one")
        for name in _NOT_PLANNED if self.search else ():
            if getattr(self, name) != getattr(ActingSpec, name):
                raise ValueError(f"{name} has no meaning for a Trajectory Transformer")
        if self.horizon and model.convs:
            raise ValueError("a horizon needs observations that are vectors or dicts, not images")
        size = sum(key.size for key in self.observation_keys)
        if self.observation_keys and (size,) != self.observation_shape(model):
            raise ValueError(
                f"observation_keys hold {size} values, but the state has shape {model.state_shape}"
            )
