"""The model as an expert would trim it for a general runtime, and the loop that feeds it."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fastdt import Policy
from fastdt.checkpoint import Checkpoint
from fastdt.latency import synthetic_inputs
from fastdt.models import DecisionTransformer
from fastdt.models.layers import ACTIVATIONS
from fastdt.spec.spaces import with_columns

Graph = Callable[[Sequence[NDArray[Any]]], Sequence[NDArray[Any]]]  # `Trimmed.forward`, in NumPy


class Trimmed(nn.Module):
    """One full window of fixed shape: no padding mask, no unused head, each state encoded once,
    and a single query in the last layer."""

    def __init__(self, checkpoint: Checkpoint, fused_attention: bool = True) -> None:
        super().__init__()
        self.spec, self.fused_attention = checkpoint.model, fused_attention
        self.model = DecisionTransformer.from_checkpoint(checkpoint).requires_grad_(False)
        n_tokens = 3 * self.spec.context - 1
        self.causal = nn.Buffer(torch.full((n_tokens, n_tokens), -1e9).triu(1))
        self.eval()

    def forward(
        self,
        returns: Tensor,  # [B, K, 1]
        past_states: Tensor,  # [B, K - 1, D], as earlier calls encoded them
        state: Tensor,  # [B, 1, *state_shape]
        actions: Tensor,  # [B, K, n_actions]; the last is not read
        timesteps: Tensor,  # [B, K]
    ) -> tuple[Tensor, Tensor]:
        """The action or logits [B, n_actions], and the encoded state [B, 1, D]."""
        model, spec = self.model, self.spec
        encoded = model.embed_state(state)
        states = torch.cat([past_states, encoded], 1)
        x = torch.stack([model.embed_return(returns), states, model.embed_action(actions)], 2)
        x = ACTIVATIONS[spec.embed_activation](x)
        if spec.n_timesteps:
            rows = timesteps[:, -1:] if spec.shared_timestep else timesteps
            x = x + functional.embedding(rows, model.timesteps).unsqueeze(2)
        x = x.flatten(1, 2)[:, :-1]
        if spec.slots != "none":
            x = x + model.slots[:-1]
        outputs = model.head(self.transform(model.embed_norm(x)))[:, : spec.n_actions]
        return outputs if spec.head == "categorical" else outputs.tanh(), encoded

    def transform(self, x: Tensor) -> Tensor:
        """[B, N, D] -> the newest token's final features [B, D]"""
        width = self.spec.width
        for block in self.model.blocks:
            normed, last = block.attention_norm(x), block is self.model.blocks[-1]
            if last:
                weight, bias, x = block.qkv.weight, block.qkv.bias, x[:, -1:]
                queries = functional.linear(normed[:, -1:], weight[:width], bias[:width])
                qkv = queries, *functional.linear(normed, weight[width:], bias[width:]).chunk(2, -1)
            else:
                qkv = block.qkv(normed).chunk(3, -1)
            x = x + block.attention_out(self.attend(qkv, causal=not last))
            x = x + block.mlp(block.mlp_norm(x))
        return self.model.final_norm(x[:, 0])

    def attend(self, qkv: Sequence[Tensor], causal: bool) -> Tensor:
        size = self.spec.width // self.spec.n_heads
        q, k, v = (x.reshape(*x.shape[:2], self.spec.n_heads, size).transpose(1, 2) for x in qkv)
        if self.fused_attention:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        else:
            scores = q @ k.transpose(2, 3) * size**-0.5
            mixed = (scores + self.causal if causal else scores).softmax(-1) @ v
        return mixed.transpose(1, 2).flatten(2)


def window_inputs(checkpoint: Checkpoint, num_envs: int | None) -> list[NDArray[Any]]:
    """Zeroed arguments of `Trimmed.forward`."""
    spec, batch = checkpoint.model, num_envs or 1
    shapes = [
        (spec.context, 1),
        (spec.context - 1, spec.width),
        (1, *spec.state_shape),
        (spec.context, spec.n_actions),
    ]
    floats = [np.zeros((batch, *shape), np.float32) for shape in shapes]
    return [*floats, np.zeros((batch, spec.context), np.int64)]


class WindowLoop:
    """A peer's `act`: slides preallocated NumPy windows and calls its graph.

    Its actions are the model's once the window is full, and only those steps are timed.
    """

    def __init__(self, checkpoint: Checkpoint, num_envs: int | None, graph: Graph) -> None:
        self.spec, self.acting, self.graph = checkpoint.model, checkpoint.acting, graph
        self.inputs = window_inputs(checkpoint, num_envs)
        self.rows = slice(None) if num_envs else 0
        self.mean = np.array(self.acting.state_mean, np.float32)
        self.inverse_std = 1 / np.array(self.acting.state_std, np.float32)
        units = [np.resize(x, self.spec.state_size) for x in (self.mean, self.inverse_std)]
        self.entries = [
            (space.name, columns, *(x[columns] for x in units))
            for space, columns in with_columns(self.acting.observation_keys)
        ]
        self.return_to_go, self.timestep = self.acting.target_return, 0

    def act(self, obs: Any, reward: Any) -> Any:
        returns, past_states, state, actions, timesteps = self.inputs
        if self.timestep:
            self.return_to_go = self.return_to_go - reward
        returns[:, :-1], timesteps[:, :-1] = returns[:, 1:], timesteps[:, 1:]
        returns[:, -1, 0] = self.return_to_go / self.acting.return_scale
        timesteps[:, -1] = min(self.timestep, self.spec.n_timesteps - 1)
        if isinstance(obs, dict):
            for name, columns, mean, inverse_std in self.entries:
                values = np.reshape(obs[name], (len(state), -1))
                np.multiply(values - mean, inverse_std, out=state[:, 0, columns])
        else:
            state[:, 0] = (obs - self.mean) * self.inverse_std
        self.timestep += 1

        action, encoded = self.graph(self.inputs)
        past_states[:, :-1], past_states[:, -1:] = past_states[:, 1:], encoded
        actions[:, :-2] = actions[:, 1:-1]
        if self.spec.head == "categorical":
            action = action.argmax(-1)
            actions[:, -2:-1] = action[:, None, None] == np.arange(self.spec.n_actions)
        else:
            actions[:, -2:-1] = action[:, None]
        return action[self.rows].copy()


def check_same_actions(
    checkpoint: Checkpoint, num_envs: int | None, peer: Any, device: str = "cpu"
) -> None:
    """Plays a peer until its window has slid far, and compares it with fastdt on that history."""
    policy = Policy(checkpoint, num_envs=num_envs, device=device)
    context, action = checkpoint.model.context, None
    for step, inputs in enumerate(islice(synthetic_inputs(checkpoint, num_envs), context + 10)):
        ours, action = policy.act(*inputs, executed=action), peer.act(*inputs)
        if step >= context - 1:
            np.testing.assert_allclose(action, ours, rtol=0, atol=1e-4)
