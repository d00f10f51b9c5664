"""What a program's stages hold and compute, for `fastdt inspect`."""

from typing import NamedTuple

import numpy as np

from fastdt.compiler import ops
from fastdt.compiler.program import Program


class StageCost(NamedTuple):
    n_bytes: int  # of weights and tables, in float32
    rows: int  # in one step of one environment, once its window is full
    multiply_adds: int  # of all those rows, with dense matrices and every key in reach


def stage_costs(program: Program) -> dict[str, StageCost]:
    per_step = len(program.tokens)
    n_tokens = program.window_steps * per_step - program.n_action_tokens
    rows = {"encode": 1, "token": per_step, "window": n_tokens, "final": 1}

    def multiply_adds(op: ops.Op, stage: str) -> int:
        if isinstance(op, ops.Linear):
            return rows[stage] * op.weight.size
        if isinstance(op, ops.Conv):
            return rows[stage] * op.weight.size * len(op.origins)
        if isinstance(op, ops.Attend):
            cache = program.caches[op.cache]
            n_keys = sum(cache.reaches or [n_tokens] * op.n_heads)
            n_pairs = n_keys * (n_tokens + 1) // 2 if stage == "window" else n_keys * rows[stage]
            return n_pairs * cache.head_size * (2 if op.distance_keys is None else 3)
        return 0

    return {
        name: StageCost(
            sum(x.nbytes for op in stage.ops for x in vars(op).values() if type(x) is np.ndarray),
            rows[name],
            sum(multiply_adds(op, name) for op in stage.ops),
        )
        for name, stage in program.stages.items()
        if stage.ops
    }
