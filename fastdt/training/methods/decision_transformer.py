"""The Decision Transformer (Chen et al., 2021): predict the data's actions from returns-to-go."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated as Setting
from typing import Literal

import torch
from torch import Tensor, nn

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.models import DecisionTransformer
from fastdt.spec import ActingSpec, Head, ModelSpec
from fastdt.training.parts import channels, goals, offline, specs
from fastdt.training.parts.batches import ToModelUnits
from fastdt.training.parts.config import (
    BlockConfig,
    DatasetConfig,
    GoalConfig,
    ImitationConfig,
    SizeConfig,
)
from fastdt.training.parts.losses import action_loss, span_cost
from fastdt.training.parts.reward_head import reward_loss, with_reward_head
from fastdt.training.parts.supervised import SupervisedLearner
from fastdt.training.run.learner import Learner, Setup


@dataclass(frozen=True)
class TrainConfig(ImitationConfig, BlockConfig, SizeConfig, GoalConfig, DatasetConfig):
    behavior_cloning: Setting[bool | None, "Leave the return-to-go out."] = None
    target_return: Setting[float | None, "By default, the data's best return."] = None
    architecture: Setting[Literal["gym", "atari"] | None, "The paper's two embeddings."] = None
    n_timesteps: Setting[int | None, "Timestep embeddings; by default, the longest episode."] = None
    head: Setting[Head | None, "By default tanh, or categorical for discrete actions."] = None


def prepare(
    setup: Setup[TrainConfig], dataset: offline.Dataset, init: Checkpoint | None
) -> Learner:
    config = setup.config

    def new_policy(model: ModelSpec, acting: ActingSpec, data: TrajectoryBuffer) -> Checkpoint:
        if config.hindsight and not config.return_scale:
            scale = specs.typical_size(goals.relabelled_returns(data, config))
            acting = replace(acting, return_scale=scale)
        return specs.initialized(model, acting, config.seed)

    if init:
        init.spec(ModelSpec)  # It refuses any other kind of model, before the data are read.
    reads_returns = init.model.return_token if init else not config.behavior_cloning
    cloning = "clone the actions with no return-to-go (--behavior-cloning)"
    start, data = offline.begin(setup, dataset, init, new_policy, cloning * reads_returns)
    setup.cleanup.enter_context(offline.undiscounted(data, start.acting.delayed_rewards))
    if not setup.saved:
        fit_units = channels.with_varying_channels if init else channels.with_channel_units
        start = with_reward_head(fit_units(start, data, config), data, config)
    return Imitation(start, data, config, setup.device, setup.processes)


class Imitation[Config: ImitationConfig](SupervisedLearner[Config]):
    _model_type = DecisionTransformer

    @cached_property
    def _to_model_units(self) -> ToModelUnits:
        return ToModelUnits(self._model.spec, self._acting, self._device)

    def _summed_losses(self, size: int, seed: int, model: nn.Module) -> Tensor:
        spec, config = self._model.spec, self._config
        # Such models see an episode's first steps as they do when acting only with the end anchor.
        needs_end = spec.attention == "sliding" or spec.positions_follow_window
        windows = self._sample(
            self.data,
            size,
            self._n_steps,
            weighting=config.weighting,
            anchor="end" if needs_end else config.anchor,
            hindsight=self._hindsight,
            normalize=False,
            seed=seed,
        )
        batch = self._to_model_units(windows)
        outputs, actions, mask = (
            x[:, -spec.context :]
            for x in (self._run(model, seed, *batch), batch.actions, batch.mask)
        )
        action_outputs, reward_outputs = outputs.float().tensor_split([spec.n_outputs], -1)
        loss, *metrics = self._action_losses(action_outputs, actions, seed)
        objective = loss = loss + config.span_penalty * span_cost(self._model)
        if spec.reward_head:
            rewards = torch.as_tensor(windows.rewards).to(self._device, non_blocking=True)
            rewards = rewards[:, -spec.context :] / self._acting.reward_scale
            metrics.append(reward_loss(reward_outputs, actions, rewards))
            objective = loss + config.reward_weight * metrics[-1]
        sums = [x.where(mask, 0).sum() for x in (objective, loss, *metrics)]
        return torch.stack([*sums, mask.sum(dtype=torch.float32)])

    def _action_losses(self, outputs: Tensor, actions: Tensor, seed: int) -> list[Tensor]:
        """The loss and then any other metrics of `_metric_names`, each as [B, T]."""
        return [action_loss(self._model.spec.head, outputs, actions, self._to_model_units.choices)]
