"""Key-to-Door from random episodes, beside cloning all of them, cloning the successes, and CQL."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import in_subprocess
from benchmarks.learning.common import NUM_ENVS, collect, trained
from benchmarks.peers import d3rlpy
from fastdt import Policy, TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.envs.rollout import Agent

ENV = "fastdt/KeyToDoor-v0"
N_EPISODES, N_TESTS = 10_000, 1000
RECIPE: dict[str, Any] = {
    "env": ENV,
    "width": 32,
    "n_layers": 1,
    "context": 25,  # the whole episode
    "return_scale": 1,
    "batch_size": 256,
    "optimizer": "muon",
    "learning_rate": 1e-2,
    "dropout": 0,
}
STEPS, CLONING_STEPS, CQL_STEPS = 1500, 300, 10_000


def run(seed: int) -> dict[str, float | None]:
    data_seed, test_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
    data = collect(None, ENV, N_EPISODES, data_seed)
    lengths, returns, _ = data.episodes

    def success(agent: Agent) -> float:
        return float(collect(agent, ENV, N_TESTS, test_seed).episodes.returns.mean())

    def policy(**settings: Any) -> Policy:
        return Policy(trained(data, seed=seed, **RECIPE | settings), num_envs=NUM_ENVS, seed=seed)

    cloning = {"behavior_cloning": True, "steps": CLONING_STEPS}
    cql = _cql(data, seed) if d3rlpy.PYTHON else None
    return {
        "score": success(policy(steps=STEPS)),
        "control": success(policy(**cloning)),
        "percent_bc": success(policy(best_fraction=lengths @ returns / lengths.sum(), **cloning)),
        "cql": cql and success(cql),
        "random": float(returns.mean()),
    }


class _Exported:
    def __init__(self, file: Path) -> None:
        self._module = torch.export.load(file).module()

    def act(self, obs: Array, *_: Any, **__: Any) -> Array:
        return self._module(torch.from_numpy(obs)).numpy()


def _cql(data: TrajectoryBuffer, seed: int) -> Agent:
    episodes = [data.episode(i) for i in range(data.n_episodes)]
    with tempfile.TemporaryDirectory() as name:
        arrays, policy = Path(name, "data.npz"), Path(name, "policy.pt2")
        np.savez(
            arrays,
            observations=np.concatenate([episode.observations[:-1] for episode in episodes]),
            actions=np.concatenate([episode.actions for episode in episodes]),
            rewards=np.concatenate([episode.rewards for episode in episodes]),
            terminals=np.isin(np.arange(data.n_steps), data.episodes.lengths.cumsum() - 1),
        )
        in_subprocess(d3rlpy.PYTHON, d3rlpy.train_cql, str(arrays), str(policy), CQL_STEPS, seed)
        return _Exported(policy)
