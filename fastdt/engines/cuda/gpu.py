"""All that only a real GPU can run: its stream, graph capture and pinned memory."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from fastdt._engine import GraphStream
from fastdt._util.collector import no_garbage_collection
from fastdt._util.extras import require

_DRIVER_FUNCTIONS = (  # the fields of `CudaDriver` in csrc/engine/graph_engine.h
    "cuStreamGetCtx",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuGraphLaunch",
    "cuStreamQuery",
    "cuStreamSynchronize",
)
_BATCH_RATIO = 4  # between one captured batch size and the next


def batch_sizes(largest: int) -> list[int]:
    """Those to capture, so that few rows of any batch are spare."""
    powers = (_BATCH_RATIO**i for i in range(largest.bit_length()))
    return [size for size in powers if size < largest] + [largest]


def find_device(name: str) -> torch.device:
    if not torch.cuda.is_available() or torch.version.hip:
        built = torch.version.cuda is not None
        cause = "PyTorch finds none" if built else f"PyTorch {torch.__version__} has no CUDA"
        raise ValueError(f"device={name!r} needs an NVIDIA GPU, but {cause}; use device='cpu'")
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"device={name!r} does not exist: the last GPU is 'cuda:{count - 1}'")
    if (capability := torch.cuda.get_device_capability(index)) < (8, 0):
        raise ValueError(
            f"device={name!r} has compute capability {capability[0]}.{capability[1]}, "
            "but the kernels need 8.0 (Ampere) or later"
        )
    require("triton", extra="cuda")
    return torch.device("cuda", index)


def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class Gpu:
    """A stream of one engine's own, so that it neither waits for the caller's work nor delays it.

    `with stream` must not be nested. By itself it would select its device too, but in going back
    it would open a context on GPU 0, which may be full or someone else's.
    """

    def __init__(self, name: str) -> None:
        self.device = find_device(name)
        self._stream = torch.cuda.Stream(self.device, priority=-1)
        self._on_device = torch.cuda.device(self.device)
        self._given, self._done, self._taken = (torch.cuda.Event() for _ in range(3))
        # One graph runs at a time and leaves its results elsewhere, so all share their scratch.
        self._pool = torch.cuda.graph_pool_handle()
        self._pinned: list[Tensor] = []
        # PyTorch cannot see that a graph in flight uses pinned memory, and would hand it out again.
        wait = weakref.finalize(self, lambda own, _: own.synchronize(), self._stream, self._pinned)
        wait.atexit = False
        driver = _load_driver()
        functions = [ctypes.cast(driver[name], ctypes.c_void_p).value for name in _DRIVER_FUNCTIONS]
        with self._on_device:
            self.native = GraphStream.create(cast(list[int], functions), self._stream.cuda_stream)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Runs torch calls on the stream, whatever modes the caller has set, and waits for them."""
        with (
            self._on_device,
            self._stream,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            self._stream.wait_event(self._taken)  # the caller's stream may still be reading
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise MemoryError(f"{self.device} is out of memory: lower num_envs") from error
        self._stream.synchronize()

    def free_bytes(self) -> int:
        """With what PyTorch holds and does not use, which it gives up before it fails."""
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + idle

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeroed host memory that kernels and graphs can address."""
        self._pinned.append(torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True))
        return self._pinned[-1]

    def capture(self, work: Callable[[], None]) -> CUDAGraph:
        """Runs `work` once, which compiles its kernels, and records it. Only within `working`."""
        work()
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        with no_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def run(self, *graphs: CUDAGraph) -> None:
        """Returns when they have finished."""
        self.native.run([graph.raw_cuda_graph_exec() for graph in graphs])

    @contextmanager
    def callers_turn(self) -> Iterator[None]:
        """For torch calls on the engine's buffers, which the last turn's stream may still use."""
        callers = torch.cuda.current_stream(self.device)
        callers.wait_event(self._taken)
        try:
            yield
        finally:
            self._taken.record(callers)

    def run_in_callers_order(self, graph: CUDAGraph, afterwards: CUDAGraph | None) -> None:
        """The caller's current stream waits for `graph`, and nothing waits for `afterwards`."""
        callers = torch.cuda.current_stream(self.device)
        self._given.record(callers)
        self._stream.wait_event(self._given)
        with self._on_device, self._stream:
            graph.replay()
            self._done.record(self._stream)
            if afterwards:
                afterwards.replay()
        callers.wait_event(self._done)

    def upload(self, host: Tensor) -> Tensor:
        """A copy on the GPU, in the order of the caller's stream. The host does not wait."""
        staged = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=True)
        return staged.copy_(host).to(self.device, non_blocking=True)
