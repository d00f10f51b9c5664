"""Datasets played by public policies: `python -m benchmarks.behavior NAME FOLDER OUT`.

FOLDER holds the policies' weights as `<environment>_<algorithm>.npz`. docs/results.md says whose
they are, and what the arrays mean.
"""

import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import typer
from torch.nn import functional

from fastdt import TrajectoryBuffer
from fastdt.cli import inspect
from fastdt.data.arrays import Array
from fastdt.data.summary import summarize_dataset
from fastdt.envs import collection, make_envs
from fastdt.envs.rollout import Agent

ENV_IDS = {
    "hopper": "Hopper-v4",
    "halfcheetah": "HalfCheetah-v4",
    "walker2d": "Walker2d-v4",
    "pong": "Pong-v5",
}
NUM_ENVS = 8
MEDIUM = {"hopper": "sac", "halfcheetah": "ppo", "walker2d": "sac"}
# With this much noise in its weights, the medium policy is about as good as a random one.
MOST_WEIGHT_NOISE = {"hopper": 0.25, "halfcheetah": 0.8, "walker2d": 0.15}
N_STAGES = 40
STOPPING_STEPS = 100, 1200  # An episode has 1,000 steps, so some are played to the end.

# all: every policy in the folder. medium: a partly trained one. replay: that one with less and less
# noise in its weights, like the stages of its training. spread: the expert, up to a random step.
Mix = Literal["all", "expert", "medium", "replay", "spread"]


class GaussianPolicy:
    """Two hidden layers, then either a squashed Gaussian (SAC, TQC) or a clipped one."""

    def __init__(self, file: Path, rng: np.random.Generator, weight_noise: float = 0) -> None:
        """`weight_noise` is a share of each matrix's standard deviation."""
        self._arrays, self._rng = dict(np.load(file)), rng
        for name in ("w0", "w1", "w_mean") if weight_noise else ():
            weight = self._arrays[name]
            weight += weight_noise * weight.std() * rng.standard_normal(weight.shape, np.float32)
        activations: dict[str, Callable[[Array], Array]] = {
            "relu": lambda x: np.maximum(x, 0),
            "tanh": np.tanh,
        }
        self._activation = activations[str(self._arrays["activation"])]

    def act(self, obs: Array, reward: Array, **_: Any) -> Array:
        a, x = self._arrays, obs.astype(np.float32)
        if "obs_mean" in a:
            x = ((x - a["obs_mean"]) / a["obs_std"]).clip(-a["obs_clip"], a["obs_clip"])
        for layer in "01":
            x = self._activation(x @ a[f"w{layer}"].T + a[f"b{layer}"])
        mean = x @ a["w_mean"].T + a["b_mean"]
        noise = self._rng.standard_normal(mean.shape, np.float32)
        if "log_std" in a:
            return (mean + noise * np.exp(a["log_std"])).clip(-1, 1)
        return np.tanh(mean + noise * np.exp((x @ a["w_log_std"].T + a["b_log_std"]).clip(-20, 2)))


class RecurrentAtariPolicy:
    """Four convolutions and a GRU, which see only the playing field of the newest frame."""

    def __init__(self, file: Path, rng: np.random.Generator) -> None:
        self._weights = {name: torch.tensor(array) for name, array in np.load(file).items()}
        self._rng = rng
        self._gru = torch.nn.GRUCell(800, 256)
        self._gru.load_state_dict(
            {name: self._weights[f"gru.{name}"] for name in self._gru.state_dict()}
        )
        self._memory = torch.zeros(NUM_ENVS, 256)

    @torch.no_grad()
    def act(self, obs: Array, reward: Array, *, first: Array, env_ids: Array) -> Array:
        x = torch.from_numpy(obs[:, -1:, 14:78]).float()
        x = x - x.amin((2, 3), keepdim=True)
        x = x / x.amax((2, 3), keepdim=True).clamp(min=1)
        x = functional.interpolate(x, (80, 80), mode="bilinear", antialias=True)
        for i in "1234":
            x = functional.elu(functional.conv2d(x, *self._layer(f"conv{i}"), stride=2, padding=1))
        self._memory[env_ids[first]] = 0
        self._memory[env_ids] = state = self._gru(x.flatten(1), self._memory[env_ids])
        logits = functional.linear(state, *self._layer("actor_linear")).numpy()
        return (logits + self._rng.gumbel(size=logits.shape)).argmax(1)

    def _layer(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]


class Stopping:
    """Plays as `policy` up to a random step of each episode, and then buckles its leg."""

    def __init__(self, policy: Agent, rng: np.random.Generator) -> None:
        self._policy, self._rng, self._steps_left = policy, rng, np.zeros(NUM_ENVS)

    def act(self, obs: Array, reward: Array, *, first: Array, env_ids: Array) -> Array:
        self._steps_left[env_ids[first]] = self._rng.integers(*STOPPING_STEPS, first.sum())
        self._steps_left[env_ids] -= 1
        actions = self._policy.act(obs, reward, first=first, env_ids=env_ids)
        return np.where(self._steps_left[env_ids, None] > 0, actions, -1)


def _agents(name: str, folder: Path, mix: Mix, rng: np.random.Generator) -> dict[str, Agent]:
    files = sorted(folder.glob(f"{name}_*.npz"))
    if name not in ENV_IDS or not files:
        raise typer.BadParameter(f"{folder} has no policy for {name}, or it is none of {ENV_IDS}")
    if mix == "all":
        kind = RecurrentAtariPolicy if name == "pong" else GaussianPolicy
        return {file.stem: kind(file, rng) for file in files}
    if mix in ("expert", "spread"):
        expert = GaussianPolicy(folder / f"{name}_cs285.npz", rng)
        return {mix: expert if mix == "expert" else Stopping(expert, rng)}
    file = folder / f"{name}_{MEDIUM[name]}.npz"
    if mix == "medium":
        return {file.stem: GaussianPolicy(file, rng)}
    noises = np.linspace(MOST_WEIGHT_NOISE[name], 0, N_STAGES)
    return {f"noise {noise:.2f}": GaussianPolicy(file, rng, noise) for noise in noises}


def generate(name: str, folder: Path, mix: Mix, steps: int, seed: int) -> TrajectoryBuffer:
    """Draws an equal share of the steps from each policy of the mix."""
    rng = np.random.default_rng(seed)
    agents = _agents(name, folder, mix, rng)
    # Evaluation takes small seeds, and must not meet the data's starting states.
    with closing(make_envs(ENV_IDS[name], NUM_ENVS, int(rng.integers(2**62)))) as envs:
        buffer = collection.buffer_for(envs, steps)
        for label, agent in agents.items():
            before = buffer.n_episodes
            for _ in collection.collect(agent, envs, buffer, None, steps // len(agents)):
                pass
            returns = buffer.episodes.returns[before:]
            error = returns.std(ddof=1) / np.sqrt(len(returns))
            summary = f"{returns.mean():,.1f} ± {error:.1f} in {len(returns)} episodes"
            print(f"{label}: {summary}", file=sys.stderr)
    return buffer


def main(
    name: str, folder: Path, out: Path, mix: Mix = "all", steps: int = 1_000_000, seed: int = 0
) -> None:
    buffer = generate(name, folder, mix, steps, seed)
    buffer.save(out, trim=True)
    inspect.print_dataset(summarize_dataset(buffer))


if __name__ == "__main__":
    typer.run(main)
