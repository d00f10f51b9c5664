"""Engines compute a model's outputs step by step. Units and episodes are not their concern."""

import re
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fastdt._util.extras import require
from fastdt._util.plain_data import PlainData, check_range

Precision = Literal["float32", "float16", "bfloat16", "int16", "int8"]
INTEGER_PRECISIONS = "int16", "int8"  # only the CPU has them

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
    busy_wait: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("num_envs", self.num_envs, 1, MAX_ENVS)
        check_range("threads", self.threads, 1, MAX_THREADS)
        if not self.on_gpu and self.device not in ("cpu", "reference"):
            raise ValueError(
                f"device must be 'cpu', 'cuda', 'cuda:<index>' or 'reference', not {self.device!r}"
            )
        if self.device == "cpu" and self.precision == "float16":
            raise ValueError("precision='float16' needs device='cuda'; on the CPU use 'int16'")
        if self.on_gpu and self.precision in INTEGER_PRECISIONS:
            raise ValueError(
                f"precision={self.precision!r} needs device='cpu'; on a GPU use 'float16'"
            )
        if self.device == "reference" and self.precision != "float32":
            raise ValueError("device='reference' runs in float32 only")
        if self.device != "cpu":
            require("torch", extra="cuda" if self.on_gpu else "torch")

    @property
    def on_gpu(self) -> bool:
        return re.fullmatch(r"cuda(:[0-9]+)?", self.device) is not None
