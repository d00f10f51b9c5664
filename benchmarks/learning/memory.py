"""What the benchmarks of memory share: a cue, 30 forced steps, and one turn that must match it."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.learning.common import NUM_ENVS, collect
from fastdt import Policy, learn
from fastdt.checkpoint import Checkpoint
from fastdt.envs.rollout import Agent
from fastdt.interop import load_checkpoint
from fastdt.training.run.folder import METRICS

ENV, LENGTH, N_TESTS = "fastdt/Corridor-v0", 30, 1000
RECIPE: dict[str, Any] = {
    "env": ENV,
    "steps": 800,
    "eval_episodes": 0,
    "log_every": 8,  # each round
    "width": 32,
    "n_layers": 2,
    "context": 64,
    "learning_rate": 2e-3,  # at 5e-3, a solved task is now and then lost again
    "gae_lambda": 0.5,  # the final reward then adds little variance to earlier steps
}


class Run(NamedTuple):
    checkpoint: Checkpoint  # the last update's
    metrics: list[dict[str, float]]
    seed: int

    def policy(self) -> Policy:
        return Policy(self.checkpoint, num_envs=NUM_ENVS, seed=self.seed)

    def success(self, agent: Agent | None = None) -> float:
        """The share of new episodes that end with a reward."""
        env, options = self.checkpoint.acting.env_id, self.checkpoint.acting.env_options
        assert env
        played = collect(agent or self.policy(), env, N_TESTS, self.seed, **options)
        return (played.episodes.returns > 0).mean()

    def curve(self, name: str) -> dict[int, float]:
        return {int(line["step"]): line[name] for line in self.metrics}

    def steps_to_learn(self) -> float | None:
        """The environment steps taken by the end of the first round with a mean return of 0.9."""
        return next((x["env_steps"] for x in self.metrics if x["explored_return"] >= 0.9), None)


def ppo(seed: int, **settings: Any) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        learn("ppo", folder, seed=seed, **settings)
        lines = Path(folder, METRICS).read_text().splitlines()
        return Run(load_checkpoint(folder), [json.loads(line) for line in lines], seed)


def in_corridor(seed: int, distractors: int = 0, **settings: Any) -> Run:
    options = {"length": LENGTH, "distractors": distractors}
    return ppo(seed, env_options=options, **RECIPE | settings)
