"""On a GPU, launching a small model's kernels one by one takes far longer than running them."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fastdt._util.collector import no_garbage_collection
from fastdt.data import TrajectoryBuffer, Windows


class PinnedSampler:
    """`TrajectoryBuffer.sample` into pinned memory, for batches of one shape.

    An update ends by waiting for the GPU, so each batch can overwrite the last.
    """

    def __init__(self) -> None:
        self._pinned: Windows | None = None

    def __call__(
        self, data: TrajectoryBuffer, batch_size: int, context: int, **options: Any
    ) -> Windows:
        windows = data.sample(batch_size, context, out=self._pinned, **options)
        if self._pinned is None:
            self._pinned = Windows._make(torch.from_numpy(x).pin_memory().numpy() for x in windows)
        return windows


class WithKeywords(nn.Module):
    """`functools.partial` for a module, since a CUDA graph can pass it only tensors."""

    def __init__(self, model: nn.Module, **keywords: Any) -> None:
        super().__init__()
        self.model, self._keywords = model, keywords

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs, **self._keywords)


class Graphed(nn.Module):
    """The model's forward and backward passes as two CUDA graphs, for inputs of one shape.

    A backward pass overwrites the gradients of the last, so they cannot be accumulated.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # PyTorch replaces the `forward` of the module that it captures, so it gets a wrapper.
        self._calls = WithKeywords(model)
        self._captured = False
        # PyTorch warms up on a stream of its own, and then warns about that stream.
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")

    def forward(self, *inputs: Tensor) -> Tensor:
        if not self._captured:
            mixed, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
            # The warm-up passes must not use up this update's random numbers.
            with (
                torch.random.fork_rng([inputs[0].device]),
                torch.autocast("cuda", dtype, mixed, cache_enabled=False),
                no_garbage_collection(),
            ):
                torch.cuda.make_graphed_callables(self._calls, inputs, allow_unused_input=True)
            self._captured = True
        return self._calls(*inputs)
