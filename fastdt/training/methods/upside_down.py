"""Upside-down reinforcement learning (Srivastava et al., 2019)."""

from dataclasses import dataclass, replace
from typing import Annotated as Setting
from typing import Literal

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data.arrays import Array
from fastdt.policy import Policy
from fastdt.training.methods.decision_transformer import Imitation
from fastdt.training.parts import channels, specs
from fastdt.training.parts.config import (
    POSITIVE,
    BlockConfig,
    ImitationConfig,
    ReplayConfig,
    ScratchConfig,
    SizeConfig,
)
from fastdt.training.parts.reward_head import with_reward_head
from fastdt.training.run.learner import Learner, Setup
from fastdt.training.run.rounds import OnlineLearner, Rounds, random_episodes


@dataclass(frozen=True)
class UpsideDownConfig(ScratchConfig, ReplayConfig, ImitationConfig, BlockConfig, SizeConfig):
    command_episodes: Setting[int, "How many of the best episodes set the command.", POSITIVE] = 32
    horizon_scale: Setting[float | None, "A divisor; by default, a typical length.", POSITIVE] = (
        None
    )
    architecture: Setting[Literal["gym", "atari"] | None, "The DT paper's two embeddings."] = None
    width: Setting[int, "The size of a token's vector."] = 32
    n_layers: Setting[int, "Transformer blocks."] = 1
    context: Setting[int, "Steps that an action can see."] = 1
    n_timesteps: Setting[int, "Timestep embeddings."] = 0
    episodes_per_round: int = 32
    updates_per_round: int = 50
    buffer_episodes: int = 700
    keep: Literal["newest", "best"] = "best"
    batch_size: int = 256
    weighting: Literal["length", "uniform"] = "uniform"
    learning_rate: float = 5e-3
    weight_decay: float = 0.01
    dropout: float = 0


def prepare(setup: Setup[UpsideDownConfig]) -> Learner:
    config, (data, envs, n_steps) = setup.config, random_episodes(setup.config)
    if (start := setup.resumed()) is None:
        head = "categorical" if data.layout.discrete else "gaussian"
        model, acting = specs.derive_specs(data, envs, config, head=head)
        typical = specs.typical_size(data.episodes.lengths)
        model, acting = specs.with_horizon(model, acting, 1, config.horizon_scale or typical)
        start = specs.initialized(model, acting, config.seed)
        start = with_reward_head(channels.with_channel_units(start, data, config), data, config)
    data.relabel_returns(delayed_rewards=start.acting.delayed_rewards)
    return Rounds(UpsideDown(start, data, config, setup.device, setup.processes), setup, n_steps)


class UpsideDown(Imitation[UpsideDownConfig], OnlineLearner):
    """Learns which action led to a return within a horizon, and explores at higher returns."""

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

    def explore(self, policy: Policy, rng: np.random.Generator) -> Policy:
        _, returns = self._best_episodes()
        policy.reset(returns.mean() + returns.std() * rng.random(policy.num_envs))
        return policy

    def _best_episodes(self) -> tuple[Array, Array]:
        lengths, returns, _ = self.data.episodes
        best = returns.argsort(kind="stable")[-self._config.command_episodes :]
        return lengths[best], returns[best]
