"""Other libraries' samplers, filled with the same data and set up for speed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.workloads import BATCH, CONTEXT

Sampler = Callable[[], Any]


def torchrl_slices(arrays: dict[str, Any]) -> dict[str, Sampler]:
    """With episode boundaries cached, and returns-to-go and normalisation done beforehand."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    steps = len(arrays["rewards"])
    columns = {name: arrays[name] for name in ("observations", "actions", "rewards")}
    columns |= {"returns_to_go": arrays["rewards"], "done": arrays["timeouts"][:, None]}
    data = TensorDict({name: torch.from_numpy(array) for name, array in columns.items()}, [steps])
    samplers = {}
    for name, truncated_key in (("", ("next", "truncated")), (", no flags", None)):
        sampler = SliceSampler(
            slice_len=CONTEXT, end_key="done", cache_values=True, truncated_key=truncated_key
        )
        buffer = ReplayBuffer(
            storage=LazyTensorStorage(steps), sampler=sampler, batch_size=BATCH * CONTEXT
        )
        buffer.extend(data)
        assert buffer.sample()["observations"].shape == (BATCH * CONTEXT, 17)
        samplers[f"TorchRL SliceSampler{name}"] = buffer.sample
    return samplers


def numpy_gather(arrays: dict[str, Any]) -> Sampler:
    """A lower bound for NumPy: it only gathers rows, and ignores episodes and masks."""
    rng, offsets = np.random.default_rng(0), np.arange(CONTEXT)
    columns = [arrays[name] for name in ("observations", "actions", "rewards", "rewards")]

    def sample() -> list[Any]:
        rows = rng.integers(len(columns[0]) - CONTEXT, size=(BATCH, 1)) + offsets
        return [column.take(rows, axis=0) for column in columns]

    return sample


def goal_reward(achieved: Any, desired: Any, _info: Any = None) -> Any:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def stable_baselines_her(observations: dict[str, Any], actions: Any, batch_size: int) -> Sampler:
    """`observations` are [episodes, T + 1, ...] and `actions` [episodes, T, ...]."""
    import gymnasium
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    def box(array: Any) -> gymnasium.spaces.Box:
        return gymnasium.spaces.Box(0, 1, array.shape[2:])

    class GoalEnv(gymnasium.Env[Any, Any]):
        observation_space = gymnasium.spaces.Dict({k: box(v) for k, v in observations.items()})
        action_space = box(actions)
        compute_reward = staticmethod(goal_reward)

    episodes, length, n_envs = *actions.shape[:2], 100
    spaces = GoalEnv.observation_space, GoalEnv.action_space
    buffer = HerReplayBuffer(episodes * length, *spaces, DummyVecEnv([GoalEnv]), "cpu", n_envs)
    for first in range(0, episodes, n_envs):
        rows = slice(first, first + n_envs)
        for t in range(length):
            now, then = ({k: v[rows, i] for k, v in observations.items()} for i in (t, t + 1))
            done = np.full(n_envs, t == length - 1)
            buffer.add(now, then, actions[rows, t], -np.ones(n_envs), done, [{}] * n_envs)
    return lambda: buffer.sample(batch_size)
