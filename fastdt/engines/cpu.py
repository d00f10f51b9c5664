"""Sets up the C++ engine."""

from fastdt._engine import CpuEngine
from fastdt._instruction_set import instruction_set
from fastdt.checkpoint import Checkpoint
from fastdt.engines import EngineOptions
from fastdt.engines.lowering import lower


def create_cpu_engine(checkpoint: Checkpoint, options: EngineOptions) -> CpuEngine:
    return CpuEngine.create(
        lower(checkpoint.model, checkpoint.weights),
        options.num_envs,
        options.threads,
        options.background,
        options.precision == "bfloat16",
        instruction_set(),
    )
