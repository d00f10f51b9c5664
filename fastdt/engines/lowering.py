"""Turns a model into a `Program`, leaving out all the work that cannot change an action."""

import math

import numpy as np

from fastdt.checkpoint import Weights
from fastdt.engines import long_memory
from fastdt.engines.affine import Affine, Row, stacked
from fastdt.engines.ops import (
    Activate,
    AddPosition,
    Append,
    Attend,
    CacheShape,
    Columns,
    Conv,
    Norm,
    Op,
    Program,
    Stage,
)
from fastdt.spec import EMBED_NORM_EPS, Activation, ModelSpec


def lower(spec: ModelSpec, weights: Weights, *, fewest_ops: bool = False) -> Program:
    """`fewest_ops` suits a GPU, where one more op costs more than a little more arithmetic."""
    return Lowering(spec, weights).program(fewest_ops)


class Lowering:
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.weights = spec, weights
        self.caches: list[CacheShape] = []
        # The token, window and final stages all begin with these columns.
        self.row = Row()
        self.x = self.row.take(spec.width)  # the residual stream
        # An LSTM also reads the stream as it was before the blocks.
        self.embedded = self.row.take(spec.width) if spec.lstm and spec.n_layers else self.x
        self.wide = self.row.take(max(3 * spec.width, spec.hidden_width))  # q, k, v, or the MLP's
        self.narrow = self.row.take(spec.width)  # a norm's output, or attention's
        self.update = self.row.take(spec.width) if spec.gated else self.x  # a sublayer's output

    def program(self, fewest_ops: bool) -> Program:
        spec = self.spec
        encode, tokens = self.encode()
        token_width = self.row.width
        ops, n_fixed = self.embed()
        n_kept = n_carried = self.embedded.offset + spec.width
        with_queries = self.wide.offset + spec.width  # the columns up to the end of the queries
        if not spec.positions_follow_window:
            n_fixed = len(ops)
        for layer in range(spec.n_layers - 1):
            project, mix = self.attention(layer)
            ops += project
            if layer == 0 and not spec.positions_follow_window and not fewest_ops:
                # Until tokens first attend to each other, nothing depends on the window.
                n_fixed, n_kept = len(ops), with_queries
            ops += mix + self.after_attention(layer)

        # In the last layer, older tokens only offer keys and values.
        lasting = spec.attention == "sliding"  # whether every cache outlives a move of the window
        final = list[Op]()
        if spec.n_layers:
            if fewest_ops:
                (store, final), n_carried = self.attention(spec.n_layers - 1), with_queries
            else:
                lasting |= spec.n_layers == 1 and not spec.positions_follow_window
                pays = spec.n_heads == 1 or not lasting
                store, final = self.last_attention(absorb=pays and not spec.scores_by_distance)
            ops += store
            final += self.after_attention(spec.n_layers - 1)
        if lasting:
            n_fixed, n_kept = len(ops), 0
        outputs = self.row.take(spec.n_outputs + spec.n_reward_outputs)
        final += self.recurrent_head(outputs) if spec.lstm else self.head(outputs)

        return Program(
            encode=encode,
            token=Stage(ops[:n_fixed], token_width),
            window=Stage(ops[n_fixed:], token_width),
            final=Stage(final, self.row.width),
            n_inputs=spec.n_actions + 1 + spec.state_size,
            tokens=tokens,
            n_kept=n_kept,
            n_carried=n_carried,
            outputs=outputs,
            caches=self.caches,
            context=spec.context,
            window_steps=spec.window_steps,
            sliding=spec.attention == "sliding",
            padding=self.weights.get("padding"),
            action_token=spec.action_token,
        )

    def affine(self, name: str, norm: str | None = None) -> Affine:
        """A stored linear map, with the gain and bias of the pre-norm `norm` folded in."""
        stored = Affine(self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])
        return stored if norm is None else self.after_norm(stored, norm)

    def after_norm(self, affine: Affine, norm: str) -> Affine:
        if self.spec.post_norm:
            return affine
        weight, bias = affine
        shift = np.einsum("oi,i->o", weight, self.weights[f"{norm}.bias"], dtype=np.float64)
        return Affine(weight * self.weights[f"{norm}.weight"], bias + shift)

    def norm_in_place(self, name: str, eps: float) -> Norm:
        return Norm(
            self.x, self.x, eps, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        )

    def pre_norm(self) -> tuple[list[Op], Columns]:
        """The ops that give a sublayer its input, and where that input is."""
        if self.spec.post_norm:
            return [], self.x
        return [Norm(self.x, self.narrow, self.spec.norm_eps)], self.narrow

    def encode(self) -> tuple[Stage, list[Columns]]:
        spec, row = self.spec, Row()
        row.take(spec.n_actions + 1 + spec.state_size)
        ops: list[Op] = []

        def dense(affine: Affine, source: Columns, activation: Activation = "identity") -> Columns:
            target = row.take(len(affine.bias))
            reads_input = source.offset <= spec.n_actions + 1
            ops.append(affine.op(source, target, activation=activation, full_precision=reads_input))
            return target

        tokens = []
        if spec.action_token:
            tokens.append(dense(self.affine("embed_action"), Columns(0, spec.n_actions)))
        if spec.return_token:
            tokens.append(dense(self.affine("embed_return"), Columns(spec.n_actions, 1)))

        state = Columns(spec.n_actions + 1, spec.state_size)
        for i, shape in enumerate(spec.feature_shapes[1:]):
            source, state = state, row.take(math.prod(shape))
            ops.append(self.conv(i, source, state))
        layers = [(f"dense.{i}", layer.activation) for i, layer in enumerate(spec.dense)]
        for i, (name, activation) in enumerate([*layers, ("project", spec.state_activation)]):
            weight, bias = self.affine(f"embed_state.{name}")
            if i == 0 and spec.convs:  # PyTorch flattens channels first; Conv writes them last
                weight = weight.reshape(len(bias), *spec.feature_shapes[-1]).transpose(0, 2, 3, 1)
            state = dense(Affine(weight.reshape(len(bias), -1), bias), state, activation)
            if i < len(spec.dense) and spec.dense[i].norm:
                ops.append(Norm(state, state, EMBED_NORM_EPS))
        return Stage(ops, row.width), [*tokens, state]

    def conv(self, index: int, source: Columns, target: Columns) -> Conv:
        layer = self.spec.convs[index]
        (channels, height, width), (_, rows, columns) = self.spec.feature_shapes[index : index + 2]
        weight, bias = self.affine(f"embed_state.convs.{index}")
        if index == 0:  # the observation is [channel, row, column]
            pixel = 1
            runs = np.add.outer(np.arange(channels) * height, np.arange(layer.kernel)) * width
        else:
            pixel = channels
            runs = np.arange(layer.kernel) * width * channels
            weight = weight.transpose(0, 2, 3, 1)
        origins = np.add.outer(np.arange(rows) * width, np.arange(columns)) * layer.stride * pixel
        return Conv(
            source,
            target,
            np.ascontiguousarray(weight, np.float32).reshape(layer.channels, -1),
            bias.astype(np.float32),
            layer.activation,
            origins.ravel().astype(np.int32),
            runs.ravel().astype(np.int32),
            run_length=layer.kernel * pixel,
        )

    def embed(self) -> tuple[list[Op], int]:
        """The ops before the first block, and how many of them ignore where the window begins."""
        spec, ops = self.spec, list[Op]()
        if spec.embed_activation != "identity":
            ops.append(Activate(self.x, spec.embed_activation))
        if spec.n_timesteps and not spec.shared_timestep:
            ops.append(AddPosition(self.x, self.weights["timesteps"], "timestep"))
        n_fixed = len(ops)
        if spec.n_timesteps and spec.shared_timestep:
            ops.append(AddPosition(self.x, self.weights["timesteps"], "newest_timestep"))
        slots, norm = list[Op](), list[Op]()
        if spec.slots == "from_start":
            slots.append(AddPosition(self.x, self.weights["slots"], "slot_from_start"))
        elif spec.slots == "from_end":
            slots.append(AddPosition(self.x, self.weights["slots"], "slot_from_end"))
        if spec.embed_norm:
            norm.append(self.norm_in_place("embed_norm", EMBED_NORM_EPS))
        ops += norm + slots if spec.slots_after_norm else slots + norm
        if self.embedded != self.x:
            copy = Affine(np.eye(spec.width), np.zeros(spec.width))
            ops.append(copy.op(self.x, self.embedded, full_precision=True))
        return ops, n_fixed

    def projections(self, layer: int) -> tuple[Affine, Affine, Affine, Affine]:
        """A layer's scaled query map, and its key, value and output maps."""
        weight, bias = self.affine(f"blocks.{layer}.qkv", f"blocks.{layer}.attention_norm")
        query, key, value = map(Affine, np.split(weight, 3), np.split(bias, 3))
        scale = (self.spec.width // self.spec.n_heads) ** -0.5
        content_bias = np.ravel(self.weights.get(f"blocks.{layer}.positions.content_bias", 0))
        query = Affine(query.weight * scale, (query.bias + content_bias) * scale)
        return query, key, value, self.affine(f"blocks.{layer}.attention_out")

    def transposed_key(self, key: Affine) -> Affine:
        """Maps each head's query to one that scores the layer's inputs as it would their keys.

        The key's bias adds the same to all of a query's scores, so the softmax ignores it.
        """
        by_head = key.weight.reshape(self.spec.n_heads, -1, self.spec.width).transpose(0, 2, 1)
        weight = by_head[0] if self.spec.n_heads == 1 else by_head
        return Affine(weight, np.zeros(weight.shape[:-1]))

    def new_cache(self, n_heads: int, reaches: tuple[int, ...] | None = None) -> int:
        self.caches.append(CacheShape(n_heads, self.spec.width // n_heads, reaches))
        return len(self.caches) - 1

    def attend(self, layer: int, queries: Columns) -> Attend:
        """Attention to a new cache of projected keys and values."""
        keys, bias, reaches = long_memory.distance_scores(
            self.spec, self.weights, f"blocks.{layer}"
        )
        cache = self.new_cache(self.spec.n_heads, reaches)
        return Attend(
            queries, self.narrow, cache, self.spec.n_heads, distance_keys=keys, distance_bias=bias
        )

    def merge(self, gate: str, affine: Affine, source: Columns, sparse: bool = False) -> list[Op]:
        """A sublayer's last map, and how its result joins the stream."""
        if not self.spec.gated:
            return [affine.op(source, self.x, accumulate=True, sparse_source=sparse)]
        sums = Columns(self.wide.offset, 3 * self.spec.width)
        return [
            affine.op(source, self.update, activation="relu", sparse_source=sparse),
            long_memory.gate_update(self.weights, gate).op(self.update, sums),
            *long_memory.gate_stream(self.weights, gate, self.x, sums, self.narrow),
        ]

    def attention(self, layer: int) -> tuple[list[Op], list[Op]]:
        """A layer's attention: the ops that fill its cache, and the ops that read it."""
        spec, width = self.spec, self.spec.width
        query, key, value, out = self.projections(layer)
        ops, source = self.pre_norm()
        if spec.n_heads == 1 and not (spec.gated or spec.scores_by_distance):
            # Four matrices fold into two.
            cache, both = self.new_cache(1), Columns(self.wide.offset, 2 * width)
            folded = stacked(self.transposed_key(key).after(query), out.after(value))
            ops += [folded.op(source, both), Append(source, both.part(1, 2), cache)]
            return ops, [Attend(both.part(0, 2), self.x, cache, 1, accumulate=True)]
        qkv = Columns(self.wide.offset, 3 * width)
        ops.append(stacked(query, key, value).op(source, qkv))
        attend = self.attend(layer, qkv.part(0, 3))
        ops.append(Append(qkv.part(1, 3), qkv.part(2, 3), attend.cache))
        return ops, [attend, *self.merge(f"blocks.{layer}.attention_gate", out, self.narrow)]

    def last_attention(self, absorb: bool) -> tuple[list[Op], list[Op]]:
        """The last layer's attention: the ops for every token, and those for the newest alone.

        With `absorb` the cache holds the layer's inputs. The key map is applied to the one query
        and the value map to the one weighted sum, so that no other token is projected at all.
        """
        width, n_heads, layer = self.spec.width, self.spec.n_heads, self.spec.n_layers - 1
        query, key, value, out = self.projections(layer)
        normalise, source = self.pre_norm()
        queries = Columns(self.wide.offset, width)
        store: list[Op]
        mix: list[Op]
        if not absorb:
            both, attend = Columns(self.wide.offset, 2 * width), self.attend(layer, queries)
            append = Append(both.part(0, 2), both.part(1, 2), attend.cache)
            store, mix = [stacked(key, value).op(source, both), append], [attend]
        else:
            cache = self.new_cache(1)
            store = [Append(source, source, cache)]
            if n_heads == 1:
                query, out = self.transposed_key(key).after(query), out.after(value)
                mix = [Attend(queries, self.narrow, cache, 1)]
            else:
                absorbed, sums = self.row.take(n_heads * width), self.row.take(n_heads * width)
                by_head = Affine(value.weight.reshape(n_heads, -1, width), value.bias)
                mix = [
                    self.transposed_key(key).op(queries, absorbed),
                    Attend(absorbed, sums, cache, n_heads),
                    by_head.op(sums, self.narrow),
                ]
        project = self.merge(f"blocks.{layer}.attention_gate", out, self.narrow)
        return normalise + store, [*normalise, query.op(source, queries), *mix, *project]

    def after_attention(self, layer: int) -> list[Op]:
        spec, block = self.spec, f"blocks.{layer}"
        ops, source = self.pre_norm()
        hidden = Columns(self.wide.offset, spec.hidden_width)
        expand = self.affine(f"{block}.mlp_in", f"{block}.mlp_norm")
        contract = self.affine(f"{block}.mlp_out")
        ops += [
            expand.op(source, hidden, activation=spec.activation),
            *self.merge(f"{block}.mlp_gate", contract, hidden, sparse=spec.activation == "relu"),
        ]
        if spec.post_norm:
            ops.insert(0, self.norm_in_place(f"{block}.attention_norm", spec.norm_eps))
            ops.append(self.norm_in_place(f"{block}.mlp_norm", spec.norm_eps))
        return ops

    def all_heads(self) -> Affine:
        """As one map, so that a reward head costs no further op."""
        names = ("head", "reward_head") if self.spec.reward_head else ("head",)
        return stacked(*map(self.affine, names))

    def head(self, outputs: Columns) -> list[Op]:
        ops, source = self.pre_norm()
        heads = self.after_norm(self.all_heads(), "final_norm")
        return [*ops, heads.op(source, outputs, full_precision=True)]

    def recurrent_head(self, outputs: Columns) -> list[Op]:
        weight, bias = self.all_heads()
        of_lstm, of_embedded = map(Affine, np.split(weight, 2, 1), (0 * bias, bias))
        # First, since the gate overwrites what it reads.
        ops: list[Op] = [of_embedded.op(self.embedded, outputs, full_precision=True)]
        if self.spec.n_layers:
            gate, sums = "recurrence.gate", Columns(self.wide.offset, 3 * self.spec.width)
            normalise, source = self.pre_norm()
            update = self.after_norm(long_memory.gate_update(self.weights, gate), "final_norm")
            ops += [*normalise, update.op(source, sums)]
            ops += long_memory.gate_stream(self.weights, gate, self.embedded, sums, self.narrow)
        step, output = long_memory.lstm(self.weights, self.embedded, self.row)
        return [*ops, *step, of_lstm.op(output, outputs, accumulate=True, full_precision=True)]
