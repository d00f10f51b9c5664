"""The front end for a `ModelSpec`: the graph of `fastdt.models`, layer by layer, without torch."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from fastdt.compiler.graph import (
    Activate,
    Add,
    AddPosition,
    Attention,
    Cache,
    Concat,
    Conv,
    Elementwise,
    Gate,
    Gather,
    Graph,
    Input,
    Linear,
    Newest,
    Node,
    Norm,
    Pad,
    Reduce,
    ScaleShift,
    Slice,
    State,
    StoreState,
    Tokens,
    chunks,
)
from fastdt.compiler.ops import Floats, Patches, PositionIndex
from fastdt.spec import EMBED_NORM_EPS, SINUSOID_BASE, ConvLayer, ModelSpec, Shape, StatePart


def _product(x: Node, y: Node) -> Node:
    return Elementwise(x, [("multiply", 0)], (y,))


class Translator:
    """Each method gives the node that one part of the model computes from its inputs."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Floats]) -> None:
        self.spec, self.weights = spec, weights

    def graph(self) -> Graph:
        spec, embedded = self.spec, self.embed()
        features, store = self.blocks(embedded), None
        if spec.lstm:
            features, store = self.recurrence(Newest(embedded), features)
        outputs = self.head(features, "head", *["reward_head"] * spec.reward_head)
        sliding = spec.attention == "sliding"
        return Graph(
            outputs, spec.context, spec.window_steps, sliding, spec.action_token, store=store
        )

    def linear(self, name: str, x: Node, full_precision: bool = False) -> Linear:
        weight = self.weights[f"{name}.weight"]
        bias = self.weights.get(f"{name}.bias", np.zeros(len(weight)))
        return Linear(x, weight, bias, full_precision=full_precision)

    def norm(self, name: str, x: Node, eps: float) -> Node:
        gain, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        if bias is not None:
            return ScaleShift(Norm(x, eps), gain, bias)
        squares = Reduce(_product(x, x), 1, "sum")  # RMSNorm
        size, floor = np.array([[x.width], [eps]], np.float32)
        root = Elementwise(squares, [("divide", size), ("add", floor), ("sqrt", None)])
        return ScaleShift(Elementwise(x, [("divide", 0)], (root,)), gain, 0 * gain)

    def head(self, features: Node, *names: str) -> Linear:
        """The outputs of these maps, side by side."""
        weight, bias = (
            np.concatenate([self.weights[f"{name}.{part}"] for name in names])
            for part in ("weight", "bias")
        )
        return Linear(features, weight, bias, full_precision=True)

    def embed(self) -> Node:
        spec, n_actions = self.spec, self.spec.n_actions
        given, tokens = Input(n_actions + 1 + spec.state_size), list[Node]()
        if spec.action_token:
            tokens.append(self.linear("embed_action", Slice(given, 0, n_actions), True))
        if spec.return_token:
            tokens.append(self.linear("embed_return", Slice(given, n_actions, 1), True))
        tokens.append(self.encode_state(Slice(given, n_actions + 1, spec.state_size)))

        x: Node = Activate(Tokens(tuple(tokens)), spec.embed_activation)
        if spec.n_timesteps and not spec.shared_timestep:
            x = AddPosition(x, self.weights["timesteps"], "timestep")
        if "padding" in self.weights:
            x = Pad(x, self.weights["padding"])
        if spec.n_timesteps and spec.shared_timestep:
            x = AddPosition(x, self.weights["timesteps"], "newest_timestep")
        if spec.embed_norm and spec.slots_after_norm:
            x = self.norm("embed_norm", x, EMBED_NORM_EPS)
        if spec.slots != "none":
            index: PositionIndex = (
                "slot_from_end" if spec.slots == "from_end" else "slot_from_start"
            )
            x = AddPosition(x, self.weights["slots"], index)
        if spec.embed_norm and not spec.slots_after_norm:
            x = self.norm("embed_norm", x, EMBED_NORM_EPS)
        return x

    def encode_state(self, state: Node) -> Node:
        spec, features, columns = self.spec, list[Node](), list[NDArray[np.int64]]()
        conv_numbers, offset = count(), 0
        for part in spec.state_parts:
            x = state if part.size == state.width else Slice(state, offset, part.size)
            features.append(self.features(part, x, conv_numbers))
            # PyTorch flattens a feature map channels first, and `Conv` puts them last.
            order = np.arange(part.n_features).reshape(part.feature_shapes[-1][0], -1).T.ravel()
            columns.append(sum(map(len, columns)) + order)
            offset += part.size
        x = features[0] if len(features) == 1 else Concat(tuple(features))

        layers = [(f"dense.{i}", each.activation, each.norm) for i, each in enumerate(spec.dense)]
        for i, (name, activation, norm) in enumerate(
            [*layers, ("project", spec.state_activation, False)]
        ):
            # Raw channels may differ widely in size, which narrow numbers cannot follow.
            reads_raw = i == 0 and not all(part.convs for part in spec.state_parts)
            linear = self.linear(f"embed_state.{name}", x, full_precision=reads_raw)
            if i == 0 and spec.conv_layers:
                linear = replace(linear, weight=linear.weight[:, np.concatenate(columns)])
            x = Activate(linear, activation)
            x = Norm(x, EMBED_NORM_EPS) if norm else x
        return x

    def features(self, part: StatePart, x: Node, conv_numbers: Iterator[int]) -> Node:
        if part.choices:
            owners = np.repeat(np.arange(part.size, dtype=np.int32), part.choices)
            indices = np.concatenate([np.arange(n, dtype=np.float32) for n in part.choices])
            return Elementwise(Gather(x, owners, 0 * indices), [("equal", indices)])
        shape = part.shape
        for layer, (channels, *sides) in zip(part.convs, part.feature_shapes[1:], strict=True):
            x = Activate(self.conv(next(conv_numbers), layer, x, shape), layer.activation)
            shape = (1, *sides, channels)
        return x

    def conv(self, number: int, layer: ConvLayer, x: Node, shape: Shape) -> Node:
        """`shape` is the input's, as `Space.image_shape` gives it."""
        (outer, height, width, inner), kernel = shape, layer.kernel
        weight, bias = (self.weights[f"embed_state.convs.{number}.{x}"] for x in ("weight", "bias"))
        weight = np.moveaxis(weight.reshape(-1, outer, inner, kernel, kernel), 2, -1)
        # A run is one row of a patch, whose values lie together.
        runs = np.add.outer(np.arange(outer) * height, np.arange(kernel)) * width * inner
        rows, columns = (np.arange(0, side - kernel + 1, layer.stride) for side in (height, width))
        origins = np.add.outer(rows * width, columns) * inner
        patches = Patches(
            origins.ravel().astype(np.int32), runs.ravel().astype(np.int32), kernel * inner
        )
        return Conv(x, weight.reshape(layer.channels, -1), bias, patches)

    def blocks(self, x: Node) -> Node:
        """The features of each step's newest token."""
        spec, eps = self.spec, self.spec.norm_eps
        for layer in range(spec.n_layers):
            for part, sublayer in (("attention", self.attention), ("mlp", self.mlp)):
                block = f"blocks.{layer}"
                if spec.post_norm:
                    x = self.norm(f"{block}.{part}_norm", Add(x, sublayer(block, x)), eps)
                    continue
                update = sublayer(block, self.norm(f"{block}.{part}_norm", x, eps))
                if spec.gated:
                    x = self.gru_gate(f"{block}.{part}_gate", x, Activate(update, "relu"))
                else:
                    x = Add(x, update)
        has_final_norm = spec.n_layers and not spec.post_norm
        return self.norm("final_norm", Newest(x), eps) if has_final_norm else Newest(x)

    def attention(self, block: str, x: Node) -> Node:
        spec, qkv = self.spec, self.linear(f"{block}.qkv", x)
        queries, keys, values = map(Linear, [x] * 3, np.split(qkv.weight, 3), np.split(qkv.bias, 3))
        scale = np.full(spec.width, (spec.width // spec.n_heads) ** -0.5, np.float32)
        content_bias = np.ravel(self.weights.get(f"{block}.positions.content_bias", 0))
        scaled = ScaleShift(queries, scale, scale * content_bias)
        distance_keys, distance_bias, reaches = self.distance_scores(block)
        cache = Cache(keys, values, spec.n_heads, reaches)
        mixed = Attention(scaled, cache, spec.n_heads, distance_keys, distance_bias)
        return self.linear(f"{block}.attention_out", mixed)

    def mlp(self, block: str, x: Node) -> Node:
        hidden = self.linear(f"{block}.mlp_in", x)
        if not self.spec.gated_mlp:
            return self.linear(f"{block}.mlp_out", Activate(hidden, self.spec.activation))
        gate, values = chunks(hidden, 2)
        return self.linear(
            f"{block}.mlp_out", _product(Activate(gate, self.spec.activation), values)
        )

    def distance_scores(
        self, block: str
    ) -> tuple[Floats | None, Floats | None, tuple[int, ...] | None]:
        """A key and a bias for each head and distance, and how many tokens each head sees.

        The queries hold the content bias u already. Their score for a distance, (q + v) · r, is
        (q + u) · r plus (v - u) · r, and the second term depends on the distance alone.
        """
        spec = self.spec
        if not spec.scores_by_distance:
            return None, None, None
        distances = np.arange(spec.window_steps * spec.tokens_per_step)
        keys, bias, reaches = None, np.zeros((spec.n_heads, len(distances))), None
        if spec.span_ramp:
            spans = self.weights[f"{block}.spans"].clip(0, 1)[:, None] * spec.context
            mask = ((spans - distances / spec.tokens_per_step) / spec.span_ramp + 1).clip(0, 1)
            reaches = tuple((mask > 0).sum(1).tolist())
            distances = distances[: max(reaches)]
            bias = np.log(mask, out=bias, where=mask > 0)[:, : len(distances)]
        if spec.relative_positions:
            frequencies = SINUSOID_BASE ** -(np.arange(0, spec.width, 2) / spec.width)
            angles = distances[:, None] * frequencies
            sinusoids = np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32)
            project, u, v = (
                self.weights[f"{block}.positions.{name}"]
                for name in ("project.weight", "content_bias", "position_bias")
            )
            keys = sinusoids[:, : spec.width] @ project.reshape(*u.shape, -1).mT  # [heads, n, size]
            bias = bias + (keys @ (v - u)[..., None])[..., 0] * u.shape[1] ** -0.5
        return keys, bias.astype(np.float32), reaches

    def gru_gate(self, name: str, stream: Node, update: Node) -> Node:
        width, bias = stream.width, self.weights[f"{name}.bias"]
        sums = Linear(update, self.weights[f"{name}.from_update.weight"], np.pad(-bias, width))
        gates = Add(Slice(sums, 0, 2 * width), self.linear(f"{name}.from_stream", stream))
        reset, opening = chunks(gates, 2)
        from_reset = self.linear(f"{name}.from_reset", Gate(reset, stream))
        candidate = Add(Slice(sums, 2 * width, width), from_reset)
        return Gate(opening, candidate, "tanh", residual=stream, keep="rest")

    def recurrence(self, embedded: Node, features: Node) -> tuple[Node, StoreState]:
        """The head's input, and the LSTM's next state."""
        x = self.gru_gate("recurrence.gate", embedded, features) if self.spec.n_layers else embedded
        output, cell = chunks(State(2 * x.width), 2)
        weights, lstm = self.weights, "recurrence.lstm"
        from_input = Linear(x, weights[f"{lstm}.weight_ih_l0"], weights[f"{lstm}.bias_ih_l0"])
        from_output = Linear(output, weights[f"{lstm}.weight_hh_l0"], weights[f"{lstm}.bias_hh_l0"])
        input_gate, forget_gate, candidate, output_gate = chunks(Add(from_output, from_input), 4)
        cell = Gate(input_gate, candidate, "tanh", residual=Gate(forget_gate, cell), keep="all")
        output = Gate(output_gate, cell, "tanh")
        return Concat((output, embedded)), StoreState(Concat((output, cell)))
