"""Upside-down reinforcement learning (Srivastava et al., 2019)."""

from dataclasses import replace

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.policy import Policy
from fastdt.spec import Head
from fastdt.training import channels, loop, specs
from fastdt.training.from_scratch import random_episodes
from fastdt.training.imitation import Imitation
from fastdt.training.launch import Setup
from fastdt.training.online_configs import UpsideDownConfig
from fastdt.training.reward_head import with_reward_head
from fastdt.training.rounds import Rounds


def prepare(setup: Setup[UpsideDownConfig]) -> tuple[loop.Learner, str]:
    config, (data, envs, n_steps) = setup.config, random_episodes(setup.config)
    start = setup.resumed("upside-down")
    if start is None:
        head: Head = "categorical" if data.layout.discrete else "gaussian"
        model, acting = specs.derive_specs(data, envs, replace(config, head=head))
        typical = specs.typical_size(data.episodes.lengths)
        model, acting = specs.with_horizon(model, acting, 1, config.horizon_scale or typical)
        start = specs.initialized(model, acting, config.seed)
        start = with_reward_head(channels.with_channel_units(start, data, config), data, config)
    data.relabel_returns(delayed_rewards=start.acting.delayed_rewards)
    return Rounds(UpsideDown(start, data, setup), config, setup.processes, n_steps), "upside-down"


class UpsideDown(Imitation):
    """Learns which action led to a return within a horizon, then commands a little more."""

    def __init__(
        self, start: Checkpoint, data: TrajectoryBuffer, setup: Setup[UpsideDownConfig]
    ) -> None:
        super().__init__(start, data, setup.config, setup.device, setup.processes)
        self._n_best = setup.config.command_episodes

    def checkpoint(self) -> Checkpoint:
        """Its default command is what the best episodes did."""
        lengths, returns = self._best_episodes()
        acting = replace(
            self._acting,
            target_return=returns.mean(),
            horizon=round(lengths.mean()),
            dataset_best_return=returns.max(),
        )
        return replace(super().checkpoint(), acting=acting)

    def behavior(self) -> Checkpoint:
        checkpoint = self.checkpoint()
        return replace(checkpoint, acting=replace(checkpoint.acting, sample=True))

    def explore(self, policy: Policy, rng: np.random.Generator) -> Policy:
        _, returns = self._best_episodes()
        policy.reset(returns.mean() + returns.std() * rng.random(policy.num_envs))
        return policy

    def _best_episodes(self) -> tuple[Array, Array]:
        lengths, returns, _ = self.data.episodes
        best = returns.argsort(kind="stable")[-self._n_best :]
        return lengths[best], returns[best]
