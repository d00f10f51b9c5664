"""The Decision Transformer's update: predict the data's actions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.models import DecisionTransformer
from fastdt.spec import ModelSpec
from fastdt.training.batches import ToModelUnits
from fastdt.training.config import TrainConfig
from fastdt.training.cuda_graph import Graphed, PinnedSampler
from fastdt.training.goals import hindsight_of
from fastdt.training.gradients import InTurn, OnThreads, Part, split_batch
from fastdt.training.losses import action_loss
from fastdt.training.optimizer import Optimizer, learning_rate
from fastdt.training.parts.dropout import seed_dropout
from fastdt.training.parts.fused_model import fuse
from fastdt.training.processes import Processes, use_threads
from fastdt.training.reward_head import AllHeads, reward_loss
from fastdt.training.spans import span_cost, span_metrics


class Imitation:
    """Each update is a function of the weights, the seed and the step: no random state is kept."""

    _MEASURES: tuple[str, ...] = ("loss",)
    _MODEL: Any = DecisionTransformer

    def __init__(
        self,
        start: Checkpoint,
        data: TrajectoryBuffer,
        config: TrainConfig,
        device: torch.device,
        processes: Processes,
    ) -> None:
        spec = start.spec(self._MODEL.spec_type)
        if isinstance(spec, ModelSpec) and spec.lstm:
            raise ValueError("the model's LSTM reads whole episodes, so windows cannot train it")
        self._acting, self.data, self._config = start.acting, data, config
        self._hindsight = hindsight_of(config)
        self._device, self._processes = device, processes
        self._model = fuse(self._MODEL.from_checkpoint(start, config.dropout)).train()
        self._model.to(device, memory_format=torch.channels_last)
        self._forward = AllHeads(self._model) if spec.reward_head else self._model
        self._names = (*self._MEASURES, *["reward_loss"] * spec.reward_head)
        self._optimizer = Optimizer(self._model, config)
        self._to_model_units = ToModelUnits(spec, start.acting, device)
        self._mixed = config.precision == "bfloat16" or (
            config.precision is None
            and device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        # Every labelled step of a sliding model needs all the history that it has when acting.
        self._n_steps = spec.history_steps + (spec.context - 1) * (spec.attention == "sliding")
        self._part_sizes = split_batch(spec, self._n_steps, config, device, processes.count)
        n_workers = min(len(self._part_sizes), torch.get_num_threads())
        whole_on_gpu = device.type == "cuda" and len(self._part_sizes) == 1
        self._sample = PinnedSampler() if whole_on_gpu else TrajectoryBuffer.sample
        self._gradients: InTurn | OnThreads
        if device.type == "cpu" and processes.count == 1 and n_workers > 1:
            self._gradients = OnThreads(self._forward, n_workers)
        else:
            model = Graphed(self._forward) if whole_on_gpu else self._forward
            self._gradients = InTurn(model, processes.count)

    def update(self, step: int) -> dict[str, float]:
        with use_threads(self._gradients.threads_an_op):
            _, *sums, n_labels = self._processes.total(self._gradients.backward(self._parts(step)))
            head_norm = self._model.head.weight.grad.norm()  # zero if the actions are saturated
            # DistributedDataParallel has averaged the processes' sums.
            norm = self._optimizer.update(step, self._processes.count / n_labels)
        return {
            **{name: float(x / n_labels) for name, x in zip(self._names, sums, strict=True)},
            "gradient_norm": float(norm),
            "head_gradient_norm": float(head_norm * self._processes.count / n_labels),
            "learning_rate": learning_rate(self._config, step),
            **span_metrics(self._model),
        }

    @torch.no_grad()
    def probe(self, step: int) -> float:
        sums = torch.stack([part(self._forward) for part in self._parts(step)]).sum(0)
        return float(sums[1] / sums[-1])

    def progress(self) -> dict[str, float]:
        return {}

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._model.spec, self._acting, self._model.unchecked_weights())

    def tensors(self) -> dict[str, Tensor]:
        return self._optimizer.tensors()

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._optimizer.restore(tensors)

    def _parts(self, step: int) -> list[Part]:
        """Those of this step's batch that fall to this process."""
        sizes, processes = self._part_sizes, self._processes
        seeds = np.random.SeedSequence([self._config.seed, step]).generate_state(len(sizes), "u8")
        return [
            partial(self._summed_loss, sizes[index], int(seeds[index]) >> 1)
            for index in range(processes.rank, len(sizes), processes.count)
        ]

    def _summed_loss(self, size: int, seed: int, model: nn.Module) -> Tensor:
        """Sums over the labels: what is minimised, each of the metrics, and their number."""
        spec, device = self._model.spec, self._device
        # With the other anchors, these models would never see an episode's first steps as they act.
        ends = spec.attention == "sliding" or spec.positions_follow_window
        anchor = "end" if ends else self._config.anchor
        windows = self._sample(
            self.data,
            size,
            self._n_steps,
            weighting=self._config.weighting,
            anchor=anchor,
            hindsight=self._hindsight,
            normalize=False,
            seed=seed,
        )
        batch = self._to_model_units(windows)
        seed_dropout(seed, device)
        with torch.autocast(device.type, torch.bfloat16, self._mixed):
            outputs = model(*batch)
        outputs, actions, mask = (
            x[:, -spec.context :] for x in (outputs, batch.actions, batch.mask)
        )
        of_actions, of_rewards = outputs.float().tensor_split([spec.n_outputs], -1)
        loss, *others = self._measure(of_actions, actions, seed)
        total = loss = loss + self._config.span_penalty * span_cost(self._model)
        if spec.reward_head:
            rewards = torch.as_tensor(windows.rewards).to(device, non_blocking=True)
            rewards = rewards[:, -spec.context :] / self._acting.reward_scale
            others.append(reward_loss(of_rewards, actions, rewards))
            total = loss + self._config.reward_weight * others[-1]
        sums = [x.where(mask, 0).sum() for x in (total, loss, *others)]
        return torch.stack([*sums, mask.sum(dtype=torch.float32)])

    def _measure(self, outputs: Tensor, actions: Tensor, seed: int) -> list[Tensor]:
        """Each of `_MEASURES`, as [B, T]. The first is minimised."""
        return [action_loss(self._model.spec.head, outputs, actions)]
