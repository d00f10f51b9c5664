"""Plays four Hoppers at once, each towards its own target. Needs `pip install 'fastdt[envs]'`."""

from importlib.resources import files

import envpool
import numpy as np

import fastdt

targets = [800, 1600, 2400, 3200]
hopper = str(files("fastdt") / "bundled" / "hopper.safetensors")
policy = fastdt.Policy.load(hopper, num_envs=len(targets))
policy.reset(target_return=targets)

envs = envpool.make_gymnasium("Hopper-v4", num_envs=len(targets), seed=0)
obs, info = envs.reset()
rewards, returns = np.zeros(len(targets)), np.zeros(len(targets))
finished = np.zeros(len(targets), dtype=bool)
while not finished.all():
    # EnvPool resets an environment whose episode has ended, and `first` tells the policy so.
    actions = policy.act(obs, rewards, first=info["elapsed_step"] == 0)
    obs, rewards, terminated, truncated, info = envs.step(actions)
    returns += np.where(finished, 0, rewards)  # Only each environment's first episode counts.
    finished |= terminated | truncated

for target, achieved in zip(targets, returns, strict=True):
    print(f"Asked for {target}, got {achieved:.0f}")
