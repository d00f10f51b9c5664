"""Learning online: rounds of episodes on the fast engine, each followed by updates."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from fastdt._buffer import MAX_STEPS
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer, record
from fastdt.data.arrays import Array
from fastdt.engines import Precision
from fastdt.envs import Envs, make_envs, rollout
from fastdt.envs.rollout import Agent, RandomAgent
from fastdt.policy import Policy
from fastdt.spec import UNBOUNDED
from fastdt.spec.spaces import action_space_of, spaces_of
from fastdt.training.parts import data_range
from fastdt.training.parts.config import ReplayConfig, RoundsConfig, ScratchConfig, hindsight_of
from fastdt.training.parts.goals import check_has_goals
from fastdt.training.run.learner import Learner, Setup

_MOST_ENVS = 64
_THREADS_FOR_ONE_ENV = 4  # They share each matrix product.
_ROUND_SEEDS, _RANDOM_EPISODE_SEEDS = 1, 2  # They keep the run's random streams apart.
_DEFAULT_BUFFER_EPISODES = 1000
_BUFFER, _PROGRESS = "rounds.buffer", "rounds.played"


class OnlineLearner(Learner, Protocol):
    """A learner whose data grows."""

    data: TrajectoryBuffer

    def behavior(self) -> Checkpoint:
        """The behaviour policy, which plays the next round. By default it samples its actions."""
        checkpoint = self.checkpoint()
        return replace(checkpoint, acting=replace(checkpoint.acting, sample=True))

    def explore(self, policy: Policy, rng: np.random.Generator) -> Agent:
        """Readies that policy for a round, by setting its targets or wrapping it in noise."""


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))


@contextmanager
def open_envs(config: RoundsConfig, episodes: int, rng: np.random.Generator) -> Iterator[Envs]:
    """Every round gets new ones, since a simulator's random state cannot be saved."""
    assert config.env
    num_envs, seed = min(episodes, _MOST_ENVS), draw_seed(rng)
    with (
        redirect_stdout(sys.stderr),  # Environments may print.
        closing(make_envs(config.env, num_envs, seed, **config.env_options)) as envs,
    ):
        yield envs


def playing_policy(behavior: Checkpoint, num_envs: int, precision: Precision, seed: int) -> Policy:
    """It uses the run's threads, one of which rebuilds the windows while the simulator steps.

    The engine's sums have one order whoever computes them, so timing cannot change an action.
    """
    threads = min(torch.get_num_threads(), max(num_envs, _THREADS_FOR_ONE_ENV))
    return Policy(
        behavior,
        num_envs=num_envs,
        threads=threads,
        precision=precision,
        background=threads > 1,
        seed=seed,
    )


def play(agent: Agent, envs: Envs, episodes: int, data: TrajectoryBuffer) -> Array:
    """Adds whole episodes to `data`. Gives the steps taken and the rewards earned, in all."""
    n_steps, earned = 0, 0.0
    for step in record(rollout(agent, envs, episodes), data):
        n_steps += len(step.rewards)
        earned += float(step.rewards.sum())
    return np.array([n_steps, earned])


def stored_buffer(tensors: Mapping[str, Tensor]) -> TrajectoryBuffer:
    """Reads the buffer that `Rounds.tensors` stored."""
    with tempfile.TemporaryDirectory() as folder:
        tensors[_BUFFER].numpy().tofile(file := Path(folder, _BUFFER))
        return TrajectoryBuffer.load(file, memory_map=False)


class Rounds(Learner):
    """Wraps a learner, and plays a round of episodes before every `updates_per_round` updates."""

    def __init__(self, learner: OnlineLearner, setup: Setup[Any], env_steps: int = 0) -> None:
        if setup.processes.count > 1:
            raise ValueError("learning online takes one process: start it without torchrun")
        self._learner = learner
        self._config: RoundsConfig = setup.config
        self._env_steps, self._explored_return = env_steps, np.nan
        self._policy: Policy | None = None
        policy = setup.saved.checkpoint if setup.saved else learner.checkpoint()
        self._observed = policy.acting.observation_spaces(policy.model)
        # Of every step that the buffer has held. [2, channels], or None for images.
        self._data_range = data_range.stored(policy) if setup.saved else self._survey()

    def update(self, step: int) -> dict[str, float]:
        if self._config.episodes_per_round and step % self._config.updates_per_round == 0:
            self.play_round(step)
        return self._learner.update(step)

    def play_round(self, step: int) -> None:
        config, learner, episodes = self._config, self._learner, self._config.episodes_per_round
        rng = np.random.default_rng([config.seed, step, _ROUND_SEEDS])
        ranked = config if isinstance(config, ReplayConfig) and config.keep == "best" else None
        if ranked:  # The buffer grows, so that no episode leaves before it has been ranked.
            learner.data = learner.data.best(
                max_episodes=ranked.buffer_episodes + episodes,
                capacity=min(2 * config.buffer_steps, MAX_STEPS),
            )
        with open_envs(config, episodes, rng) as envs:
            agent = learner.explore(self._refreshed(envs.num_envs, draw_seed(rng)), rng)
            n_steps, earned = play(agent, envs, episodes, learner.data)
        if self._data_range is not None:
            self._data_range = data_range.widened(
                self._data_range, learner.data, episodes, self._observed, config
            )
        if ranked:
            learner.data = learner.data.best(
                max_episodes=ranked.buffer_episodes, capacity=config.buffer_steps
            )
        self._env_steps += int(n_steps)
        self._explored_return = earned / episodes

    def progress(self) -> dict[str, float]:
        counters = {"env_steps": self._env_steps, "explored_return": float(self._explored_return)}
        return {name: value for name, value in counters.items() if not np.isnan(value)}

    def probe(self, step: int) -> float:
        return self._learner.probe(step)

    def checkpoint(self) -> Checkpoint:
        return data_range.storing(self._learner.checkpoint(), self._data_range)

    def tensors(self) -> dict[str, Tensor]:
        """The buffer's file is among them, so that one atomic write saves everything."""
        with tempfile.TemporaryDirectory() as folder:
            self._learner.data.save(file := Path(folder, _BUFFER))
            stored = torch.from_numpy(np.fromfile(file, np.uint8))
        counters = torch.tensor([self._env_steps, self._explored_return], dtype=torch.float64)
        return self._learner.tensors() | {_BUFFER: stored, _PROGRESS: counters}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        others = dict(tensors)
        if not others.keys() >= {_BUFFER, _PROGRESS}:
            raise ValueError("the run is another method's: it holds no buffer")
        self._learner.data = stored_buffer(others)
        del others[_BUFFER]
        env_steps, self._explored_return = others.pop(_PROGRESS).tolist()
        self._env_steps = int(env_steps)
        self._learner.restore(others)
        if self._data_range is None:  # Format versions before 4 stored none.
            self._data_range = self._survey()

    def _survey(self) -> Array | None:
        return data_range.surveyed(self._learner.checkpoint(), self._learner.data, self._config)

    def _refreshed(self, num_envs: int, seed: int) -> Policy:
        behavior = data_range.unchecked(self._learner.behavior())
        if self._policy is None:
            self._policy = playing_policy(behavior, num_envs, self._config.acting_precision, seed)
        else:
            self._policy.refresh(behavior, seed=seed)
        return self._policy


def random_episodes(
    config: ScratchConfig, check: Callable[[Envs], None] = lambda _: None
) -> tuple[TrajectoryBuffer, Envs, int]:
    """Plays the random episodes from which a method with no data takes its shapes and units.

    It returns their buffer, the closed environments and the number of steps taken.
    `check` may refuse the environments, before any step.
    """
    rng = np.random.default_rng([config.seed, 0, _RANDOM_EPISODE_SEEDS])
    with open_envs(config, config.random_episodes, rng) as envs:
        if not (observed := spaces_of(envs.observation_space)):
            raise ValueError(f"observations must hold numbers, but are {envs.observation_space}")
        if hindsight_of(config):
            check_has_goals(observed, config.env_name)
        _check_actions(envs)
        check(envs)
        data = TrajectoryBuffer(
            config.buffer_steps,
            max_episodes=config.given().get("buffer_episodes", _DEFAULT_BUFFER_EPISODES),
            observation_space=observed,
            action_space=envs.action_space,
        )
        agent = RandomAgent(envs.action_space, envs.num_envs, draw_seed(rng))
        n_steps, _ = play(agent, envs, config.random_episodes, data)
    return data, envs, int(n_steps)


def _check_actions(envs: Envs) -> None:
    space, is_discrete = envs.action_space, action_space_of(envs.action_space).all_choices
    if not is_discrete and np.abs([cast(Box, space).low, cast(Box, space).high]).max() >= UNBOUNDED:
        raise ValueError(f"continuous actions must be bounded, to be explored, but are {space}")
