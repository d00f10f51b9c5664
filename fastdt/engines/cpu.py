"""Sets up the C++ engine."""

from fastdt._engine import CpuEngine
from fastdt._util.instruction_set import instruction_set
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_policy
from fastdt.compiler.binary import encode
from fastdt.engines import EngineOptions
from fastdt.spec import CompiledSpec


def program_bytes(checkpoint: Checkpoint) -> bytes:
    if isinstance(checkpoint.model, CompiledSpec):
        return checkpoint.weights["program"].tobytes()
    return encode(compile_policy(checkpoint.model, checkpoint.weights))


def create_cpu_engine(checkpoint: Checkpoint, options: EngineOptions) -> CpuEngine:
    return CpuEngine.create(
        program_bytes(checkpoint),
        options.num_envs,
        options.threads,
        options.background,
        options.busy_wait,
        options.precision,
        instruction_set(),
    )
