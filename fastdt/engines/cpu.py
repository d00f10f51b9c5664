"""Sets up the C++ engine."""

from fastdt._engine import CpuEngine
from fastdt._util.instruction_set import instruction_set
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_policy
from fastdt.engines import EngineOptions
from fastdt.spec import ModelSpec


def create_cpu_engine(checkpoint: Checkpoint, options: EngineOptions) -> CpuEngine:
    return CpuEngine.create(
        compile_policy(checkpoint.spec(ModelSpec), checkpoint.weights),
        options.num_envs,
        options.threads,
        options.background,
        options.precision == "bfloat16",
        instruction_set(),
    )
