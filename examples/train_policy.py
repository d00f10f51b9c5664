"""Trains a small policy for CartPole from recorded episodes, and evaluates it.

It needs `pip install 'fastdt[envs,train]'`, and writes runs/cartpole, which must not hold a run.
The command `fastdt train DATASET --out FOLDER` takes the same settings as flags.
"""

import envpool
import numpy as np

import fastdt
from fastdt.envs import evaluate

# Record a simple controller. Each environment has its own share of random actions, so the data
# holds both good and bad episodes.
rng = np.random.default_rng(0)
noise = np.linspace(0, 1, 16)
envs = envpool.make_gymnasium("CartPole-v0", num_envs=16, seed=0)
buffer = fastdt.TrajectoryBuffer(capacity=100_000)
obs, _ = envs.reset()
buffer.start_episodes(obs)
for _ in range(1000):
    towards_the_fall = obs[:, 2] + obs[:, 3] > 0
    actions = np.where(rng.random(16) < noise, rng.integers(2, size=16), towards_the_fall)
    obs, rewards, terminated, truncated, _ = envs.step(actions)
    buffer.add_steps(obs, actions, rewards, terminated, truncated, autoreset="next_step")

fastdt.train(buffer, "runs/cartpole", steps=300, width=32, n_layers=1, context=2)

policy = fastdt.Policy.load("runs/cartpole", num_envs=16)
policy.reset(target_return=200)
result = evaluate(policy, "CartPole-v0", episodes=16, seed=0)
data_return = buffer.episodes.returns.mean()
print(f"Mean return: {data_return:.0f} in the data, and {result.mean_return:.0f} for the policy")
