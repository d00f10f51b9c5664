"""Applies the episode rules on the host for arrays, and on the GPU for CUDA tensors."""

import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdt._engine import Actor
from fastdt.compiler.binary import encode
from fastdt.compiler.rules import EpisodeRules
from fastdt.engines.cuda.engine import CudaEngine
from fastdt.spec.spaces import entry_of, is_composite


class CudaActor:
    """An `Actor` that also takes CUDA tensors, and then answers with one without waiting."""

    def __init__(self, engine: CudaEngine, num_envs: int | None, deadline: float) -> None:
        checkpoint = engine.checkpoint
        self._use(engine)
        rules = EpisodeRules.of(checkpoint.model, checkpoint.acting)
        self.host = Actor.create(encode(rules), num_envs, engine.native, deadline)
        self._newest_engine = engine
        self._keys = rules.observation_spaces if is_composite(rules.observation_spaces) else ()
        self._has_horizon, self._discrete = rules.horizon > 0, rules.head == "categorical"
        self._num_envs = num_envs
        self._busy = threading.Lock()
        self._on_gpu: bool | None = None  # where the running episodes are kept, if any have begun
        # Resets wait here for the next call with tensors, so that they cost host calls nothing.
        self._targets = np.full(num_envs or 1, np.nan)
        self._was_reset = np.ones(num_envs or 1, bool)
        self._missed_reward, self._seed = False, 0

    def _use(self, engine: CudaEngine) -> None:
        self._engine, self._gpu, self._episodes = engine, engine.gpu, engine.episodes
        self._predicts_rewards = engine.checkpoint.model.reward_head

    @property
    def missed_reward(self) -> bool:
        return self._missed_reward or self.host.missed_reward

    def is_resident(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device.type == self._gpu.device.type

    def _takes_on_gpu(self, obs: Any) -> bool:
        """Only the host counts down a horizon."""
        return not self._has_horizon and all(map(self.is_resident, self._entries(obs) or [obs]))

    def _entries(self, obs: Any) -> list[Any]:
        names = [key.name for key in self._keys]
        return [entry_of(obs, name, names) for name in names]

    def act(
        self,
        obs: Any,
        reward: Any,
        executed: Any,
        first: Any,
        env_ids: Any,
        action_mask: Any = None,
        greedy: bool = False,
        /,
    ) -> Any:
        on_gpu = type(obs) is not np.ndarray and self._takes_on_gpu(obs)
        if self._on_gpu is (not on_gpu):
            began, given = ("host arrays", "CUDA tensors")[:: 1 if on_gpu else -1]
            raise ValueError(
                f"these episodes began with {began} as obs, and cannot go on with {given}; "
                "call reset() to switch"
            )
        if self._engine is not self._newest_engine and not self._on_gpu:
            self._use(self._newest_engine)
            self._episodes.restart(self._seed)
        if not on_gpu:
            action = self.host.act(obs, reward, executed, first, env_ids, action_mask, greedy)
        elif greedy and self._engine.checkpoint.acting.sample:
            raise ValueError("with CUDA tensors, load the policy with sample=False to act greedily")
        elif self._busy.acquire(blocking=False):
            try:
                with self._gpu.callers_turn():
                    action = self._act_on_gpu(obs, reward, executed, first, env_ids, action_mask)
            finally:
                self._busy.release()
        else:
            raise RuntimeError("another thread is using this policy; give each thread its own")
        self._on_gpu = on_gpu
        return action

    def act_without_obs(self, reward: Any, executed: Any, env_ids: Any, action_mask: Any, /) -> Any:
        self._require_host("go on without an observation")
        return self.host.act_without_obs(reward, executed, env_ids, action_mask)

    def swap(self, rules: bytes, engine: CudaEngine, /) -> None:
        self._require_host("go on with another model")
        self.host.swap(rules, engine.native)
        self._newest_engine = engine

    def save(self) -> bytes:
        self._require_host("be copied")
        return self.host.save()

    def distributions(self) -> NDArray[np.float32]:
        self._require_host("show their last step")
        return self.host.distributions()

    def window(self, env: int, /) -> NDArray[np.float32]:
        self._require_host("show their attention")
        return self.host.window(env)

    def restore(self, state: bytes, /) -> None:
        self.host.restore(state)
        timesteps, _, self._targets = self.host.episodes()
        self._on_gpu = False if timesteps.any() else None

    def episodes(self) -> tuple[NDArray[Any], ...]:
        """With CUDA tensors this waits for the GPU."""
        if not self._on_gpu:
            return self.host.episodes()
        with self._gpu.callers_turn():
            timesteps = self._episodes.timesteps.cpu().numpy()
            returns = self._episodes.returns_to_go.cpu().numpy()
        reset = self._was_reset
        return np.where(reset, 0, timesteps), np.where(reset, self._targets, returns), self._targets

    def _require_host(self, action: str) -> None:
        if self._on_gpu:
            raise ValueError(
                f"episodes that run on CUDA tensors keep no history, so they cannot {action}; "
                "call reset() first"
            )

    def reset(self, target_return: Any, env_ids: Any, horizon: Any = None) -> None:
        if self._on_gpu:
            self._episodes.raise_problems()
        self.host.reset(target_return, env_ids, horizon)  # which checks them
        rows = slice(None) if env_ids is None else self._read_ids(env_ids)
        self._was_reset[rows] = True
        if target_return is not None:
            self._targets[rows] = _on_host(target_return)
        if env_ids is None:
            self._on_gpu = None

    def prepare(self) -> None:
        if not self._on_gpu:
            self.host.prepare()

    def reseed(self, seed: int, /) -> None:
        self.host.reseed(seed)
        self._episodes.reseed(seed)
        self._seed = seed

    def restart(self, seed: int, /) -> None:
        self.host.restart(seed)
        self._episodes.restart(seed)
        self._seed = seed
        self._on_gpu, self._targets[:], self._was_reset[:] = None, np.nan, True

    def _act_on_gpu(
        self, obs: Any, reward: Any, executed: Any, first: Any, env_ids: Any, action_mask: Any
    ) -> Tensor:
        episodes = self._episodes
        episodes.raise_problems()
        ids = None if env_ids is None else self._read_ids(env_ids)
        if np.isnan(self._targets if ids is None else self._targets[ids]).any():
            raise ValueError(
                "there is no target return: pass target_return to Policy.load or to reset"
            )
        rows = () if self._num_envs is None else (self._num_envs if ids is None else len(ids),)
        index = None if ids is None else self._gpu.upload(torch.from_numpy(ids))
        if self._keys:
            parts = (
                self._read(f"obs[{key.name!r}]", entry, rows + key.shape, broadcast=False).reshape(
                    *rows, key.size
                )
                for key, entry in zip(self._keys, self._entries(obs), strict=True)
            )
            obs = torch.cat(list(parts), -1)
        arguments = {
            "obs": (obs, episodes.observations),
            "reward": (reward, episodes.rewards),
            "first": (first, episodes.first),
            "executed": (executed, episodes.executed),
        }
        if self._discrete:
            arguments["action_mask"] = action_mask, episodes.action_mask
        elif action_mask is not None:
            raise ValueError("action_mask needs discrete actions")
        for name, (value, buffer) in arguments.items():
            if value is None:
                buffer.fill_(name == "action_mask")  # without a mask, every choice is legal
                continue
            tensor = self._read(name, value, (*rows, *buffer.shape[1:]), broadcast=buffer.ndim == 1)
            if index is None:
                buffer.copy_(tensor)
            else:
                buffer.index_copy_(0, index, tensor.to(buffer.dtype))
        episodes.was_executed.fill_(executed is not None)
        if self._predicts_rewards:
            episodes.has_reward.fill_(reward is not None)
        elif reward is None and not self._missed_reward:
            # Reading a tensor would wait for the GPU, so one counts as beginning no episode.
            begins = not self.is_resident(first) and _on_host(first).all()
            self._missed_reward = not (begins or self._was_reset.all())
        episodes.stepping.fill_(index is None)
        if index is not None:
            episodes.stepping.index_fill_(0, index, True)

        if self._was_reset.any():
            self._engine.native.forget()
            episodes.targets.copy_(self._gpu.upload(torch.from_numpy(self._targets)))
            episodes.timesteps.masked_fill_(self._gpu.upload(torch.from_numpy(self._was_reset)), 0)
            self._was_reset[:] = False
        episodes.act()
        if index is not None:
            return episodes.actions.index_select(0, index)
        return (episodes.actions if rows else episodes.actions[0]).clone()

    def _read(self, name: str, value: Any, shape: tuple[int, ...], broadcast: bool) -> Tensor:
        if not self.is_resident(value):
            array = _on_host(value)
            if array.dtype.kind not in "fiub":
                raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
            value = self._gpu.upload(torch.from_numpy(array.astype(np.float64)))
        if value.device != self._gpu.device:
            raise ValueError(
                f"{name} is on {value.device}, but the policy is on {self._gpu.device}"
            )
        if value.is_complex():
            raise TypeError(f"{name} must hold real numbers, not {value.dtype}")
        if value.shape != shape and not (broadcast and value.ndim == 0):
            raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {shape}")
        return value.detach().expand(shape)

    def _read_ids(self, env_ids: Any) -> NDArray[np.int64]:
        if self._num_envs is None:
            raise ValueError("env_ids needs a policy that was loaded with num_envs")
        ids = _on_host(env_ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(
                "env_ids must be a list of integers; np.flatnonzero makes one of a mask"
            )
        if len(outside := ids[(ids < 0) | (ids >= self._num_envs)]):
            raise ValueError(f"env_ids holds {outside[0]}, but num_envs is {self._num_envs}")
        if len(np.unique(ids)) < len(ids):
            raise ValueError("env_ids holds an environment twice")
        return ids.astype(np.int64)


def _on_host(value: Any) -> NDArray[Any]:
    return np.asarray(value.tolist() if isinstance(value, Tensor) else value)
