"""Hindsight experience replay (Andrychowicz et al., 2017), on DQN or DDPG."""

from dataclasses import dataclass
from typing import Annotated as Setting

import torch
from torch import Tensor

from fastdt.training.parts import goals
from fastdt.training.parts.config import BELOW_ONE, GoalConfig, OffPolicyConfig
from fastdt.training.parts.off_policy import (
    ActorCritic,
    OffPolicy,
    TransitionBatch,
    feedforward,
    run_actor_critic,
)
from fastdt.training.run.learner import Learner, Setup
from fastdt.training.run.rounds import Rounds, random_episodes


@dataclass(frozen=True)
class HERConfig(OffPolicyConfig, GoalConfig):
    discount: Setting[float, "The discount of future rewards, gamma.", BELOW_ONE] = 0.95


def prepare(setup: Setup[HERConfig]) -> Learner:
    data, envs, env_steps = random_episodes(setup.config)
    goals.check_rule_fits(data, setup.config)
    return Rounds((DQN if data.layout.discrete else DDPG)(data, envs, setup), setup, env_steps)


class DQN(OffPolicy[HERConfig]):
    """Double DQN. The policy's logits are the values, so its greedy action is the best one.

    An action of several discrete values is worth the sum of its choices' values.
    """

    def _prediction(self, batch: TransitionBatch) -> Tensor:
        return (feedforward(self._networks["policy"], batch.states) * batch.actions).sum(-1)

    def _td_target(self, batch: TransitionBatch) -> Tensor:
        choices, following = self._units.choices, batch.next_states
        best = choices.one_hot(choices.best(feedforward(self._networks["policy"], following)))
        values = (feedforward(self._targets["policy"], following) * best).sum(-1)
        return bellman_target(batch, values, self._config)


class DDPG(ActorCritic[HERConfig]):
    def _td_target(self, batch: TransitionBatch) -> Tensor:
        _, values = run_actor_critic(self._targets, batch.next_states)
        return bellman_target(batch, values[:, 0], self._config)[:, None]

    def _q_values(self, states: Tensor, outputs: Tensor) -> Tensor:
        return outputs


def bellman_target(batch: TransitionBatch, next_values: Tensor, config: HERConfig) -> Tensor:
    """It bootstraps after a time-out, and is clipped to the returns that the rewards allow."""
    most = 1 / (1 - config.discount)
    bounds = {"sparse": (-most, 0), "success": (0, most), "dense": (-torch.inf, 0)}
    low, high = bounds[config.goal_reward]
    return (batch.rewards + config.discount * next_values * ~batch.terminated).clamp(low, high)
