"""Stores episodes that never reach their goal, and samples them with goals that they did reach."""

import numpy as np

import fastdt
from fastdt.data import Hindsight

rng = np.random.default_rng(0)
buffer = fastdt.TrajectoryBuffer(capacity=10_000, seed=0)

# A point takes 20 random steps in the plane. Its goal is too far away, so every step costs 1.
for _ in range(100):
    actions = rng.uniform(-0.1, 0.1, size=(20, 2))
    positions = np.vstack([np.zeros(2), actions.cumsum(axis=0)])  # [21, 2], the final one included
    observations = {"achieved_goal": positions, "desired_goal": np.full((21, 2), 5.0)}
    buffer.add_episode(observations, actions, rewards=np.full(20, -1.0))

stored = buffer.sample_transitions(1000)
hindsight = Hindsight("future", probability=0.8, tolerance=0.05)
relabelled = buffer.sample_transitions(1000, hindsight=hindsight)
print(f"Steps at their goal, as stored: {np.sum(stored.rewards == 0)}")
print(f"Steps at their goal, relabelled: {np.sum(relabelled.rewards == 0)}")

# A Decision Transformer trains on windows. Their returns-to-go follow the new goals.
windows = buffer.sample(64, context=5, hindsight=hindsight)
print(f"Shape of the returns-to-go: {windows.returns_to_go.shape}")
