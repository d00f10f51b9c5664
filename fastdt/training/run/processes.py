"""The processes that `torchrun` starts for one run. Without it, there is one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

_TIMEOUT = timedelta(hours=6)  # The other processes wait while the first one evaluates.


class Processes:
    def __init__(self) -> None:
        joined = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if joined else 0
        self.count = distributed.get_world_size() if joined else 1

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.total(torch.tensor(int(flag)))) if self.count > 1 else flag

    def from_first[T](self, compute: Callable[[], T]) -> T:
        """Computes a value in the first process, and sends it to the others."""
        box = [compute() if self.rank == 0 else None]
        if self.count > 1:
            distributed.broadcast_object_list(box)
        return box[0]  # type: ignore[return-value]


@contextmanager
def join_processes() -> Iterator[Processes]:
    starts_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if starts_group:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield Processes()
    finally:
        if starts_group:
            distributed.destroy_process_group()


@contextmanager
def use_device(name: str, threads: int | None) -> Iterator[torch.device]:
    """PyTorch's threads, random state and current GPU are as before when this ends."""
    device = _find_device(name)
    gpus = [device] if device.type == "cuda" else []
    with (
        use_threads(threads),
        torch.random.fork_rng(gpus),
        torch.cuda.device(device if gpus else -1),
    ):
        yield device


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count is None or count == before:  # Setting it would empty oneDNN's cache of kernels.
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _find_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ValueError(f"device must be cpu, cuda or cuda:N, not {name!r}")
    number, found = int(index or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if number >= found:
        raise ValueError(f"cannot train on cuda:{number}: PyTorch finds {found} GPUs")
    return torch.device("cuda", number)
