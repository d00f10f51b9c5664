"""Creates the engine for a device, and imports only that one."""

from typing import TYPE_CHECKING, cast

from fastdt.checkpoint import Checkpoint
from fastdt.engines import Engine, EngineOptions
from fastdt.engines.cpu import create_cpu_engine, program_bytes
from fastdt.engines.tokens import Limits, TokenEngine
from fastdt.spec import ModelSpec

if TYPE_CHECKING:
    from fastdt._engine import CpuEngine
    from fastdt.engines.cuda.engine import CudaEngine


def create_engine(checkpoint: Checkpoint, options: EngineOptions) -> "Engine | CpuEngine":
    """For a Decision Transformer. `fastdt.planning` has the engine of a model that plans."""
    if options.device == "cpu":
        return create_cpu_engine(checkpoint, options)
    if options.device == "reference":
        from fastdt.engines.reference import create_reference_engine

        return create_reference_engine(checkpoint, options)
    from fastdt.engines.cuda import create_cuda_engine

    return create_cuda_engine(checkpoint, options)


def refill_engine(
    engine: "Engine | CpuEngine", checkpoint: Checkpoint, options: EngineOptions
) -> bool:
    """Overwrites the weights of an engine for the same model, if it can hold the new ones.

    Learned spans decide the sizes of the caches, so they may not fit. Two traced models can have
    one spec and other ops.
    """
    if options.device == "reference" or not isinstance(checkpoint.model, ModelSpec):
        return False
    if options.on_gpu:
        return cast("CudaEngine", engine).refill(checkpoint)
    return cast("CpuEngine", engine).refill(program_bytes(checkpoint))


def create_token_engine(
    checkpoint: Checkpoint, options: EngineOptions, limits: Limits
) -> TokenEngine:
    """Raises a ValueError, before it allocates, if the beams would not fit in memory."""
    if options.device == "cpu":
        from fastdt.engines.tokens.cpu import create_cpu_token_engine

        return create_cpu_token_engine(checkpoint, options, limits)
    if options.device == "reference":
        from fastdt.engines.tokens.reference import ReferenceTokenEngine

        return ReferenceTokenEngine(checkpoint, limits)
    from fastdt.engines.cuda import create_cuda_token_engine

    return create_cuda_token_engine(checkpoint, options, limits)
