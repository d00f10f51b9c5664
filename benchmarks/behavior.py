"""Datasets played by public policies: `python -m benchmarks.behavior NAME FOLDER OUT`.

FOLDER holds the policies' weights as `<environment>_<algorithm>.npz`. docs/results.md says whose
they are, and what the arrays mean.
"""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from torch.nn import functional

from fastdt.cli import inspect
from fastdt.data.arrays import Array
from fastdt.data.summary import summarize_dataset
from fastdt.envs import collection, make_envs

ENV_IDS = {
    "hopper": "Hopper-v4",
    "halfcheetah": "HalfCheetah-v4",
    "walker2d": "Walker2d-v4",
    "pong": "Pong-v5",
}
NUM_ENVS = 8


class GaussianPolicy:
    """Two hidden layers, then either a squashed Gaussian (SAC, TQC) or a clipped one."""

    def __init__(self, file: Path, rng: np.random.Generator) -> None:
        self._arrays, self._rng = dict(np.load(file)), rng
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


def main(name: str, folder: Path, out: Path, steps: int = 1_000_000, seed: int = 0) -> None:
    """Draws an equal share of the steps from each of the environment's policies."""
    files = sorted(folder.glob(f"{name}_*.npz"))
    if name not in ENV_IDS or not files:
        raise typer.BadParameter(f"{folder} has no policy for {name}, or it is none of {ENV_IDS}")
    kind = RecurrentAtariPolicy if name == "pong" else GaussianPolicy
    rng = np.random.default_rng(seed)
    # Evaluation takes small seeds, and must not meet the data's starting states.
    with closing(make_envs(ENV_IDS[name], NUM_ENVS, int(rng.integers(2**62)))) as envs:
        buffer = collection.buffer_for(envs, steps)
        for file in files:
            before = buffer.n_episodes
            for _ in collection.collect(kind(file, rng), envs, buffer, None, steps // len(files)):
                pass
            returns = buffer.episodes.returns[before:]
            error = returns.std(ddof=1) / np.sqrt(len(returns))
            print(f"{file.stem}: {returns.mean():,.1f} ± {error:.1f} in {len(returns)} episodes")
    buffer.save(out, trim=True)
    inspect.print_dataset(summarize_dataset(buffer))


if __name__ == "__main__":
    typer.run(main)
