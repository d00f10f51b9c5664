"""The update of the methods that learn from windows of episodes, on any device."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.interop.accelerate.original import own_code
from fastdt.spec import CompiledSpec
from fastdt.training.parts.config import SupervisedConfig, hindsight_of
from fastdt.training.parts.cuda_graph import PinnedSampler, WithKeywords
from fastdt.training.parts.dropout import seed_dropout
from fastdt.training.parts.fused_model import fuse
from fastdt.training.parts.gradients import MicroBatch, Sequential, Threaded, split_batch
from fastdt.training.parts.held_out import Split
from fastdt.training.parts.losses import span_metrics
from fastdt.training.parts.optimizer import Optimizer, learning_rate
from fastdt.training.run.learner import Learner
from fastdt.training.run.processes import Processes, use_threads

_VALIDATION_BATCHES = 8
_VALIDATION_STREAM = 1  # It keeps the run's random streams apart.


class SupervisedLearner[Config: SupervisedConfig](Learner):
    """Splits each batch into micro-batches, and minimises a subclass's `_summed_losses`."""

    _model_type: Any
    _metric_names: tuple[str, ...] = ("loss",)
    _term_names: tuple[str, ...] = ()  # further metrics, which only the loss itself reveals

    def __init__(
        self,
        start: Checkpoint,
        data: TrajectoryBuffer,
        config: Config,
        device: torch.device,
        processes: Processes,
        split: Split | None = None,
    ) -> None:
        self._spec, self._acting, self.data, self._config = start.model, start.acting, data, config
        self._device, self._processes, self._hindsight = device, processes, hindsight_of(config)
        self._split, spec = split or Split(), start.model
        forward = self._model = self._build_model(start)
        self._optimizer = Optimizer(self._model, config, decay_all=config.decay == "all")
        if spec.reward_head:
            forward = WithKeywords(self._model, all_heads=True)
            self._metric_names += ("reward_loss",)
        self._mixed = config.precision == "bfloat16" or (
            config.precision is None
            and device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        # Every labelled step of a sliding model needs all the history that it has when acting.
        self._n_steps = spec.history_steps + (spec.context - 1) * (spec.attention == "sliding")
        self._sizes = split_batch(spec, self._n_steps, config, device, processes.count)
        n_workers = 1 if self._runs_user_code else min(len(self._sizes), torch.get_num_threads())
        graphed = device.type == "cuda" and len(self._sizes) == 1 and not self._runs_user_code
        self._sample = PinnedSampler() if graphed else TrajectoryBuffer.sample
        self._gradients: Sequential | Threaded
        if device.type == "cpu" and processes.count == 1 and n_workers > 1:
            self._gradients = Threaded(forward, n_workers)
        else:
            self._gradients = Sequential(
                forward, processes.count, graphed=graphed, runs_user_code=self._runs_user_code
            )

    def update(self, step: int) -> dict[str, float]:
        with use_threads(self._gradients.threads_per_op):
            own_sums = self._gradients.backward(self._micro_batches(step))
            _, *sums, n_labels = self._processes.total(own_sums)
            scale = self._processes.count / n_labels  # DistributedDataParallel has averaged them.
            head = self._model.head.weight.grad if self._is_stock else None
            # The head's gradient is zero if a tanh has saturated.
            norms = {} if head is None else {"head_gradient_norm": head.norm() * scale}
            norms["gradient_norm"] = self._optimizer.update(step, scale)
        names = self._metric_names + self._term_names
        return {
            **{name: float(x / n_labels) for name, x in zip(names, sums, strict=True)},
            **{name: float(norm) for name, norm in norms.items()},
            "learning_rate": learning_rate(self._config, step),
            **(span_metrics(self._model) if self._is_stock else {}),
        }

    def probe(self, step: int) -> float:
        return self._mean_loss(self._micro_batches(step))

    def validate(self) -> float | None:
        """Every call draws the same windows, and runs without dropout."""
        if (episodes := self._split.validation) is None:
            return None
        sizes = self._sizes * _VALIDATION_BATCHES
        seeds = _seeds([0, 0, _VALIDATION_STREAM], len(sizes))
        parts = [partial(self._summed_losses, episodes, *x) for x in zip(sizes, seeds, strict=True)]
        with own_code(self._model, evaluating=True):
            return self._mean_loss(parts)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._spec, self._acting, self._model.unchecked_weights())

    def tensors(self) -> dict[str, Tensor]:
        return self._optimizer.tensors()

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._optimizer.restore(tensors)

    @property
    def _is_stock(self) -> bool:
        """Whether the model is one of fastdt's own."""
        return not isinstance(self._spec, CompiledSpec)

    @property
    def _runs_user_code(self) -> bool:
        """Such code may be unsafe on threads or in a CUDA graph, and may draw random numbers."""
        return False

    def _build_model(self, start: Checkpoint) -> Any:
        model = fuse(self._model_type.from_checkpoint(start, self._config.dropout))
        return model.to(self._device, memory_format=torch.channels_last).train()

    @abstractmethod
    def _summed_losses(
        self, episodes: Array | None, size: int, seed: int, model: nn.Module
    ) -> Tensor:
        """Samples `size` windows from these episodes or from all, and runs the model on them.

        The result holds the objective and then each metric, summed over the labels. Its last value
        is the number of labels.
        """

    def _run(self, model: nn.Module, seed: int, *inputs: Tensor) -> Any:
        """The forward pass, with seeded dropout and in the run's precision."""
        seed_dropout(seed, self._device)
        if self._runs_user_code:
            torch.default_generator.manual_seed(seed)
        with torch.autocast(self._device.type, torch.bfloat16, self._mixed):
            return model(*inputs)

    def _micro_batches(self, step: int) -> list[MicroBatch]:
        """This process's share of the step's batch."""
        sizes, processes = self._sizes, self._processes
        seeds = _seeds([self._config.seed, step], len(sizes))
        return [
            partial(self._summed_losses, self._split.training, sizes[index], seeds[index])
            for index in range(processes.rank, len(sizes), processes.count)
        ]

    def _mean_loss(self, parts: Sequence[MicroBatch]) -> float:
        with use_threads(self._gradients.threads_per_op):
            sums = self._gradients.forward(parts)
        return float(sums[1] / sums[-1])


def _seeds(entropy: list[int], count: int) -> list[int]:
    return (np.random.SeedSequence(entropy).generate_state(count, "u8") >> 1).tolist()
