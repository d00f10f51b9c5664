"""Two methods with three seeds each, in your own environment. Needs `fastdt[train]`."""

from typing import Any

import gymnasium
import numpy as np

import fastdt


class Slider(gymnasium.Env):
    """Push a slider to the middle of its rail. Each of 20 steps costs its distance from there."""

    observation_space, action_space = gymnasium.spaces.Box(-5, 5), gymnasium.spaces.Box(-1, 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(-1, 1, 1), 0
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple:
        self.position, self.steps = self.position + 0.2 * action, self.steps + 1
        return self.position, -abs(self.position[0]), False, self.steps == 20, {}


# Record noisy controllers, of which some push the wrong way.
env, data, rng = Slider(), fastdt.TrajectoryBuffer(20_000), np.random.default_rng(0)
for episode, gain in enumerate(rng.uniform(-1, 2, 500)):
    observations, actions, rewards = [env.reset(seed=episode)[0]], [], []
    for _ in range(20):
        actions.append(rng.normal(-gain * observations[-1], 0.2).clip(-1, 1))
        obs, reward, *_ = env.step(actions[-1])
        observations.append(obs)
        rewards.append(reward)
    data.add_episode(observations, actions, rewards)

runs = []
settings = {"width": 32, "n_layers": 1, "context": 1, "batch_size": 256, "steps": 200}
for name, method in (("dt", {}), ("cloning", {"behavior_cloning": True})):
    for seed in range(3):
        runs.append(f"runs/{name}-{seed}")
        fastdt.train(data, runs[-1], env=Slider, seed=seed, overwrite=True, **settings, **method)

# Runs that differ only in their seed make a group.
comparison = fastdt.compare(runs, Slider, episodes=100, seed=1000)
print(comparison)
comparison.plot("comparison.png")
