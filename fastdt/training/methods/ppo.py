"""Proximal policy optimisation (Schulman et al., 2017) of agents with a memory.

Each round has three phases:

1. `Rounds` plays whole episodes on the fast engine, which records no probabilities or values.
2. `_begin_round` runs the same weights over those episodes, for the old policy's log-probabilities
   and the values. From them it computes the advantages and the returns.
3. Each `update` takes one optimiser step on the clipped loss of one minibatch. An epoch is
   `minibatches` updates, and a round is `updates_per_round`. Once a minibatch's `approx_kl` passes
   `target_kl`, the round's remaining updates take no step.

Unlike CleanRL's, a minibatch holds whole episodes, because a step's output depends on the memory of
those before it. Every pass rebuilds that memory with the current weights, a segment at a time.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated as Setting

import numpy as np
import torch
from torch import Tensor, nn

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.envs import Envs
from fastdt.models import DecisionTransformer
from fastdt.policy import Policy
from fastdt.spec import MAX_CONTEXT, DenseLayer
from fastdt.training.parts import channels, specs
from fastdt.training.parts.batches import ToModelUnits
from fastdt.training.parts.config import (
    BATCH,
    NOT_NEGATIVE,
    POSITIVE,
    POSITIVE_SHARE,
    SHARE,
    BlockConfig,
    OptimizerConfig,
    ScratchConfig,
    SizeConfig,
    between,
)
from fastdt.training.parts.contrastive import MaskedContrast
from fastdt.training.parts.fused_model import fuse
from fastdt.training.parts.losses import action_loss, entropy, span_cost, span_metrics
from fastdt.training.parts.optimizer import Optimizer, learning_rate
from fastdt.training.parts.segments import RolloutBatch, Segment
from fastdt.training.run.learner import Learner, Setup, copy_into
from fastdt.training.run.rounds import OnlineLearner, Rounds, draw_seed, random_episodes

_EPSILON = 1e-8
# As in dual-clip PPO: with a negative advantage, the usual clip leaves the loss unbounded.
_MAX_LOG_RATIO = math.log(10)
_FIRST_RAW_LOG_STD = 0.3  # The head maps x to log std -5 + 3.5 (tanh x + 1), so std is 0.62.
_SHUFFLE_STREAM, _LOSS_STREAM = 3, 4  # They keep the run's random streams apart.
# These are names in the run's state file.
_TRAINER, _TARGETS, _STOPPED = "trainer.", "targets", "kl_stop"


@dataclass(frozen=True)
class PPOConfig(ScratchConfig, OptimizerConfig, BlockConfig, SizeConfig):
    episodes_per_round: Setting[int, "Up to 64 are played at once.", BATCH] = 64
    minibatches: Setting[int, "Parts of a round's episodes. An update takes one.", POSITIVE] = 4
    segment: Setting[int, "Steps of truncated backpropagation.", between(1, MAX_CONTEXT)] = 128
    discount: Setting[float, "The discount of future rewards, gamma.", SHARE] = 0.99
    gae_lambda: Setting[float, "The lambda of generalised advantage estimation.", SHARE] = 0.9
    clip: Setting[float, "The probability ratio is clipped to 1 ± this.", POSITIVE_SHARE] = 0.2
    target_kl: Setting[float | None, "An approx_kl that ends a round's updates.", POSITIVE] = None
    value_weight: Setting[float, "The coefficient of the value loss.", NOT_NEGATIVE] = 0.5
    entropy_weight: Setting[float, "The coefficient of the entropy bonus.", NOT_NEGATIVE] = 0.01
    contrastive_weight: Setting[float, "Weighs CoBERL's loss. Try 0.05.", NOT_NEGATIVE] = 0
    span_penalty: Setting[float, "The L1 penalty on attention spans.", NOT_NEGATIVE] = 2e-6
    buffer_steps: Setting[int, "The most steps of one round that are learned from."] = 10_000_000
    steps: int = 2000
    updates_per_round: int = 8
    warmup_steps: int = 20
    weight_decay: float = 0

    # By default the agent is a GTrXL.
    width: Setting[int, "The size of a token's vector."] = 64
    n_layers: Setting[int, "Transformer blocks."] = 2
    n_heads: Setting[int, "Attention heads in each block."] = 4
    context: Setting[int, "Steps that each block remembers, the current one included."] = 64
    lstm: Setting[bool, "An LSTM after the blocks. With --n-layers 0, a plain LSTM agent."] = False
    action_token: Setting[bool, "Let the agent see its earlier actions."] = False
    sample: Setting[bool | None, "Whether the policy draws actions; by default if discrete."] = None
    relative_positions: bool = True
    gated: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minibatches > self.updates_per_round:
            raise ValueError(
                f"minibatches must be between 1 and {self.updates_per_round:,} "
                f"(updates_per_round), not {self.minibatches}"
            )
        if not self.n_layers and (self.contrastive_weight or self.span_ramp):
            raise ValueError("the contrastive loss and learned spans need n_layers of at least 1")


def prepare(setup: Setup[PPOConfig]) -> Learner:
    config, (data, envs, env_steps) = setup.config, random_episodes(setup.config)
    start = setup.resumed() or _new_agent(data, envs, config)
    return Rounds(PPO(start, data, config, setup.device), setup, env_steps)


def _new_agent(data: TrajectoryBuffer, envs: Envs, config: PPOConfig) -> Checkpoint:
    discrete = data.layout.discrete
    model, acting = specs.derive_specs(
        data,
        envs,
        config,
        behavior_cloning=True,  # The agent reads no return-to-go.
        attention="sliding",
        n_timesteps=0,
        head="categorical" if discrete else "gaussian",
        sample=discrete if config.sample is None else config.sample,
    )
    if not all(part.convs for part in model.state_parts):
        model = replace(model, dense=(DenseLayer(2 * model.width),))
    agent = specs.initialized(model, replace(acting, dataset_best_return=None), config.seed)
    # With a small last layer, the first policy explores alike in every state.
    agent.weights["head.weight"][:] *= 0.01
    agent.weights["head.bias"][: model.n_actions] = 0
    agent.weights["head.bias"][model.n_actions :] = _FIRST_RAW_LOG_STD
    return channels.with_channel_units(agent, data, config)


def gae(rollouts: RolloutBatch, values: Array, discount: float, gae_lambda: float) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016), indexed as the rollouts' steps."""
    ends = rollouts.starts + rollouts.lengths  # the index of each episode's final observation
    values, advantages = values.copy(), np.zeros_like(values)
    values[ends[rollouts.terminated]] = 0  # Only a time-out is bootstrapped.
    for steps_left in range(1, rollouts.lengths.max() + 1):  # backwards, in all episodes at once
        t = ends[rollouts.lengths >= steps_left] - steps_left
        next_return = values[t + 1] + gae_lambda * advantages[t + 1]
        advantages[t] = rollouts.rewards[t] + discount * next_return - values[t]
    return advantages


class ValueHead(nn.Module):
    """The critic. It learns values divided by `scale`, so that rewards need no scaling."""

    def __init__(self, n_features: int, width: int) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(n_features, width), nn.Linear(width, 1)
        self.scale = nn.Buffer(torch.tensor(_EPSILON))
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.out(self.hidden(features).relu()).squeeze(-1)

    def rescale(self, returns: Tensor) -> None:
        """Raises `scale` to the returns' root mean square, if that is larger.

        The last layer shrinks to match, so no value changes (PopArt, van Hasselt et al., 2016).
        """
        scale = self.scale.maximum(returns.square().mean().sqrt())
        for parameter in self.out.parameters():
            parameter.data *= self.scale / scale
        self.scale.copy_(scale)


class PPO(OnlineLearner):
    def __init__(
        self, start: Checkpoint, data: TrajectoryBuffer, config: PPOConfig, device: torch.device
    ) -> None:
        self.data, self._acting, self._config, self._device = data, start.acting, config, device
        self._units = ToModelUnits(start.model, start.acting, device)
        self._model = fuse(DecisionTransformer.from_checkpoint(start)).train()
        torch.default_generator.manual_seed(config.seed + 1)
        self._value = ValueHead(self._model.head.in_features, self._model.spec.width)
        # Acting does not need these heads, so they are not part of the policy's checkpoint.
        self._heads = nn.ModuleDict({"value": self._value})
        if config.contrastive_weight:
            self._heads["contrast"] = MaskedContrast(self._model.spec.width)
        everything = nn.ModuleDict({"policy": self._model, **self._heads}).to(device)
        self._optimizer = Optimizer(everything, config)
        self._rollouts = RolloutBatch(data, self._units, device)
        # The rows are each step's old negative log-probability, its advantage and its return.
        self._targets = torch.zeros(3, len(self._rollouts.rewards), device=device)
        self._stopped = torch.tensor(False)  # by `target_kl`, for the rest of this round
        self._metrics: dict[str, float] = {}  # of the last minibatch

    def explore(self, policy: Policy, rng: np.random.Generator) -> Policy:
        """PPO is on-policy, so each round's episodes go into an empty buffer."""
        layout = self.data.layout
        self.data = TrajectoryBuffer(
            self._config.buffer_steps,
            frame_stack=layout.frame_stack,
            observation_space=layout.observation_spaces,
            action_space=self._acting.action_space_for(self._model.spec),
        )
        return policy

    def update(self, step: int) -> dict[str, float]:
        if step % self._config.updates_per_round == 0:
            self._begin_round()
            self._stopped.fill_(False)
        if not (self._stopped and self._metrics):  # A run that has just resumed has no metrics.
            self._metrics = self._run_minibatch(step)
        config, norm = self._config, 0.0
        if config.target_kl and self._metrics["approx_kl"] > config.target_kl:
            self._stopped.fill_(True)
        if self._stopped:
            self._optimizer.discard_gradients()
        else:
            norm = float(self._optimizer.update(step))
        metrics = {"gradient_norm": norm, "learning_rate": learning_rate(config, step)}
        return self._metrics | metrics | {"skipped": float(self._stopped)}

    @torch.no_grad()
    def _begin_round(self) -> None:
        """Computes `_targets`, while the weights are still those that played the episodes."""
        config, head, choices = self._config, self._model.spec.head, self._units.choices
        rollouts = self._rollouts = RolloutBatch(self.data, self._units, self._device)
        neg_log_probs, values = torch.zeros(2, len(rollouts.rewards), device=self._device)
        has_action = torch.zeros_like(values, dtype=torch.bool)
        for episodes in self._split(rollouts.lengths.argsort(kind="stable")):
            for segment in rollouts.segments(self._model, episodes, config.segment):
                real = segment.has_observation
                t, features = segment.indices[real], segment.features[real]
                outputs = self._model.head(features)
                neg_log_probs[t] = action_loss(head, outputs, segment.actions[real], choices)
                values[t], has_action[t] = self._value(features), segment.has_action[real]

        estimates = gae(rollouts, values.cpu().numpy(), config.discount, config.gae_lambda)
        advantages = torch.as_tensor(estimates, device=self._device)
        returns = values + advantages
        self._value.rescale(returns[has_action])
        std, mean = torch.std_mean(advantages[has_action], correction=0)
        self._targets = torch.stack(
            [neg_log_probs, (advantages - mean) / (std + _EPSILON), returns]
        )

    def _run_minibatch(self, step: int) -> dict[str, float]:
        """Returns the mean metrics of this update's minibatch, and accumulates its gradients."""
        config, rollouts = self._config, self._rollouts
        step_in_epoch = step % config.updates_per_round % config.minibatches
        # The seed is the epoch's first step, so all its updates get the same order.
        shuffling = np.random.default_rng([config.seed, step - step_in_epoch, _SHUFFLE_STREAM])
        minibatches = self._split(shuffling.permutation(len(rollouts.lengths)))
        episodes = minibatches[step_in_epoch % len(minibatches)]

        rng = np.random.default_rng([config.seed, step, _LOSS_STREAM])
        means: Counter[str] = Counter()
        for segment in rollouts.segments(self._model, episodes, config.segment):
            # Each segment counts by its share of the minibatch's actions.
            if share := int(segment.has_action.sum()) / rollouts.lengths[episodes].sum():
                losses = self._losses(segment, rng)
                if torch.is_grad_enabled():
                    (share * losses["loss"]).backward()
                means.update({name: float(share) * x.item() for name, x in losses.items()})
        return dict(means) | span_metrics(self._model)

    def _losses(self, segment: Segment, rng: np.random.Generator) -> dict[str, Tensor]:
        config, head, real = self._config, self._model.spec.head, segment.has_action
        old_neg_log_probs, advantages, returns = self._targets[:, segment.indices[real]]
        features = segment.features[real]
        outputs = self._model.head(features)
        neg_log_probs = action_loss(head, outputs, segment.actions[real], self._units.choices)
        log_ratios = (old_neg_log_probs - neg_log_probs).clamp(max=_MAX_LOG_RATIO)
        ratios = log_ratios.exp()
        clipped = ratios.clamp(1 - config.clip, 1 + config.clip)

        policy_loss = -torch.minimum(ratios * advantages, clipped * advantages).mean()
        value_loss = ((self._value(features) - returns) / self._value.scale).square().mean()
        mean_entropy = entropy(head, outputs, self._units.choices, draw_seed(rng)).mean()
        approx_kl = (ratios - 1 - log_ratios).mean()
        loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * mean_entropy
        loss = loss + config.span_penalty * span_cost(self._model)
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": mean_entropy}
        metrics |= {"approx_kl": approx_kl, "divergence": approx_kl}  # The manual gives both names.
        if config.contrastive_weight:
            contrast, hits = self._heads["contrast"](self._model, segment.embedded, real, rng)
            metrics |= {"contrastive_loss": contrast, "retrieval": hits}
            loss = loss + config.contrastive_weight * contrast
        return {"loss": loss} | metrics

    def _split(self, episodes: Array) -> list[Array]:
        return np.array_split(episodes, min(self._config.minibatches, len(episodes)))

    @torch.no_grad()
    def probe(self, step: int) -> float:
        return self._run_minibatch(step)["loss"]

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._model.spec, self._acting, self._model.unchecked_weights())

    def tensors(self) -> dict[str, Tensor]:
        return self._own_tensors() | self._optimizer.tensors()

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._rollouts = RolloutBatch(self.data, self._units, self._device)
        self._targets = torch.zeros(3, len(self._rollouts.rewards), device=self._device)
        self._optimizer.restore(copy_into(self._own_tensors(), tensors))

    def _own_tensors(self) -> dict[str, Tensor]:
        own = self._heads.state_dict(prefix=_TRAINER) | {_TARGETS: self._targets}
        return own | ({_STOPPED: self._stopped} if self._config.target_kl else {})
