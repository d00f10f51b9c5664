"""What the tasks share."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from typing import Any

import fastdt
from fastdt.checkpoint import Checkpoint
from fastdt.envs import collection, make_envs
from fastdt.envs.agents import load_agent
from fastdt.envs.rollout import Agent
from fastdt.interop import load_checkpoint
from fastdt.training.run.loop import Result

NUM_ENVS = 50


def collect(
    agent: Agent | None, env: str, episodes: int, seed: int, **options: Any
) -> fastdt.TrajectoryBuffer:
    """Without an agent, the actions are uniformly random."""
    with closing(make_envs(env, NUM_ENVS, seed, **options)) as envs:
        buffer = collection.buffer_for(envs, None)
        agent = agent or load_agent("random", envs, seed)
        for _ in collection.collect(agent, envs, buffer, episodes, None):
            pass
    return buffer


def learned(method: Callable[..., Result], *inputs: Any, **settings: Any) -> Checkpoint:
    """Runs a training method, and gives its final checkpoint rather than its best."""
    with tempfile.TemporaryDirectory() as folder:
        return load_checkpoint(method(*inputs, folder, **settings).checkpoint)


def trained(data: fastdt.TrajectoryBuffer, **settings: Any) -> Checkpoint:
    return learned(fastdt.train, data, eval_episodes=0, validation=0, **settings)
