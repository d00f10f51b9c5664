"""What HER and TDM share: Q-learning on relabelled transitions, with target networks."""

import copy
from abc import abstractmethod
from collections.abc import Mapping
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
from fastdt.training.parts import channels, spaces, specs
from fastdt.training.parts.batches import ToModelUnits
from fastdt.training.parts.config import OffPolicyConfig, hindsight_of
from fastdt.training.parts.fused_model import fuse
from fastdt.training.parts.optimizer import Optimizer, learning_rate
from fastdt.training.run.learner import Setup, add_prefix, copy_into, split_prefix
from fastdt.training.run.rounds import OnlineLearner, draw_seed


class TransitionBatch(NamedTuple):
    """A batch of transitions, in model units."""

    states: Tensor  # [B, state size]
    actions: Tensor  # [B, n_actions], one-hot if discrete
    rewards: Tensor  # [B]
    next_states: Tensor
    terminated: Tensor  # [B]
    horizons: Tensor  # [B]


def new_feedforward(like: ModelSpec, acting: ActingSpec, seed: int) -> Checkpoint:
    """A residual MLP, as a Decision Transformer whose attention adds nothing. Any engine runs it.

    `like` gives the inputs, the outputs, the width and the depth.
    """
    spec = replace(
        like,
        context=1,
        return_token=False,
        n_timesteps=0,
        embed_norm=False,
        mlp_width=2 * like.width,
    )
    checkpoint = specs.initialized(spec, acting, seed)
    for name, weight in checkpoint.weights.items():
        if ".attention_out." in name:
            weight.fill(0)
    return checkpoint


def feedforward(model: DecisionTransformer, states: Tensor) -> Tensor:
    """[B, state size] -> [B, n_outputs]. Attention gets no gradient, and so stays zero."""
    x = model.embed_state(states[None])
    for block in model.blocks:
        x = x + block.mlp(block.mlp_norm(x))  # type: ignore[operator]
    return model.head(model.final_norm(x))[0]


class OffPolicy[Config: OffPolicyConfig](OnlineLearner):
    """Fits `_prediction` to `_td_target`. Only the network "policy" goes into the checkpoint."""

    def __init__(self, data: TrajectoryBuffer, envs: Envs, setup: Setup[Config]) -> None:
        self.data, self._space, self._device = data, envs.action_space, setup.device
        config = self._config = setup.config
        if (start := setup.resumed()) is None:
            start = new_feedforward(*self._policy_specs(envs), config.seed)
            start = channels.with_channel_units(start, data, config)
        self._acting, self._hindsight = start.acting, hindsight_of(config)
        self._units = ToModelUnits(start.model, start.acting, setup.device)
        self._networks = {
            name: fuse(DecisionTransformer.from_checkpoint(checkpoint)).to(setup.device)
            for name, checkpoint in self._first_weights(start).items()
        }
        self._targets = {
            name: copy.deepcopy(x).requires_grad_(False) for name, x in self._networks.items()
        }
        self._optimizers = {name: Optimizer(x, config) for name, x in self._networks.items()}
        self._weights = list[Tensor](nn.ModuleDict(self._networks).parameters())
        self._target_weights = list[Tensor](nn.ModuleDict(self._targets).parameters())

    def update(self, step: int) -> dict[str, float]:
        metrics = self._learn(self._sample(step), step)
        with torch.no_grad():
            torch._foreach_lerp_(self._target_weights, self._weights, self._config.target_rate)
        return metrics | {"learning_rate": learning_rate(self._config, step)}

    @torch.no_grad()
    def probe(self, step: int) -> float:
        return float(self._loss(self._sample(step)))

    def checkpoint(self) -> Checkpoint:
        policy = self._networks["policy"]
        return Checkpoint(policy.spec, self._acting, policy.unchecked_weights())

    behavior = checkpoint  # It explores by `_NoisyAgent`, and not by sampling.

    def explore(self, policy: Policy, rng: np.random.Generator) -> Agent:
        return _NoisyAgent(policy, self._space, self._config, rng)

    def tensors(self) -> dict[str, Tensor]:
        tensors = self._other_weights()
        for name, optimizer in self._optimizers.items():
            tensors |= add_prefix(optimizer.tensors(), f"{name}/")
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        copy_into(self._other_weights(), tensors)
        for name, optimizer in self._optimizers.items():
            optimizer.restore(split_prefix(tensors, f"{name}/")[0])

    def _policy_specs(self, envs: Envs) -> tuple[ModelSpec, ActingSpec]:
        model, acting = specs.derive_specs(self.data, envs, self._config, behavior_cloning=True)
        return model, replace(acting, dataset_best_return=None)

    def _first_weights(self, policy: Checkpoint) -> dict[str, Checkpoint]:
        return {"policy": policy}

    def _learn(self, batch: TransitionBatch, step: int) -> dict[str, float]:
        return {"loss": self._minimize("policy", self._loss(batch), step)}

    @abstractmethod
    def _prediction(self, batch: TransitionBatch) -> Tensor: ...

    @abstractmethod
    def _td_target(self, batch: TransitionBatch) -> Tensor: ...

    def _loss(self, batch: TransitionBatch) -> Tensor:
        with torch.no_grad():
            target = self._td_target(batch)
        return functional.huber_loss(self._prediction(batch), target)

    def _minimize(self, name: str, loss: Tensor, step: int) -> float:
        loss.backward(inputs=list(self._networks[name].parameters()))
        self._optimizers[name].update(step)
        return loss.item()

    def _sample(self, step: int) -> TransitionBatch:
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
        states = self._units.states(now, horizons)
        actions = self._units.actions(actions, horizons.shape)
        next_states = self._units.states(following, horizons - 1)
        return TransitionBatch(states, actions, rewards, next_states, terminated, horizons)

    def _other_weights(self) -> dict[str, Tensor]:
        """The weights of the networks that the checkpoint does not hold."""
        others = {name: x for name, x in self._networks.items() if name != "policy"}
        return nn.ModuleDict(others | add_prefix(self._targets, "target_")).state_dict()


class ActorCritic[Config: OffPolicyConfig](OffPolicy[Config]):
    """DDPG (Lillicrap et al., 2016): the policy maximises the critic's Q-values."""

    _n_critic_outputs = 1

    @abstractmethod
    def _q_values(self, states: Tensor, outputs: Tensor) -> Tensor:
        """Turns the critic's outputs into Q-values."""

    def _first_weights(self, policy: Checkpoint) -> dict[str, Checkpoint]:
        spec = critic_spec(policy.spec(ModelSpec), self._n_critic_outputs)
        return {
            "policy": policy,
            "critic": new_feedforward(spec, ActingSpec(), self._config.seed + 1),
        }

    def _learn(self, batch: TransitionBatch, step: int) -> dict[str, float]:
        loss = self._minimize("critic", self._loss(batch), step)
        unsquashed, outputs = run_actor_critic(self._networks, batch.states)
        penalty = self._config.action_penalty * unsquashed.square().mean()
        policy_loss = penalty - self._q_values(batch.states, outputs).mean()
        return {"loss": loss, "policy_loss": self._minimize("policy", policy_loss, step)}

    def _prediction(self, batch: TransitionBatch) -> Tensor:
        return feedforward(self._networks["critic"], torch.cat([batch.states, batch.actions], -1))


def critic_spec(policy: ModelSpec, n_outputs: int) -> ModelSpec:
    return replace(
        spaces.with_more_values(policy, policy.n_actions), n_actions=n_outputs, head="linear"
    )


def run_actor_critic(
    networks: Mapping[str, DecisionTransformer], states: Tensor
) -> tuple[Tensor, Tensor]:
    """The policy's actions before tanh, and the critic's outputs for them."""
    unsquashed = feedforward(networks["policy"], states)
    return unsquashed, feedforward(networks["critic"], torch.cat([states, unsquashed.tanh()], -1))


class _NoisyAgent:
    def __init__(
        self, policy: Policy, space: Any, config: OffPolicyConfig, rng: np.random.Generator
    ) -> None:
        self._policy, self._space, self._config, self._rng = policy, space, config, rng
        self._random = RandomAgent(space, policy.num_envs or 1, draw_seed(rng))

    def act(self, *args: Any, **keywords: Any) -> Array:
        actions, space, config = self._policy.act(*args, **keywords), self._space, self._config
        if actions.dtype.kind == "f":
            noise = self._rng.normal(0, config.noise * (space.high - space.low) / 2, actions.shape)
            actions = (actions + noise).clip(space.low, space.high).astype(np.float32)
        replaced = self._rng.random(len(actions)) < config.random_actions
        actions[replaced] = self._random.act(*args, **keywords)[replaced]
        return actions
