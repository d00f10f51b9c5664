"""Each codebase's evaluation loop: the same calls, with the same shapes, in a random environment.

A loop reaches its model through `call(method, *args, padded=..., **kwargs)`, where `padded` is the
leading share of the returned sequences that is padding.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad


class Sizes(NamedTuple):
    state: int = 5
    actions: int = 3
    context: int = 6
    width: int = 32
    layers: int = 2
    heads: int = 2


class History:
    """Whole episodes, [B, steps so far, ...]. The newest action is zero until `step` is told it."""

    def __init__(self, sizes, n_envs=1, state_shape=None, action_size=None):
        self._rng = np.random.default_rng(0)
        self._state_shape = (n_envs, 1, *(state_shape or (sizes.state,)))
        self._blank = torch.zeros(n_envs, 1, action_size or sizes.actions)
        self.states, self.actions = self._random(self._state_shape), self._blank.clone()
        self.returns = torch.full((n_envs, 1, 1), 3.6)
        self.rewards = torch.zeros(n_envs, 1, 1)
        self.timesteps = torch.zeros(n_envs, 1, dtype=torch.long)

    def _random(self, shape):
        return torch.from_numpy(self._rng.standard_normal(shape, np.float32))

    def step(self, action):
        self.actions[:, -1] = action
        reward = 0.01 * self._random(self.rewards[:, -1:].shape)
        self.states = torch.cat([self.states, self._random(self._state_shape)], 1)
        self.actions = torch.cat([self.actions, self._blank], 1)
        self.returns = torch.cat([self.returns, self.returns[:, -1:] - reward], 1)
        self.rewards = torch.cat([self.rewards, reward], 1)
        self.timesteps = torch.cat([self.timesteps, self.timesteps[:, -1:] + 1], 1)

    def last(self, n_steps):
        """The states, actions, returns and timesteps of at most that many steps."""
        return [x[:, -n_steps:] for x in (self.states, self.actions, self.returns, self.timesteps)]


def padded_to(n_steps, tensors, *, left=True):
    missing = n_steps - tensors[0].shape[1]
    ends = (missing, 0) if left else (0, missing)
    return [pad(x, (0, 0) * (x.ndim - 2) + ends) for x in tensors]


def transformers(call, sizes, n_steps, return_dict=False):
    history = History(sizes)
    for _ in range(n_steps):
        window = history.last(sizes.context)
        real = torch.ones_like(window[-1])
        states, actions, returns, timesteps, mask = padded_to(sizes.context, [*window, real])
        outputs = call(
            "__call__",
            states=states,
            actions=actions,
            rewards=history.rewards,
            returns_to_go=returns,
            timesteps=timesteps,
            attention_mask=mask,
            return_dict=return_dict,
            padded=1 - real.shape[1] / sizes.context,
        )
        history.step(outputs[1][0, -1])


def kzl_gym(call, sizes, n_steps):
    history = History(sizes)
    for _ in range(n_steps):
        flat = history.states[0].double(), history.actions[0], history.rewards.flatten()
        history.step(call("get_action", *flat, history.returns[..., 0], history.timesteps))


def kzl_atari(call, sizes, n_steps, last_timestep=1000):
    history = History(sizes, state_shape=(1, 4, 84, 84), action_size=1)
    for step in range(n_steps):
        history.states = history.states[:, -sizes.context :]  # frames are too large to keep
        logits, _ = call(
            "__call__",
            history.states,
            actions=history.actions[:, :-1][:, -sizes.context :].long() if step else None,
            targets=None,
            rtgs=(100 * history.returns[:, -sizes.context :]).long(),
            timesteps=torch.full((1, 1, 1), min(step, last_timestep)),
        )
        history.step(logits[:, -1].argmax())


def online_dt(call, sizes, n_steps, n_envs=1, eval_context=5):
    history = History(sizes, n_envs)
    for step in range(n_steps):
        _, action, _ = call(
            "get_predictions",
            *(history.states, history.actions, history.rewards, history.returns, history.timesteps),
            num_envs=n_envs,
            padded=1 - min(step + 1, eval_context) / sizes.context,
        )
        history.step(action if torch.is_tensor(action) else action.mean[:, -1])


def min_dt(call, sizes, n_steps):
    history = History(sizes)
    for step in range(n_steps):
        *window, timesteps = history.last(sizes.context)
        timesteps = timesteps[:, :1] + torch.arange(sizes.context)
        _, actions, _ = call("forward", timesteps, *padded_to(sizes.context, window, left=False))
        history.step(actions[0, min(step, sizes.context - 1)])


def corl(call, sizes, n_steps):
    history = History(sizes)
    for _ in range(n_steps):
        states, actions, returns, timesteps = history.last(sizes.context)
        history.step(call("__call__", states, actions, returns[..., 0], timesteps)[0, -1])


def d3rlpy(call, sizes, n_steps, state_shape=None):
    rng, reward = np.random.default_rng(0), 0.0
    call("reset")
    for _ in range(n_steps):
        image = state_shape and rng.integers(0, 256, state_shape, np.uint8)
        call("predict", image if state_shape else rng.normal(size=sizes.state), reward)
        reward = rng.normal()


def torchrl(call, sizes, n_steps):
    from tensordict import TensorDict

    history = History(sizes)
    for _ in range(n_steps):
        states, _, returns, _ = padded_to(sizes.context, history.last(sizes.context))
        (actions,) = padded_to(sizes.context, [history.actions[:, :-1][:, -sizes.context :]])
        window = {"observation": states, "action": actions, "return_to_go": returns}
        history.step(call("__call__", TensorDict(window, batch_size=[1]))["action"])
