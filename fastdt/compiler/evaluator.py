"""What a program means, in plain NumPy and float64. Every step recomputes its whole window."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdt.compiler import ops
from fastdt.compiler.functions import apply
from fastdt.compiler.program import Program, Stage

Array = NDArray[Any]


class Evaluator:
    """One episode. Columns that no op has written hold NaN."""

    def __init__(self, program: Program) -> None:
        self.program, self.per_step = program, len(program.tokens)
        self.embeddings, self.timestep = list[Array](), -1
        self.caches = dict[int, tuple[Array, Array]]()
        self.n_cached = 0  # tokens whose keys and values are kept from earlier steps
        self.states: list[Any] = [0.0, 0.0]  # of even and odd steps, so that one can be given again

    def step(self, inputs: Array) -> Array:
        program, per_step = self.program, self.per_step
        self.timestep += 1
        self.positions = np.array([self.timestep * per_step])
        encoded = self.run(program.encode, inputs[None])[0]
        skipped = program.n_action_tokens * (self.timestep == 0)  # there is no last action yet
        n_earlier = max(self.timestep * per_step - program.n_action_tokens, 0)
        del self.embeddings[n_earlier:]  # a step that is given again replaces its tokens
        # With sliding attention a token never changes, so only the new ones are computed.
        self.n_cached = len(self.embeddings) if program.sliding else 0
        new = [encoded[x.offset : x.end] for x in program.tokens[skipped:]]
        # Steps that were left out are too old to matter, so any token can fill their places.
        self.embeddings += new[:1] * (n_earlier - len(self.embeddings)) + new

        oldest = max(self.timestep - program.context + 1, 0)
        first = self.n_cached if program.sliding else oldest * per_step
        self.positions = np.arange(first, len(self.embeddings))
        rows = self.run(program.token, np.array(self.embeddings[first:]))
        if program.window.ops:
            rows = rows[:, : program.n_kept]
            if program.padding is not None:
                n_missing = program.window_steps - (self.timestep + 1 - oldest)
                if program.prefix:
                    n_missing = program.window_steps - program.context
                rows = np.vstack([np.tile(program.padding, (n_missing, 1)), rows])
                self.positions = np.arange((oldest - n_missing) * per_step, len(self.embeddings))
            rows = self.run(program.window, rows)
        final = self.run(program.final, rows[-1:, : program.n_carried])
        return final[0, program.outputs.offset : program.outputs.end]

    def kept_for_zeros(self) -> Array:
        """[tokens a step, n_kept]: the token stage's result for a first step of zeros."""
        program, per_step, n_late = self.program, self.per_step, self.program.n_action_tokens
        embeddings = []
        for place in range(per_step):  # a step's action tokens are encoded at the next
            self.positions = np.array([per_step * (place >= per_step - n_late)])
            encoded = self.run(program.encode, np.zeros((1, program.n_inputs)))[0]
            columns = program.tokens[(place + n_late) % per_step]
            embeddings.append(encoded[columns.offset : columns.end])
        self.positions = np.arange(per_step)
        return self.run(program.token, np.array(embeddings))[:, : program.n_kept]

    def run(self, stage: Stage, start: Array) -> Array:
        matrix = np.full((len(start), stage.width), np.nan)
        matrix[:, : start.shape[1]] = start
        for op in stage.ops:
            result = self.evaluate(op, lambda x: matrix[:, x.offset : x.end].copy())
            for target in ops.writes(op):
                if getattr(op, "accumulate", False):
                    result = result + matrix[:, target.offset : target.end]
                matrix[:, target.offset : target.end] = result
        return matrix

    def evaluate(self, op: ops.Op, read: Callable[[ops.Columns], Array]) -> Any:
        match op:
            case ops.Linear():
                x = read(op.source).reshape(-1, *op.weight.shape[::2])  # [rows, groups, inputs]
                y = (x.swapaxes(0, 1) @ op.weight.astype(float).mT).swapaxes(0, 1) + op.bias
                return apply(op.activation, y.reshape(len(x), -1))
            case ops.Conv():
                offsets = np.add.outer(op.runs, np.arange(op.run_length)).ravel()
                y = read(op.source)[:, np.add.outer(op.origins, offsets)] @ op.weight.T + op.bias
                return apply(op.activation, y.reshape(len(y), -1))
            case ops.Norm():
                x = read(op.source)
                x -= x.mean(1, keepdims=True)
                x /= np.sqrt(np.mean(x**2, 1, keepdims=True) + op.eps)
                return x if op.gain is None or op.bias is None else x * op.gain + op.bias
            case ops.Activate():
                return apply(op.activation, read(op.target))
            case ops.Copy():
                return read(op.source)
            case ops.AddPosition():
                return read(op.target) + op.table[self.indices(op).clip(0, len(op.table) - 1)]
            case ops.Append():
                keys, values = read(op.keys), read(op.values)
                if self.n_cached:
                    old_keys, old_values = (x[: self.n_cached] for x in self.caches[op.cache])
                    keys, values = np.vstack([old_keys, keys]), np.vstack([old_values, values])
                self.caches[op.cache] = keys, values
            case ops.Attend():
                return self.attend(op, read(op.queries))
            case ops.Gate():
                gate = 1 / (1 + np.exp(-read(op.gate)))
                gated = gate * apply(op.activation, read(op.source))
                if op.keep == "none":
                    return gated
                return gated + read(op.target) * (1 - gate if op.keep == "rest" else 1)
            case ops.Carry(direction="load"):
                return self.states[(self.timestep - 1) % 2] if self.timestep else 0.0
            case ops.Carry():
                self.states[self.timestep % 2] = read(op.state)
            case ops.Elementwise():
                x = read(op.source)
                for function, operand, constant in op.steps:
                    right = read(operand) if operand else constant
                    x = apply(function, x) if right is None else apply(function, x, right)
                return x
            case ops.Reduce():
                x = read(op.source)
                return getattr(np, op.function)(x.reshape(len(x), op.target.width, -1), -1)
            case ops.Gather():
                return np.where(op.indices < 0, op.fill, read(op.source)[:, op.indices])
            case ops.Lookup():
                index = read(op.source)
                known = (index >= 0) & (index < len(op.table))
                rows = op.table[np.where(known, index, 0)[:, 0].astype(int)]
                return np.where(known, rows, np.nan)
            case ops.Position():
                return self.indices(op)[-len(read(op.target)) :, None]
            case ops.Delay():
                x = read(op.source)
                return np.pad(x, [(op.distance, 0), (0, 0)])[: len(x)]
            case ops.Scan():
                decay, x = read(op.decay), read(op.source)
                for row in range(1, len(x)):
                    x[row] += decay[row] * x[row - 1]
                return x

    def indices(self, op: ops.AddPosition | ops.Position) -> Array:
        positions, full_window = self.positions, self.timestep + 1 - self.program.window_steps
        return {
            "timestep": positions // self.per_step,
            "newest_timestep": np.full_like(positions, self.timestep),
            "slot_from_start": positions - positions[0],
            "slot_from_end": positions - full_window * self.per_step,
        }[op.index]

    def attend(self, op: ops.Attend, queries: Array) -> Array:
        shape = self.program.caches[op.cache]
        keys, values = (x.reshape(len(x), shape.n_heads, -1) for x in self.caches[op.cache])
        positions = self.positions[-1] + np.arange(1 - len(keys), 1)
        newest = positions[-len(queries) :, None]
        distances = newest - positions  # [queries, keys]
        steps_back = newest // self.per_step - positions // self.per_step
        in_window = (distances >= 0) & (steps_back < self.program.window_steps)
        mixed = queries.reshape(len(queries), op.n_heads, -1).copy()
        for head in range(op.n_heads):
            seen = in_window & (distances < (shape.reaches[head] if shape.reaches else np.inf))
            if op.slot_bias is not None:
                at = head % len(op.slot_bias), newest[:, 0] - positions[0], slice(len(keys))
                seen = np.isfinite(op.slot_bias[at])
            own, query, back = head % shape.n_heads, mixed[:, head], distances * seen
            scores = query @ keys[:, own].T
            if op.distance_keys is not None:
                scores += np.take_along_axis(query @ op.distance_keys[head].T, back, 1)
            if op.distance_bias is not None:
                scores += op.distance_bias[head, back]
            if op.slot_scale is not None:
                scores *= op.slot_scale[at]
            if op.slot_bias is not None:
                scores += op.slot_bias[at]
            scores[~seen] = -np.inf
            weights = np.exp(scores - scores.max(1, keepdims=True))
            mixed[:, head] = weights @ values[:, own] / weights.sum(1, keepdims=True)
        return mixed.reshape(len(queries), -1)
