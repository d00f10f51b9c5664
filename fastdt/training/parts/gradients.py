"""A batch's gradient from its parts (micro-batches), which threads or processes share."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastdt._util.memory import check_fits_in_memory
from fastdt.spec import ModelSpec, PolicySpec, TrajectorySpec
from fastdt.training.parts.config import SupervisedConfig
from fastdt.training.parts.cuda_graph import Graphed

# It runs the model on one part, and returns sums over its labels. The first is the objective.
MicroBatch = Callable[[nn.Module], Tensor]

# On a CPU, a pass whose largest activation is about this size stays in the cache.
_CACHED_VALUES = 2**20


def split_batch(
    spec: PolicySpec,
    n_steps: int,
    config: SupervisedConfig,
    device: torch.device,
    n_processes: int,
) -> list[int]:
    """Nearly equal sizes, at least one for each process. The thread count does not change them."""
    if config.batch_size < n_processes:
        raise ValueError(f"batch_size {config.batch_size} is less than the {n_processes} processes")
    largest, multiple = config.micro_batch or config.batch_size, n_processes
    if device.type == "cpu" and isinstance(spec, ModelSpec | TrajectorySpec):
        n_tokens = n_steps * spec.tokens_per_step
        widest = max(  # This is for one window. Images are read once, so they count for less.
            n_tokens * max(spec.hidden_width, spec.n_heads * n_tokens),
            n_steps * spec.state_size // 5,
        )
        largest = min(config.micro_batch or max(_CACHED_VALUES // widest, 1), config.batch_size)
        check_fits_in_memory("one forward pass", 3 * 4 * largest * widest * spec.n_layers)
        if largest < config.batch_size:
            multiple = math.lcm(n_processes, 2)  # Then two threads get equal work.
    n_parts = min(math.ceil(config.batch_size / largest / multiple) * multiple, config.batch_size)
    return [(config.batch_size + i) // n_parts for i in range(n_parts)]


class Sequential:
    """One part after another, averaged over the processes if there are several."""

    def __init__(
        self, model: nn.Module, n_processes: int, *, graphed: bool, runs_user_code: bool
    ) -> None:
        self.threads_per_op = torch.get_num_threads()
        self._model, self._runs_user_code = model, runs_user_code
        self._wrapped = Graphed(model) if graphed else model
        if n_processes > 1:  # The user's code may leave some parameters without a gradient.
            self._wrapped = DistributedDataParallel(
                self._wrapped, find_unused_parameters=runs_user_code
            )

    def backward(self, parts: Sequence[MicroBatch]) -> Tensor:
        """Fills each `grad`, and returns the sum of the parts' results."""
        results, defer = [], getattr(self._wrapped, "no_sync", nullcontext)
        for part in parts:
            with nullcontext() if part is parts[-1] else defer():
                result = part(self._wrapped)
                result[0].backward()
            results.append(result.detach())
        return torch.stack(results).sum(0)

    def forward(self, parts: Sequence[MicroBatch]) -> Tensor:
        """The sum of the parts' results in this process alone. It fills no `grad`."""
        with torch.set_grad_enabled(self._runs_user_code):  # The user's loss may take a gradient.
            return torch.stack([part(self._model).detach() for part in parts]).sum(0)


class Threaded:
    """Each thread takes whole parts, because these ops are too small to be worth splitting."""

    def __init__(self, model: nn.Module, n_workers: int) -> None:
        self.threads_per_op = torch.get_num_threads() // n_workers
        self._model, self._parameters = model, list(model.parameters())
        self._workers = ThreadPoolExecutor(
            n_workers, initializer=torch.set_num_threads, initargs=(self.threads_per_op,)
        )

    def backward(self, parts: Sequence[MicroBatch]) -> Tensor:
        """As `Sequential`'s. The sums are taken in order, so that runs repeat exactly."""
        results = []
        for result, gradients in self._workers.map(self._differentiate, parts):
            results.append(result)
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                if parameter.grad is None:  # Fused AdamW needs it to have the parameter's strides.
                    parameter.grad = torch.empty_like(parameter).copy_(gradient)
                else:
                    parameter.grad += gradient
        return torch.stack(results).sum(0)

    def forward(self, parts: Sequence[MicroBatch]) -> Tensor:
        """As `Sequential`'s."""
        run = torch.no_grad()(lambda part: part(self._model))
        return torch.stack(list(self._workers.map(run, parts))).sum(0)

    def _differentiate(self, part: MicroBatch) -> tuple[Tensor, Sequence[Tensor]]:
        result = part(self._model)
        return result.detach(), torch.autograd.grad(result[0], self._parameters)
