"""Learning from single relabelled steps, with slowly following target networks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.envs import Envs
from fastdt.envs.rollout import Agent, RandomAgent
from fastdt.models import DecisionTransformer
from fastdt.policy import Policy
from fastdt.spec import ActingSpec, ModelSpec
from fastdt.training import channels, goals, specs
from fastdt.training.batches import ToModelUnits
from fastdt.training.feedforward import feedforward, new_feedforward
from fastdt.training.from_scratch import random_episodes
from fastdt.training.launch import Setup
from fastdt.training.online_configs import OffPolicyConfig
from fastdt.training.optimizer import Optimizer, learning_rate
from fastdt.training.parts.fused_model import fuse
from fastdt.training.rounds import draw_seed


class Steps(NamedTuple):
    """A batch of transitions, in model units."""

    states: Tensor  # [B, state size]
    actions: Tensor  # [B, n_actions], one-hot if discrete
    rewards: Tensor  # [B]
    next_states: Tensor
    terminated: Tensor  # [B]
    horizons: Tensor  # [B]


class Beginning(NamedTuple):
    data: TrajectoryBuffer
    env_steps: int
    action_space: Any
    model: ModelSpec
    acting: ActingSpec


def begin(config: OffPolicyConfig, *checks: Callable[[Envs], None]) -> Beginning:
    def has_goals(envs: Envs) -> None:
        goals.check_env_has_goals(envs.observation_space, config.env)

    data, envs, env_steps = random_episodes(config, has_goals, *checks)
    model, acting = specs.derive_specs(data, envs, config)
    acting = replace(acting, dataset_best_return=None)
    return Beginning(data, env_steps, envs.action_space, model, acting)


class OffPolicy(ABC):
    """Regresses `_predicted` on `_expected`. The network "policy" is the checkpoint's."""

    def __init__(self, beginning: Beginning, setup: Setup[Any], method: str) -> None:
        config: OffPolicyConfig = setup.config
        if (start := setup.resumed(method)) is None:
            start = new_feedforward(beginning.model, beginning.acting, config.seed)
            start = channels.with_channel_units(start, beginning.data, config)
        self.data, self._space, self._acting = beginning.data, beginning.action_space, start.acting
        self._config, self._device = config, setup.device
        self._hindsight = goals.hindsight_of(config)
        self._units = ToModelUnits(start.model, start.acting, setup.device)
        self._networks = {
            name: fuse(DecisionTransformer.from_checkpoint(checkpoint)).to(setup.device)
            for name, checkpoint in self._starts(start).items()
        }
        self._targets = {
            name: copy.deepcopy(x).requires_grad_(False) for name, x in self._networks.items()
        }
        self._optimizers = {name: Optimizer(x, config) for name, x in self._networks.items()}
        self._pairs = [list(nn.ModuleDict(x).parameters()) for x in (self._targets, self._networks)]

    def update(self, step: int) -> dict[str, float]:
        metrics = self._learn(self._sample(step), step)
        with torch.no_grad():
            torch._foreach_lerp_(self._pairs[0], self._pairs[1], self._config.target_rate)  # type: ignore[arg-type]
        return metrics | {"learning_rate": learning_rate(self._config, step)}

    @torch.no_grad()
    def probe(self, step: int) -> float:
        return float(self._loss(self._sample(step)))

    def progress(self) -> dict[str, float]:
        return {}

    def checkpoint(self) -> Checkpoint:
        policy = self._networks["policy"]
        return Checkpoint(policy.spec, self._acting, policy.unchecked_weights())

    behavior = checkpoint

    def explore(self, policy: Policy, rng: np.random.Generator) -> Agent:
        return _Noisy(policy, self._space, self._config, rng)

    def tensors(self) -> dict[str, Tensor]:
        return self._unpublished().state_dict() | {
            f"{name}/{label}": value
            for name, optimizer in self._optimizers.items()
            for label, value in optimizer.tensors().items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        try:
            self._unpublished().load_state_dict({k: x for k, x in tensors.items() if "/" not in k})
        except RuntimeError:
            raise ValueError("the run's networks do not fit its settings") from None
        for name, optimizer in self._optimizers.items():
            own = (label for label in tensors if label.startswith(f"{name}/"))
            optimizer.restore({label.partition("/")[2]: tensors[label] for label in own})

    def _starts(self, policy: Checkpoint) -> dict[str, Checkpoint]:
        return {"policy": policy}

    def _learn(self, steps: Steps, step: int) -> dict[str, float]:
        return {"loss": self._descend("policy", self._loss(steps), step)}

    @abstractmethod
    def _predicted(self, steps: Steps) -> Tensor: ...

    @abstractmethod
    def _expected(self, steps: Steps) -> Tensor: ...

    def _loss(self, steps: Steps) -> Tensor:
        with torch.no_grad():
            expected = self._expected(steps)
        return functional.huber_loss(self._predicted(steps), expected)

    def _descend(self, name: str, loss: Tensor, step: int) -> float:
        loss.backward(inputs=list(self._networks[name].parameters()))
        self._optimizers[name].update(step, loss.new_ones(()))
        return loss.item()

    def _sample(self, step: int) -> Steps:
        seed = int(np.random.SeedSequence([self._config.seed, step]).generate_state(1, "u8")[0])
        drawn = self.data.sample_transitions(
            self._config.batch_size,
            normalize=False,
            hindsight=self._hindsight,
            max_horizon=self._acting.horizon,
            seed=seed,
        )
        now, actions, rewards, following, terminated, _, horizons = (
            torch.as_tensor(x, device=self._device) for x in drawn
        )
        states, next_states = (
            self._units.states(now, horizons),
            self._units.states(following, horizons - 1),
        )
        return Steps(
            states, self._units.actions(actions), rewards, next_states, terminated, horizons
        )

    def _unpublished(self) -> nn.Module:
        """The networks that the checkpoint does not hold."""
        others = {name: x for name, x in self._networks.items() if name != "policy"}
        return nn.ModuleDict(others | {f"target_{name}": x for name, x in self._targets.items()})


class ActorCritic(OffPolicy):
    """DDPG (Lillicrap et al., 2016): the policy climbs the `_worth` of the critic's outputs."""

    _n_critic_outputs = 1

    @abstractmethod
    def _worth(self, states: Tensor, outputs: Tensor) -> Tensor: ...

    def _starts(self, policy: Checkpoint) -> dict[str, Checkpoint]:
        spec = critic_spec(policy.spec(ModelSpec), self._n_critic_outputs)
        return {
            "policy": policy,
            "critic": new_feedforward(spec, ActingSpec(), self._config.seed + 1),
        }

    def _learn(self, steps: Steps, step: int) -> dict[str, float]:
        loss = self._descend("critic", self._loss(steps), step)
        unsquashed, outputs = judged(self._networks, steps.states)
        penalty = self._config.action_penalty * unsquashed.square().mean()
        policy_loss = penalty - self._worth(steps.states, outputs).mean()
        return {"loss": loss, "policy_loss": self._descend("policy", policy_loss, step)}

    def _predicted(self, steps: Steps) -> Tensor:
        return feedforward(self._networks["critic"], torch.cat([steps.states, steps.actions], -1))


def critic_spec(policy: ModelSpec, n_outputs: int) -> ModelSpec:
    n_inputs = policy.state_size + policy.n_actions
    return replace(policy, state_shape=(n_inputs,), n_actions=n_outputs, head="linear")


def judged(networks: Mapping[str, DecisionTransformer], states: Tensor) -> tuple[Tensor, Tensor]:
    """The policy's actions before tanh, and the critic's outputs for them."""
    unsquashed = feedforward(networks["policy"], states)
    return unsquashed, feedforward(networks["critic"], torch.cat([states, unsquashed.tanh()], -1))


class _Noisy:
    def __init__(
        self, policy: Policy, space: Any, config: OffPolicyConfig, rng: np.random.Generator
    ) -> None:
        self._policy, self._space, self._config, self._rng = policy, space, config, rng
        self._random = RandomAgent(space, policy.num_envs or 1, draw_seed(rng))

    def act(self, *seen: Any, **rows: Any) -> Array:
        actions, space, config = self._policy.act(*seen, **rows), self._space, self._config
        if actions.ndim > 1:
            noise = self._rng.normal(0, config.noise * (space.high - space.low) / 2, actions.shape)
            actions = (actions + noise).clip(space.low, space.high).astype(np.float32)
        replaced = self._rng.random(len(actions)) < config.random_actions
        actions[replaced] = self._random.act(*seen, **rows)[replaced]
        return actions
