"""Programs and rules are passed as `fastdt.compiler.binary.encode` gives them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdt.engines import Engine
from fastdt.engines.tokens import Prefix

def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""

def check_program(program: bytes, /) -> None:
    """Raises a ValueError unless the program is safe to run."""

def check_program_file(file: bytes, /) -> None:
    """Raises a ValueError unless the file is whole. It does not check the program inside."""

def checksum(contents: bytes, /) -> list[int]:
    """The two sums that end a program file: see csrc/program/file.h."""

class CpuEngine:
    """Runs a program. It is stepped from C++, by an `Actor`."""

    @staticmethod
    def create(
        program: bytes,
        num_envs: int,
        threads: int,
        background: bool,
        busy_wait: bool,
        precision: str,
        instruction_set: str,
    ) -> CpuEngine: ...
    @property
    def kernels(self) -> str: ...
    def refill(self, program: bytes, /) -> bool:
        """Overwrites the weights with those of the same ops. False if the caches differ."""

class GraphStream:
    """A CUDA stream: see csrc/engine/graph_engine.h."""

    @staticmethod
    def create(driver_functions: Sequence[int], stream: int, /) -> GraphStream: ...
    def run(self, graphs: Sequence[int], /) -> None: ...

class GraphEngine:
    """Steps environments by replaying graphs: see csrc/engine/graph_engine.h."""

    @staticmethod
    def create(
        stream: GraphStream,
        steps: NDArray[np.int64],  # [2, num_envs]: environments, and their timesteps
        inputs: NDArray[np.float32],
        outputs: NDArray[np.float32],
        graphs: Sequence[tuple[int, ...]],  # the fields of `StepGraphs`
        filling_steps: int,
        padded: bool,
        owner: object,  # of the graphs and the stream
        /,
    ) -> GraphEngine: ...
    def step(
        self, env_ids: ArrayLike, timesteps: ArrayLike, inputs: ArrayLike, /
    ) -> NDArray[np.float32]: ...
    def prepare(self) -> None: ...
    def forget(self) -> None: ...

class Actor:
    """Episode bookkeeping over an engine. `fastdt.Policy` documents the arguments."""

    @staticmethod
    def create(
        rules: bytes,
        num_envs: int | None,
        engine: CpuEngine | GraphEngine | Engine,
        deadline: float = 0,
    ) -> Actor: ...

    # It is called once, with `Health.out_of_range`, after the first step that adds to that.
    on_out_of_range: Callable[[dict[str, int]], None] | None
    # Whether a paced step keeps the GIL, rather than wait for another thread to give it back.
    keeps_gil: bool

    def act(
        self,
        obs: Any,
        reward: ArrayLike | None,
        executed: ArrayLike | None,
        first: ArrayLike | None,
        env_ids: ArrayLike | None,
        action_mask: ArrayLike | None = None,
        greedy: bool = False,  # even if the rules say to sample
        /,
    ) -> Any: ...
    def act_without_obs(
        self,
        reward: ArrayLike | None,
        executed: ArrayLike | None,
        env_ids: ArrayLike | None,
        action_mask: ArrayLike | None,
        /,
    ) -> Any: ...
    def check_swap(self, rules: bytes, /) -> None:
        """Raises a ValueError unless a model with these rules can go on with the episodes."""

    def swap(self, rules: bytes, engine: CpuEngine | GraphEngine | Engine, /) -> None: ...
    def health(self) -> dict[str, Any]: ...
    def clear_health(self) -> None: ...
    def episodes(self) -> tuple[NDArray[Any], ...]:
        """Each environment's timestep, return-to-go and target."""

    def distributions(self) -> NDArray[np.float32]:
        """[num_envs, 2 * n_actions + 1], of each last step: see csrc/engine/units.h."""

    def window(self, env: int, /) -> NDArray[np.float32]:
        """The inputs of the steps that the last action depended on, as `Engine.step` took them."""

    def save(self) -> bytes: ...
    def restore(self, state: bytes, /) -> None: ...
    def reset(
        self,
        target_return: ArrayLike | None,
        env_ids: ArrayLike | None,
        horizon: ArrayLike | None = None,
    ) -> None: ...
    def prepare(self) -> None: ...
    def restart(self, seed: int, /) -> None:
        """Forgets every episode, target and count, and seeds the sampling."""

    def reseed(self, seed: int, /) -> None: ...
    @property
    def missed_reward(self) -> bool:
        """Whether any step after an episode's first has come without a reward."""

class WindowEngine:
    """Runs a program on whole windows: see csrc/engine/window_engine.h."""

    @staticmethod
    def create(
        program: bytes, units: bytes, threads: int, precision: str, instruction_set: str, /
    ) -> WindowEngine: ...
    def run(
        self,
        returns: NDArray[Any],  # [B, L], in this or any other shape
        states: NDArray[Any],  # [B, L, state size]
        actions: NDArray[Any],  # [B, L, n_actions]
        timesteps: NDArray[Any] | None,  # [B, L]
        mask: NDArray[Any] | None,  # [B, L], 0 on padding
        n_rows: int,  # B
        n_steps: int,  # T: the windows are the last T of the L steps
        at_returns: bool,
        at_actions: bool,
        newest_only: bool,
        /,
    ) -> tuple[NDArray[np.float32], tuple[int, int]] | None:
        """The outputs [B, T or 1, tokens read, n], and the range of timesteps that were read.

        None if the engine cannot take these arrays.
        """

    def prepare(self) -> None:
        """Does now, on this thread, what the worker would do between calls."""

    @property
    def n_computed(self) -> int:
        """How many tokens the calls have had to compute themselves."""

class TracedEngine:
    """Runs a program on the windows of a traced function: see csrc/engine/window_engine.h."""

    @staticmethod
    def create(
        program: bytes,
        inputs: Sequence[tuple[int, int]],
        threads: int,
        precision: str,
        instruction_set: str,
        /,
    ) -> TracedEngine: ...
    def prepare(self) -> None: ...
    @property
    def n_computed(self) -> int: ...

class TracedCall:
    """Arranges one form of call for a `TracedEngine`: see csrc/bindings/traced_calls.h."""

    @staticmethod
    def create(engine: TracedEngine, layout: object, /) -> TracedCall: ...
    def run(
        self, arguments: list[NDArray[Any]], n_rows: int, /
    ) -> list[NDArray[np.float32]] | None: ...

class BeamEngine:
    """A `GreedyTokenEngine`: see csrc/engine/beam_engine.h."""

    @staticmethod
    def create(
        program: bytes,
        num_envs: int,
        group_size: int,
        n_beams: int,
        beam_tokens: int,
        prefix_tokens: int,
        threads: int,
        precision: str,
        instruction_set: str,
        /,
    ) -> BeamEngine: ...
    @property
    def kernels(self) -> str: ...
    @property
    def group_size(self) -> int: ...
    def extend_prefixes(self, prefixes: Sequence[Prefix]) -> NDArray[np.float32]: ...
    def extend_beams(
        self, parents: NDArray[np.int64], tokens: NDArray[np.int64]
    ) -> NDArray[np.float32]: ...
    def extend_greedily(
        self, parents: NDArray[np.int64], tokens: NDArray[np.int64], count: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]: ...

class TrainingKernels:
    """Each writes into arrays that it is given: see csrc/simd/training.h for what they hold."""

    @staticmethod
    def create(instruction_set: str, /) -> TrainingKernels: ...
    def multiply(
        self,
        target: NDArray[np.float32],
        left: NDArray[np.float32],
        right: NDArray[np.float32],
        bias: NDArray[np.float32] | None,
        gate: NDArray[np.float32] | None,
        relu: bool,
        sparse: bool,
        /,
    ) -> None: ...
    def attend(
        self,
        arrays: Sequence[NDArray[np.float32]],  # queries, keys, values, mixed: [B, N, heads, size]
        weights: NDArray[np.float32],
        n_reached: NDArray[np.int32],
        kept_scale: float,
        visible: NDArray[np.bool_],
        noise: NDArray[np.int16] | None,
        last_dropped: int,
        /,
    ) -> None: ...
    def attend_backward(
        self,
        arrays: Sequence[NDArray[np.float32]],
        weights: NDArray[np.float32],
        n_reached: NDArray[np.int32],
        kept_scale: float,
        gradients: Sequence[NDArray[np.float32]],
        /,
    ) -> None: ...
    def run_block(
        self, block: tuple[Any, ...], visible: NDArray[np.bool_], output: NDArray[np.float32], /
    ) -> None: ...
    def run_block_backward(
        self,
        block: tuple[Any, ...],  # `BlockArguments` of csrc/bindings/training.h
        grad_output: NDArray[np.float32],
        grad_x: NDArray[np.float32],
        grad_layers: Sequence[NDArray[np.float32]],
        /,
    ) -> None: ...
    def relu_conv(
        self,
        arrays: Sequence[NDArray[np.float32]],  # images, weight, output: with channels last
        stride: int,
        bias: NDArray[np.float32],
        /,
    ) -> None: ...
    def relu_conv_backward(
        self,
        arrays: Sequence[NDArray[np.float32]],
        stride: int,
        grad_images: NDArray[np.float32] | None,
        grad_weight: NDArray[np.float32],
        grad_output: NDArray[np.float32],
        grad_bias: NDArray[np.float32],
        /,
    ) -> None: ...

class Fingerprint:
    """Tells whether matrices still hold what they did. Their memory must stay where it is."""

    @staticmethod
    def of(matrices: list[NDArray[Any]], /) -> Fingerprint: ...
    def rows_match(self, first: int, end: int, /) -> bool:
        """Compares the checksums of these rows of each matrix."""

    def all_match(self) -> bool:
        """Compares the checksums of all rows."""

def array_of(dlpack_capsule: object, /) -> NDArray[Any] | None:
    """A view of a tensor, unless that is empty, on another device or of an unusual type."""

def prefetch(addresses: bytes, /) -> None:
    """Asks the processor to cache the memory at these packed pointers."""

def same_values(
    objects: tuple[object, ...], tensors: tuple[Any, ...], dlpack_api: object, record: bytearray, /
) -> bool:
    """Whether classes, items and layouts are as recorded. An empty record is filled instead."""
