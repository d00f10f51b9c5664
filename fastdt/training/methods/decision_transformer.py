"""The Decision Transformer (Chen et al., 2021): predict the data's actions from returns-to-go."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated as Setting
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.data.batches import Padding
from fastdt.models import DecisionTransformer
from fastdt.spec import ActingSpec, Head, ModelSpec
from fastdt.training.parts import channels, goals, offline, specs
from fastdt.training.parts.batches import Batch, ToModelUnits
from fastdt.training.parts.config import (
    BlockConfig,
    GoalConfig,
    ImitationConfig,
    SizeConfig,
    ValidationConfig,
)
from fastdt.training.parts.custom_loss import Prediction, apply_loss
from fastdt.training.parts.held_out import Split
from fastdt.training.parts.losses import action_loss, span_cost
from fastdt.training.parts.reward_head import reward_loss, with_reward_head
from fastdt.training.parts.supervised import SupervisedLearner
from fastdt.training.run.learner import Learner, Setup


@dataclass(frozen=True)
class TrainConfig(ImitationConfig, BlockConfig, SizeConfig, GoalConfig, ValidationConfig):
    behavior_cloning: Setting[bool | None, "Leave the return-to-go out."] = None
    target_return: Setting[float | None, "By default, the data's best return."] = None
    architecture: Setting[Literal["gym", "atari"] | None, "The paper's two embeddings."] = None
    n_timesteps: Setting[int | None, "Timestep embeddings; by default, the longest episode."] = None
    head: Setting[Head | None, "By default tanh, or categorical for discrete actions."] = None


def prepare(
    setup: Setup[TrainConfig], dataset: offline.Dataset, init: Checkpoint | None
) -> Learner:
    config = setup.config

    def new_policy(model: ModelSpec, acting: ActingSpec, _: TrajectoryBuffer) -> Checkpoint:
        return specs.initialized(model, acting, config.seed)

    if init:
        init.spec(ModelSpec)  # It refuses any other kind of model, before the data are read.
    start, data, split = begin_imitation(setup, dataset, init, new_policy)
    if not setup.saved:
        fit_units = channels.with_varying_channels if init else channels.with_channel_units
        start = with_reward_head(fit_units(start, data, config), data, config)
    return Imitation(start, data, config, setup.device, setup.processes, split)


def begin_imitation(
    setup: Setup[Any],
    dataset: offline.Dataset,
    init: Checkpoint | None,
    new_policy: Callable[[ModelSpec, ActingSpec, TrajectoryBuffer], Checkpoint],
) -> tuple[Checkpoint, TrajectoryBuffer, Split]:
    """`offline.begin`, with the returns-to-go that acting will compute."""
    config = setup.config

    def scaled_policy(model: ModelSpec, acting: ActingSpec, data: TrajectoryBuffer) -> Checkpoint:
        if config.hindsight and not config.return_scale:
            scale = specs.typical_size(goals.relabelled_returns(data, config))
            acting = replace(acting, return_scale=scale)
        return new_policy(model, acting, data)

    reads_returns = init.model.return_token if init else not config.behavior_cloning
    cloning = "clone the actions with no return-to-go (--behavior-cloning)"
    start, data, split = offline.begin(setup, dataset, init, scaled_policy, cloning * reads_returns)
    setup.cleanup.enter_context(offline.undiscounted(data, start.acting.delayed_rewards))
    return start, data, split


class Imitation[Config: ImitationConfig](SupervisedLearner[Config]):
    _model_type = DecisionTransformer
    _padding: Padding = "left"

    @property
    def _runs_user_code(self) -> bool:
        return self._config.loss is not None or not self._is_stock

    @cached_property
    def _to_model_units(self) -> ToModelUnits:
        return ToModelUnits(self._spec, self._acting, self._device)

    def _summed_losses(
        self, episodes: Array | None, size: int, seed: int, model: nn.Module
    ) -> Tensor:
        spec, config = self._spec, self._config
        # Such models see an episode's first steps as they do when acting only with the end anchor.
        needs_end = isinstance(spec, ModelSpec) and (
            spec.attention == "sliding" or spec.positions_follow_window
        )
        windows = self._sample(
            self.data,
            size,
            self._n_steps,
            weighting=config.weighting,
            anchor="end" if needs_end else config.anchor,
            padding=self._padding,
            hindsight=self._hindsight,
            normalize=False,
            episodes=episodes,
            seed=seed,
        )
        batch = self._to_model_units(windows)
        outputs, returned = self._predict(model, seed, *batch)
        rewards = torch.as_tensor(windows.rewards).to(self._device, non_blocking=True)
        outputs, rewards, *labelled = (x[:, -spec.context :] for x in (outputs, rewards, *batch))
        batch = Batch(*labelled)
        action_outputs, reward_outputs = outputs.float().tensor_split([spec.n_outputs], -1)
        loss, *metrics = self._action_losses(action_outputs, batch.actions, seed)
        terms: dict[str, Tensor] = {}
        if config.loss is not None:
            predicted = action_outputs[..., : spec.n_actions]
            predicted = predicted.tanh() if spec.head in ("tanh", "gaussian") else predicted
            prediction = Prediction(loss, predicted, returned, *batch, rewards, self._model)
            loss, terms = apply_loss(config.loss, prediction, self._term_names)
            self._term_names = tuple(terms)
        if self._is_stock:
            loss = loss + config.span_penalty * span_cost(self._model)
        objective = loss
        if spec.reward_head:
            scaled = rewards / self._acting.reward_scale
            metrics.append(reward_loss(reward_outputs, batch.actions, scaled))
            objective = loss + config.reward_weight * metrics[-1]
        sums = [x.where(batch.mask, 0).sum() for x in (objective, loss, *metrics, *terms.values())]
        return torch.stack([*sums, batch.mask.sum(dtype=torch.float32)])

    def _predict(self, model: nn.Module, seed: int, *batch: Tensor) -> tuple[Tensor, Any]:
        """The heads' outputs, and what the user's loss is to see of the model's result."""
        outputs = self._run(model, seed, *batch)
        return outputs, outputs[:, -self._spec.context :, : self._spec.n_outputs]

    def _action_losses(self, outputs: Tensor, actions: Tensor, seed: int) -> list[Tensor]:
        """The loss and then any other metrics of `_metric_names`, each as [B, T]."""
        return [action_loss(self._spec.head, outputs, actions, self._to_model_units.choices)]
