"""A traced model's engines. Windows of several lengths share one if their programs agree."""

from dataclasses import fields
from typing import Any

import numpy as np

from fastdt._engine import TracedCall, TracedEngine
from fastdt._util.instruction_set import instruction_set
from fastdt.compiler.binary import encode
from fastdt.compiler.program import Program
from fastdt.compiler.tracing.trace import UnsupportedError
from fastdt.compiler.tracing.windows import CompiledCall
from fastdt.engines import Precision
from fastdt.interop.accelerate.windows import n_threads

_MAX_BYTES = 1 << 29  # of all of one model's programs


class EngineCall:
    """One layout of window, and the engine that computes it."""

    def __init__(
        self, compiled: CompiledCall, layout: object, engine: TracedEngine, n_bytes: int
    ) -> None:
        self._layout = layout
        self.use(compiled, engine, n_bytes)

    def use(self, compiled: CompiledCall, engine: TracedEngine, n_bytes: int) -> None:
        """`compiled` is the engine's longest window. `n_bytes` is 0 if another call counts them."""
        self.compiled, self.engine, self.n_bytes = compiled, engine, n_bytes
        self.run = TracedCall.create(engine, self._layout).run

    def in_float32(self) -> "EngineCall":
        """The same program on a new engine, for checking it."""
        engine = _create(encode(self.compiled.program), self.compiled, "float32")
        return EngineCall(self.compiled, self._layout, engine, 0)


class Engines:
    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.calls = list[EngineCall]()

    def call_for(self, new: CompiledCall) -> EngineCall:
        """Later calls share its engine only once it is given to `keep`."""
        for old in self.calls:
            if _serves(old.compiled, new):
                return EngineCall(old.compiled, new.layout, old.engine, 0)
        data = encode(new.program)
        if len(data) + sum(call.n_bytes for call in self.calls) > _MAX_BYTES:
            raise UnsupportedError(f"its programs would take over {_MAX_BYTES >> 20} MB")
        return EngineCall(new, new.layout, _create(data, new, self.precision), len(data))

    def keep(self, new: EngineCall) -> None:
        longest = {
            id(call.compiled): call.compiled for call in self.calls if call.engine is not new.engine
        }
        served = {key for key, compiled in longest.items() if _serves(new.compiled, compiled)}
        for call in self.calls:
            if id(call.compiled) in served:
                call.use(new.compiled, new.engine, 0)
        self.calls.append(new)


def _create(data: bytes, compiled: CompiledCall, precision: Precision) -> TracedEngine:
    return TracedEngine.create(data, compiled.inputs, n_threads(), precision, instruction_set())


def _serves(longer: CompiledCall, shorter: CompiledCall) -> bool:
    """Whether one program computes on the other's windows what the other does."""
    n_tokens, one, other = len(shorter.layout.kinds), longer.program, shorter.program
    if (
        longer.inputs != shorter.inputs
        or len(longer.layout.kinds) < n_tokens
        or _outline(one) != _outline(other)
    ):
        return False
    stages = zip(one.stages.values(), other.stages.values(), strict=True)
    return all(
        _agrees(field.name, getattr(ours, field.name), getattr(theirs, field.name), n_tokens)
        for stage, other_stage in stages
        for ours, theirs in zip(stage.ops, other_stage.ops, strict=True)
        for field in fields(ours)
    )


def _outline(program: Program) -> object:
    kinds = [(list(map(type, stage.ops)), stage.width) for stage in program.stages.values()]
    return kinds, program.caches, program.tokens, program.n_kept, program.n_carried, program.outputs


def _agrees(name: str, longer: Any, shorter: Any, n_tokens: int) -> bool:
    if name == "steps":
        return len(longer) == len(shorter) and all(
            np.array_equal(a, b)
            for steps in zip(longer, shorter, strict=True)
            for a, b in zip(*steps, strict=True)
        )
    if isinstance(longer, np.ndarray) and isinstance(shorter, np.ndarray):
        if name == "table" and len(shorter) == n_tokens:  # it has a row for each slot
            longer = longer[:n_tokens]
        if name == "slot_bias" and np.isfinite(longer[:, :n_tokens, n_tokens:]).any():
            return False
        if name in ("slot_bias", "slot_scale"):
            longer, shorter = (x[:, :n_tokens, :n_tokens] for x in (longer, shorter))
    return np.array_equal(longer, shorter)
