"""What `fastdt inspect` reports about a checkpoint's program."""

from typing import Any

from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_policy, compile_tokens
from fastdt.compiler.costs import stage_costs
from fastdt.spec import CompiledSpec, TrajectorySpec


def summarize_program(checkpoint: Checkpoint) -> dict[str, Any]:
    spec, weights = checkpoint.model, checkpoint.weights
    if isinstance(spec, TrajectorySpec):
        program = compile_tokens(spec, weights).blocks
    else:
        program = compile_policy(spec, weights)
    costs = stage_costs(program)
    stages = {
        name: {
            "bytes": cost.n_bytes,
            "rows": cost.rows,
            "multiply_adds": cost.multiply_adds,
            "ops": [str(op) for op in program.stages[name].ops],
        }
        for name, cost in costs.items()
    }
    n_parameters = sum(x.size for x in weights.values())
    if isinstance(spec, CompiledSpec):  # its weights lie within the program's bytes
        n_parameters = sum(cost.n_bytes for cost in costs.values()) // 4
    return {"parameters": n_parameters, "stages": stages}
