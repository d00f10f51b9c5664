"""Engines compute a model's outputs step by step. Units and episodes are not their concern."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from fastdt._extras import require
from fastdt._plain_data import PlainData, check_range
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_policy

if TYPE_CHECKING:
    from fastdt._engine import CpuEngine
    from fastdt.engines.cuda.engine import CudaEngine

Precision = Literal["float32", "float16", "bfloat16"]

MAX_ENVS = 2**20
MAX_THREADS = 1024


class Engine(Protocol):
    """The Python form of csrc/engine/engine.h."""

    @property
    def kernels(self) -> str:
        """What does the arithmetic, in a word or two."""

    def step(
        self,
        env_ids: NDArray[np.int64],  # [n], distinct
        timesteps: NDArray[np.int64],  # [n]; 0 begins an episode, and a step may be given again
        inputs: NDArray[np.float32],  # [n, last action + return-to-go + state], in model units
    ) -> NDArray[np.float32]:
        """The heads' raw outputs: [n, n_outputs + n_reward_outputs].

        For a Trajectory Transformer the last reward, or NaN, stands in for the return-to-go.
        """

    def prepare(self) -> None:
        """Does now whatever the next step needs and can already be known."""


@dataclass(frozen=True)
class EngineOptions(PlainData):
    """`Policy.load` documents these."""

    device: str = "cpu"
    num_envs: int = 1
    threads: int = 1
    precision: Precision = "float32"
    background: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("num_envs", self.num_envs, 1, MAX_ENVS)
        check_range("threads", self.threads, 1, MAX_THREADS)
        if not self.on_gpu and self.device not in ("cpu", "reference"):
            raise ValueError(
                f"device must be 'cpu', 'cuda', 'cuda:<index>' or 'reference', not {self.device!r}"
            )
        if self.device == "cpu" and self.precision == "float16":
            raise ValueError("precision='float16' needs device='cuda'; on the CPU use 'bfloat16'")
        if self.device == "reference" and self.precision != "float32":
            raise ValueError("device='reference' runs in float32 only")
        if self.device != "cpu":
            require("torch", extra="cuda" if self.on_gpu else "torch")

    @property
    def on_gpu(self) -> bool:
        return re.fullmatch(r"cuda(:[0-9]+)?", self.device) is not None


def create_engine(checkpoint: Checkpoint, options: EngineOptions) -> "Engine | CpuEngine":
    """For a Decision Transformer. `fastdt.planning` has the engine of a model that plans."""
    if options.device == "cpu":
        from fastdt.engines.cpu import create_cpu_engine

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

    Learned spans decide the sizes of the caches, so they may not fit.
    """
    if options.device == "reference" or checkpoint.model.bins:
        return False
    if options.on_gpu:
        return cast("CudaEngine", engine).refill(checkpoint)
    return cast("CpuEngine", engine).refill(compile_policy(checkpoint.model, checkpoint.weights))
