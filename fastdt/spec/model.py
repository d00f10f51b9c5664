"""A Decision Transformer's architecture."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from fastdt._util.plain_data import PlainData, check_range
from fastdt.spec.spaces import Shape

Activation = Literal["identity", "relu", "gelu", "gelu_tanh", "tanh", "silu"]
Attention = Literal["window", "sliding"]
Head = Literal["tanh", "linear", "gaussian", "categorical"]

MAX_WIDTH = 65_536
MAX_LAYERS = 256
MAX_CONTEXT = 65_536
MAX_VALUES = 2**24  # in one observation, feature map or timestep table column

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


@dataclass(frozen=True)
class StatePart(PlainData):
    """Consecutive values of a flat state, and how they become features. By default, unchanged."""

    shape: Shape  # (size,), or with `convs` an image's `Space.image_shape`
    convs: tuple[ConvLayer, ...] = ()
    choices: tuple[int, ...] = ()  # each value is an index below this, and becomes one-hot

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.shape) != (4 if self.convs else 1):
            raise ValueError(f"a part's shape has 1 axis, or 4 with convs, so not {self.shape}")
        if self.choices and (self.shape != (len(self.choices),) or min(self.choices) < 1):
            raise ValueError(f"a part of shape {self.shape} cannot have the choices {self.choices}")
        for conv in self.convs:
            check_range("a convolution's kernel", conv.kernel, 1, MAX_WIDTH)
            check_range("a convolution's stride", conv.stride, 1, MAX_WIDTH)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def feature_shapes(self) -> list[Shape]:
        """An image's (channels, height, width), then that after each convolution."""
        if not self.convs:
            return [(sum(self.choices) or self.size,)]
        outer, height, width, inner = self.shape
        shapes: list[Shape] = [(outer * inner, height, width)]
        for conv in self.convs:
            sides = ((side - conv.kernel) // conv.stride + 1 for side in shapes[-1][1:])
            shapes.append((conv.channels, *sides))
        return shapes

    @property
    def n_features(self) -> int:
        return math.prod(self.feature_shapes[-1])


ATARI_CONVS = (ConvLayer(32, 8, 4), ConvLayer(64, 4, 2), ConvLayer(64, 3, 1))
ATARI_EMBEDDING: dict[str, Any] = {  # the `ModelSpec` fields of the paper's Atari code
    "embed_activation": "tanh",
    "embed_norm": False,
    "shared_timestep": True,
    "slots": "from_start",
}


@dataclass(frozen=True)
class PolicySpec(PlainData):
    """The inputs and outputs that every kind of model has."""

    state_shape: Shape  # (size,), or (channels, height, width) with `convs`
    n_actions: int  # dimensions, or choices for a categorical head
    context: int = 20  # steps, the current one included
    attention: Attention = "window"
    head: Head = "tanh"

    title: ClassVar[str]  # of this kind of model, for messages
    weight_type: ClassVar[str] = "float32"
    return_token = True  # whether it reads returns-to-go
    reward_head = False
    lstm = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("n_actions", self.n_actions, 1, MAX_WIDTH)
        check_range("context", self.context, 1, MAX_CONTEXT)

    @property
    def state_size(self) -> int:
        return math.prod(self.state_shape)

    @property
    def n_outputs(self) -> int:
        """A Gaussian head gives the means, then the raw log standard deviations."""
        return self.n_actions * (2 if self.head == "gaussian" else 1)

    @property
    def n_reward_outputs(self) -> int:
        """The reward is linear in the action: a slope for each dimension, then the intercept."""
        return self.n_actions + 1 if self.reward_head else 0

    @property
    def history_steps(self) -> int:
        """How many steps can influence an action, the current one included, LSTMs aside."""
        return self.context

    @property
    def tied_to_context(self) -> str | None:
        """What was learned for this context and fits no other, if anything."""
        return None

    def weight_shapes(self) -> dict[str, Shape]:
        """What a checkpoint must hold, so that a file can be checked without PyTorch."""
        raise NotImplementedError


@dataclass(frozen=True)
class TransformerSpec(PolicySpec):
    """The sizes that Decision Transformers and Trajectory Transformers share."""

    width: int = 128
    n_layers: int = 3
    n_heads: int = 1
    mlp_width: int | None = None  # None: four times `width`
    activation: Activation = "relu"
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("width", "n_heads"):
            check_range(name, getattr(self, name), 1, MAX_WIDTH)
        check_range("mlp_width", self.hidden_width, 1, 4 * MAX_WIDTH)
        if self.width % self.n_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must divide the width ({self.width})")
        if self.norm_eps <= 0:
            raise ValueError(f"norm_eps must be positive, not {self.norm_eps}")

    @property
    def hidden_width(self) -> int:
        return 4 * self.width if self.mlp_width is None else self.mlp_width

    @property
    def history_steps(self) -> int:
        hops = self.n_layers if self.attention == "sliding" else 1
        return hops * (self.context - 1) + 1


@dataclass(frozen=True)
class ModelSpec(TransformerSpec):
    """A Decision Transformer's architecture. The defaults are the paper's Gym model."""

    title = "Decision Transformer"

    post_norm: bool = False  # norms follow each residual sum, and there is no final norm
    rms_norm: bool = False  # the blocks' norms and the final one are RMSNorm, which has no bias
    gated_mlp: bool = False  # the MLP's activation gates a second projection, as in SwiGLU

    # For long memories: see docs/memory.md.
    relative_positions: bool = False  # Transformer-XL's scores, by distance in tokens
    gated: bool = False  # a ReLU and a GRU gate replace each residual sum
    span_ramp: int | None = None  # each head learns a span, which fades out over this many steps
    lstm: bool = False  # an LSTM lies between the blocks, if there are any, and the head

    # A state passes `convs`, `dense`, a projection to `width` and `state_activation`.
    convs: tuple[ConvLayer, ...] = ()
    # In place of `convs`: each part of a flat state gives features, which lie side by side.
    parts: tuple[StatePart, ...] = field(default=(), kw_only=True)
    dense: tuple[DenseLayer, ...] = ()
    state_activation: Activation = "identity"
    return_token: bool = True
    action_token: bool = True  # without it, the model never sees its actions

    # Every token then gets `embed_activation`, its timestep row, its slot row and the norm.
    embed_activation: Activation = "identity"
    n_timesteps: int = 1000  # 0: no table. Later steps use the last row.
    shared_timestep: bool = False  # the whole window takes the newest step's row
    slots: Literal["none", "from_start", "from_end"] = "none"  # where positions count from
    slots_after_norm: bool = False
    embed_norm: bool = True

    # Windows are left-padded to this many steps with stored tokens, which are attended to.
    padded_context: int | None = None

    # A second head predicts each step's reward, for callers who have none to give.
    reward_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("n_layers", self.n_layers, 0 if self.lstm else 1, MAX_LAYERS)
        check_range("padded_context", self.window_steps, self.context, MAX_CONTEXT)
        check_range("n_timesteps", self.n_timesteps, 0, MAX_VALUES)
        if self.attention == "sliding" and self.positions_follow_window:
            raise ValueError(
                "attention='sliding' has no meaning for this model: its position embeddings "
                "or padding are tied to the window"
            )
        self._check_encoder()
        self._check_memory()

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
        parts = self.state_parts
        if self.parts and (self.convs or sum(part.size for part in parts) != self.state_size):
            raise ValueError(
                f"parts must add up to the state's {self.state_size} values, with no convs"
            )
        depth = sum(len(part.convs) for part in parts) + len(self.dense)
        check_range("the encoder's depth", depth, 0, MAX_LAYERS)
        shapes = [shape for part in parts for shape in (part.shape, *part.feature_shapes)]
        totals = [(self.state_size,), (self.n_state_features,)]
        for shape in (*shapes, *totals, *((layer.width,) for layer in self.dense)):
            if min(shape) < 1 or math.prod(shape) > MAX_VALUES:
                raise ValueError(
                    f"the state and its features must hold 1 to {MAX_VALUES:,} values, "
                    f"but one has shape {shape}"
                )

    @property
    def tokens_per_step(self) -> int:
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
    def tied_to_context(self) -> str | None:
        return "learned spans" if self.span_ramp else None

    @property
    def state_parts(self) -> tuple[StatePart, ...]:
        """`parts`, or else the whole state as one."""
        return self.parts or (StatePart(self.state_shape + (1,) * bool(self.convs), self.convs),)

    @property
    def conv_layers(self) -> list[tuple[ConvLayer, Shape]]:
        """The convolutions of all parts in turn, each with the shape of its input."""
        return [
            x
            for part in self.state_parts
            for x in zip(part.convs, part.feature_shapes, strict=False)
        ]

    @property
    def n_state_features(self) -> int:
        return sum(part.n_features for part in self.state_parts)

    def weight_shapes(self) -> dict[str, Shape]:
        """The PyTorch model's `state_dict`, as shapes."""
        shapes: dict[str, Shape] = {}
        width = self.width

        def affine(name: str, *shape: int) -> None:
            shapes[f"{name}.weight"], shapes[f"{name}.bias"] = shape, shape[:1]

        def norm(name: str) -> None:
            affine(name, width)
            if self.rms_norm:
                del shapes[f"{name}.bias"]

        def gate(name: str) -> None:
            for source, n_parts in (("update", 3), ("stream", 2), ("reset", 1)):
                shapes[f"{name}.from_{source}.weight"] = (n_parts * width, width)
            shapes[f"{name}.bias"] = (width,)

        for i, (conv, source) in enumerate(self.conv_layers):
            affine(f"embed_state.convs.{i}", conv.channels, source[0], conv.kernel, conv.kernel)
        size = self.n_state_features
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
            norm(f"blocks.{i}.attention_norm")
            affine(f"blocks.{i}.qkv", 3 * width, width)
            affine(f"blocks.{i}.attention_out", width, width)
            norm(f"blocks.{i}.mlp_norm")
            affine(f"blocks.{i}.mlp_in", self.hidden_width * (1 + self.gated_mlp), width)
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
            norm("final_norm")
        if self.lstm and self.n_layers:
            gate("recurrence.gate")
        for part in ("ih", "hh") if self.lstm else ():
            shapes[f"recurrence.lstm.weight_{part}_l0"] = (4 * width, width)
            shapes[f"recurrence.lstm.bias_{part}_l0"] = (4 * width,)
        n_features = 2 * width if self.lstm else width
        affine("head", self.n_outputs, n_features)
        if self.reward_head:
            affine("reward_head", self.n_reward_outputs, n_features)
        return shapes
