"""Proximal policy optimisation (Schulman et al., 2017) of agents with a memory."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.envs import Envs
from fastdt.models import DecisionTransformer
from fastdt.policy import Policy
from fastdt.spec import DenseLayer
from fastdt.training import channels, loop, specs
from fastdt.training.batches import ToModelUnits
from fastdt.training.contrastive import MaskedContrast
from fastdt.training.from_scratch import random_episodes
from fastdt.training.launch import Setup
from fastdt.training.losses import action_loss, entropy
from fastdt.training.online_configs import PPOConfig
from fastdt.training.optimizer import Optimizer, learning_rate
from fastdt.training.parts.fused_model import fuse
from fastdt.training.rounds import Rounds
from fastdt.training.segments import Played, Segment
from fastdt.training.spans import span_cost, span_metrics

_TINY = 1e-8
_LARGEST_LOG_RATIO = math.log(10)  # with a negative advantage, the clipped loss has no bound
_FIRST_RAW_LOG_STD = 0.3  # a deviation of 0.62 before tanh
_TRAINER, _TARGETS = "trainer.", "targets"


def prepare(setup: Setup[PPOConfig]) -> tuple[loop.Learner, str]:
    config, (data, envs, n_steps) = setup.config, random_episodes(setup.config, images=True)
    start = setup.resumed("ppo") or _new_agent(data, envs, config)
    return Rounds(PPO(start, data, config, setup.device), config, setup.processes, n_steps), "ppo"


def _new_agent(data: TrajectoryBuffer, envs: Envs, config: PPOConfig) -> Checkpoint:
    discrete = data.layout.discrete
    model, acting = specs.derive_specs(
        data,
        envs,
        replace(config, sample=discrete if config.sample is None else config.sample),
        head="categorical" if discrete else "gaussian",
        lstm=config.lstm,
        action_token=config.action_token,
    )
    if not model.convs:
        model = replace(model, dense=(DenseLayer(2 * model.width),))
    agent = specs.initialized(model, replace(acting, dataset_best_return=None), config.seed)
    # It begins by trying everything alike, whatever it sees.
    agent.weights["head.weight"][:] *= 0.01
    agent.weights["head.bias"][: model.n_actions] = 0
    agent.weights["head.bias"][model.n_actions :] = _FIRST_RAW_LOG_STD
    return channels.with_channel_units(agent, data, config)


class _Value(nn.Module):
    """It learns in units of the largest returns so far, so that rewards of any size will do."""

    def __init__(self, n_features: int, width: int) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(n_features, width), nn.Linear(width, 1)
        self.scale = nn.Buffer(torch.tensor(_TINY))
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.out(self.hidden(features).relu()).squeeze(-1)

    def make_room(self, returns: Tensor) -> None:
        """Grows the unit and keeps every value, as in PopArt (van Hasselt et al., 2016)."""
        scale = self.scale.maximum(returns.square().mean().sqrt())
        for parameter in self.out.parameters():
            parameter.data *= self.scale / scale
        self.scale.copy_(scale)


class PPO:
    """Learns from the last round alone. Every pass rebuilds the memories with current weights."""

    def __init__(
        self, start: Checkpoint, data: TrajectoryBuffer, config: PPOConfig, device: torch.device
    ) -> None:
        self.data, self._acting, self._config, self._device = data, start.acting, config, device
        self._units = ToModelUnits(start.model, start.acting, device)
        self._model = fuse(DecisionTransformer.from_checkpoint(start)).train()
        torch.default_generator.manual_seed(config.seed + 1)
        self._value = _Value(self._model.head.in_features, self._model.spec.width)
        self._trainer = nn.ModuleDict({"value": self._value})  # what acting has no use for
        if config.contrastive_weight:
            self._trainer["contrast"] = MaskedContrast(self._model.spec.width)
        everything = nn.ModuleDict({"policy": self._model, **self._trainer}).to(device)
        self._optimizer = Optimizer(everything, config)
        self._played = Played(data, self._units, device)
        # By slot, from the weights that played: the action's surprise, advantage and return.
        self._targets = torch.zeros(3, len(self._played.rewards), device=device)

    def update(self, step: int) -> dict[str, float]:
        if step % self._config.updates_per_round == 0:
            self._begin_round()
        metrics = self._pass(step)
        norm = self._optimizer.update(step, self._targets.new_ones(()))
        rates = {"gradient_norm": float(norm), "learning_rate": learning_rate(self._config, step)}
        return metrics | rates

    @torch.no_grad()
    def probe(self, step: int) -> float:
        return self._pass(step)["loss"]

    def progress(self) -> dict[str, float]:
        return {}

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._model.spec, self._acting, self._model.unchecked_weights())

    def behavior(self) -> Checkpoint:
        return replace(self.checkpoint(), acting=replace(self._acting, sample=True))

    def explore(self, policy: Policy, rng: np.random.Generator) -> Policy:
        layout = self.data.layout
        self.data = TrajectoryBuffer(
            self._config.buffer_steps, frame_stack=layout.frame_stack, discrete=layout.discrete
        )
        return policy

    def tensors(self) -> dict[str, Tensor]:
        own = self._trainer.state_dict(prefix=_TRAINER) | {_TARGETS: self._targets}
        return own | self._optimizer.tensors()

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        others = dict(tensors)
        self._played = Played(self.data, self._units, self._device)
        shapes = {name: x.shape for name, x in self.tensors().items()}
        shapes[_TARGETS] = torch.Size([3, len(self._played.rewards)])
        if any(name not in others or others[name].shape != shapes[name] for name in shapes):
            raise ValueError("the run's networks do not fit its settings")
        self._targets = others.pop(_TARGETS).to(self._device)
        for name, own in self._trainer.state_dict(prefix=_TRAINER).items():
            own.copy_(others.pop(name))
        self._optimizer.restore(others)

    @torch.no_grad()
    def _begin_round(self) -> None:
        config, spec = self._config, self._model.spec
        played = self._played = Played(self.data, self._units, self._device)
        surprises, values = torch.zeros(2, len(played.rewards), device=self._device)
        acted = torch.zeros_like(values, dtype=torch.bool)
        for episodes in self._minibatches(played.lengths.argsort(kind="stable")):
            for segment in played.run(self._model, episodes, config.segment):
                seen = segment.observed
                slots, features = segment.slots[seen], segment.features[seen]
                outputs = self._model.head(features)
                surprises[slots] = action_loss(spec.head, outputs, segment.actions[seen])
                values[slots], acted[slots] = self._value(features), segment.acted[seen]
        estimates = played.advantages(values.cpu().numpy(), config.discount, config.trace_decay)
        advantages = torch.as_tensor(estimates, device=self._device)
        returns = values + advantages
        self._value.make_room(returns[acted])
        spread, mean = torch.std_mean(advantages[acted], correction=0)
        self._targets = torch.stack([surprises, (advantages - mean) / (spread + _TINY), returns])

    def _minibatches(self, episodes: np.ndarray) -> list[np.ndarray]:
        return np.array_split(episodes, min(self._config.minibatches, len(episodes)))

    def _pass(self, step: int) -> dict[str, float]:
        """The means over this update's steps. Unless gradients are off, it also sums the loss's."""
        config, played = self._config, self._played
        turn = step % config.updates_per_round % config.minibatches
        shuffling = np.random.default_rng([config.seed, step - turn, 3])  # one order an epoch
        minibatches = self._minibatches(shuffling.permutation(len(played.lengths)))
        episodes = minibatches[turn % len(minibatches)]
        rng = np.random.default_rng([config.seed, step, 4])
        means: Counter[str] = Counter()
        for segment in played.run(self._model, episodes, config.segment):
            if share := int(segment.acted.sum()) / played.lengths[episodes].sum():
                measures = self._measure(segment, rng)
                if torch.is_grad_enabled():
                    (share * measures["loss"]).backward()
                means.update({name: float(share) * x.item() for name, x in measures.items()})
        return dict(means) | span_metrics(self._model)

    def _measure(self, segment: Segment, rng: np.random.Generator) -> dict[str, Tensor]:
        config, head, acted = self._config, self._model.spec.head, segment.acted
        old_surprises, advantages, returns = self._targets[:, segment.slots[acted]]
        features = segment.features[acted]
        outputs = self._model.head(features)
        log_ratios = old_surprises - action_loss(head, outputs, segment.actions[acted])
        log_ratios = log_ratios.clamp(max=_LARGEST_LOG_RATIO)
        ratios = log_ratios.exp()
        clipped = ratios.clamp(1 - config.clip, 1 + config.clip)
        measures = {
            "policy_loss": -torch.minimum(ratios * advantages, clipped * advantages).mean(),
            "value_loss": ((self._value(features) - returns) / self._value.scale).square().mean(),
            "entropy": entropy(head, outputs, int(rng.integers(2**63))).mean(),
            "divergence": (ratios - 1 - log_ratios).mean(),  # KL, from the policy that played
        }
        loss = (
            measures["policy_loss"]
            + config.value_weight * measures["value_loss"]
            - config.entropy_weight * measures["entropy"]
            + config.span_penalty * span_cost(self._model)
        )
        if config.contrastive_weight:
            contrast, hits = self._trainer["contrast"](self._model, segment.embedded, acted, rng)
            measures |= {"contrastive_loss": contrast, "retrieval": hits}
            loss = loss + config.contrastive_weight * contrast
        return {"loss": loss} | measures
