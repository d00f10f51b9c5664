"""The update of the methods that learn from windows of episodes, on any device."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.training.parts.config import SupervisedConfig, hindsight_of
from fastdt.training.parts.cuda_graph import Graphed, PinnedSampler, WithKeywords
from fastdt.training.parts.dropout import seed_dropout
from fastdt.training.parts.fused_model import fuse
from fastdt.training.parts.gradients import MicroBatch, Sequential, Threaded, split_batch
from fastdt.training.parts.losses import span_metrics
from fastdt.training.parts.optimizer import Optimizer, learning_rate
from fastdt.training.run.learner import Learner
from fastdt.training.run.processes import Processes, use_threads


class SupervisedLearner[Config: SupervisedConfig](Learner):
    """Splits each batch into micro-batches, and minimises a subclass's `_summed_losses`."""

    _model_type: Any
    _metric_names: tuple[str, ...] = ("loss",)

    def __init__(
        self,
        start: Checkpoint,
        data: TrajectoryBuffer,
        config: Config,
        device: torch.device,
        processes: Processes,
    ) -> None:
        self._acting, self.data, self._config = start.acting, data, config
        self._device, self._processes, self._hindsight = device, processes, hindsight_of(config)
        self._model = fuse(self._model_type.from_checkpoint(start, config.dropout)).train()
        self._model.to(device, memory_format=torch.channels_last)
        self._optimizer = Optimizer(self._model, config, decay_all=config.decay == "all")
        self._forward, spec = self._model, self._model.spec
        if spec.reward_head:
            self._forward = WithKeywords(self._model, all_heads=True)
            self._metric_names += ("reward_loss",)
        self._mixed = config.precision == "bfloat16" or (
            config.precision is None
            and device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        # Every labelled step of a sliding model needs all the history that it has when acting.
        self._n_steps = spec.history_steps + (spec.context - 1) * (spec.attention == "sliding")
        self._sizes = split_batch(spec, self._n_steps, config, device, processes.count)
        n_workers = min(len(self._sizes), torch.get_num_threads())
        whole_on_gpu = device.type == "cuda" and len(self._sizes) == 1
        self._sample = PinnedSampler() if whole_on_gpu else TrajectoryBuffer.sample
        self._gradients: Sequential | Threaded
        if device.type == "cpu" and processes.count == 1 and n_workers > 1:
            self._gradients = Threaded(self._forward, n_workers)
        else:
            model = Graphed(self._forward) if whole_on_gpu else self._forward
            self._gradients = Sequential(model, processes.count)

    def update(self, step: int) -> dict[str, float]:
        with use_threads(self._gradients.threads_per_op):
            own_sums = self._gradients.backward(self._micro_batches(step))
            _, *sums, n_labels = self._processes.total(own_sums)
            head_norm = self._model.head.weight.grad.norm()  # It is zero if a tanh has saturated.
            # DistributedDataParallel has averaged the processes' sums.
            norm = self._optimizer.update(step, self._processes.count / n_labels)
        return {
            **{name: float(x / n_labels) for name, x in zip(self._metric_names, sums, strict=True)},
            "gradient_norm": float(norm),
            "head_gradient_norm": float(head_norm * self._processes.count / n_labels),
            "learning_rate": learning_rate(self._config, step),
            **span_metrics(self._model),
        }

    @torch.no_grad()
    def probe(self, step: int) -> float:
        sums = torch.stack([run(self._forward) for run in self._micro_batches(step)]).sum(0)
        return float(sums[1] / sums[-1])

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._model.spec, self._acting, self._model.unchecked_weights())

    def tensors(self) -> dict[str, Tensor]:
        return self._optimizer.tensors()

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._optimizer.restore(tensors)

    @abstractmethod
    def _summed_losses(self, size: int, seed: int, model: nn.Module) -> Tensor:
        """Samples `size` windows, and runs the model on them.

        The result holds the objective and then each metric, summed over the labels. Its last value
        is the number of labels.
        """

    def _run(self, model: nn.Module, seed: int, *inputs: Tensor) -> Tensor:
        """The forward pass, with seeded dropout and in the run's precision."""
        seed_dropout(seed, self._device)
        with torch.autocast(self._device.type, torch.bfloat16, self._mixed):
            return model(*inputs)

    def _micro_batches(self, step: int) -> list[MicroBatch]:
        """This process's share of the step's batch."""
        sizes, processes = self._sizes, self._processes
        seeds = np.random.SeedSequence([self._config.seed, step]).generate_state(len(sizes), "u8")
        return [
            partial(self._summed_losses, sizes[index], int(seeds[index]) >> 1)
            for index in range(processes.rank, len(sizes), processes.count)
        ]
