"""Users' modules, and how far a policy's actions are from one's."""

import numpy as np
import torch
from torch import nn

from fastdt import Policy


class Encoder(nn.Module):
    """It has dropout, a frozen and an unused weight, and two layers with the same weights."""

    def __init__(self, n_obs=3, n_actions=1, n_outputs=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.ModuleList(nn.Linear(size, 16) for size in (1, n_obs, n_actions))
        self.blocks = nn.ModuleList([nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)] * 2)
        self.head, self.unused = nn.Linear(16, n_outputs or n_actions), nn.Linear(2, 2)
        self.embed[0].bias.requires_grad_(False)

    def tokens(self, returns, states, actions, timesteps):
        parts = zip(self.embed, (returns[..., None], states.flatten(2), actions), strict=True)
        x = torch.stack([embed(part) for embed, part in parts], 2).flatten(1, 2)
        for block in self.blocks:
            x = block(x, self.mask(x.shape[1]))
        return x

    def mask(self, length):
        return nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, *window):
        return self.head(self.tokens(*window)[:, 1::3])


@torch.no_grad()
def largest_difference(module, run, n_steps=15):
    """Over a random episode, whose units are converted here and not by fastdt."""
    policy, rng = Policy.load(run, sample=False), np.random.default_rng(0)
    spec, acting = policy.checkpoint.model, policy.checkpoint.acting
    mean, std = (np.resize(x, spec.state_shape) for x in (acting.state_mean, acting.state_std))
    states = rng.uniform(-0.5, 0.5, (n_steps, *spec.state_shape))
    rewards = rng.normal(1, 1, n_steps)
    returns = np.zeros(n_steps)
    if spec.return_token:
        returns = (acting.target_return - np.cumsum([0, *rewards[:-1]])) / acting.return_scale
    actions, differences = np.zeros((n_steps, spec.n_actions)), []
    for step in range(n_steps):
        action = policy.act(mean + std * states[step], rewards[step - 1])
        window = slice(max(step + 1 - spec.context, 0), step + 1)
        floats = (torch.tensor(x[None, window]).float() for x in (returns, states, actions))
        outputs = module(*floats, torch.arange(n_steps)[None, window])
        output = (outputs[0] if isinstance(outputs, tuple) else outputs)[0, -1].numpy()
        if spec.head == "categorical":
            differences.append(np.abs(policy.distribution().logits - output).max())
            actions[step, action] = 1
            continue
        output = output if spec.head == "linear" else np.tanh(output[: spec.n_actions])
        expected = acting.action_offset + acting.action_scale * output
        differences.append(
            np.abs(action - expected.clip(acting.action_low, acting.action_high)).max()
        )
        actions[step] = (action - acting.action_offset) / acting.action_scale
    return max(differences)
