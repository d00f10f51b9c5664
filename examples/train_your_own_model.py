"""The paper's DT with rotary positions and one more loss term. Needs `fastdt[train,envs]`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as attention

import fastdt
from fastdt.data import record
from fastdt.envs import make_envs, rollout
from fastdt.envs.demo import HOPPER
from fastdt.training import Prediction


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x))[:, None].chunk(3, -1)  # one head
        q, k = (y * cos + y.roll(y.shape[-1] // 2, -1) * sin for y in (q, k))
        x = x + self.out(attention(q, k, v, is_causal=True)[:, 0])
        return x + self.down(self.up(self.norms[1](x)).relu())


class RotaryDT(nn.Module):
    def __init__(self, n_obs: int, n_actions: int, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.ModuleList(nn.Linear(size, width) for size in (1, n_obs, n_actions))
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.action, self.next_state = nn.Linear(width, n_actions), nn.Linear(width, n_obs)
        self.rates = nn.Buffer(1e4 ** -(torch.arange(0, width, 2) / width))

    def forward(self, returns: Tensor, states: Tensor, actions: Tensor, _: Tensor) -> tuple:
        parts = zip(self.embed, (returns[..., None], states, actions), strict=True)
        x = self.norms[0](torch.stack([embed(part) for embed, part in parts], 2).flatten(1, 2))
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * self.rates
        for block in self.blocks:
            x = block(x, angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1))
        x = self.norms[1](x)
        return self.action(x[:, 1::3]).tanh(), self.next_state(x[:, 2::3])  # actions come first


def loss(batch: Prediction) -> dict[str, Tensor]:
    errors = (batch.outputs[1][:, :-1] - batch.states[:, 1:]).square().mean(-1)
    return {"action": batch.loss, "next_state": 0.1 * (errors * batch.mask[:, 1:]).mean()}


if __name__ == "__main__":
    expert = fastdt.Policy.load(HOPPER, num_envs=8, target_return=3800)
    data = fastdt.TrajectoryBuffer(8000)
    list(record(rollout(expert, make_envs("Hopper-v4", 8, 0), episodes=8), data))
    model, settings = RotaryDT(11, 3), {"steps": 200, "batch_size": 16, "eval_every": 200}
    result = fastdt.train(data, "runs/rotary", model=model, loss=loss, env="Hopper-v4", **settings)
    print(f"fastdt.Policy.load('runs/rotary') gets a return of {result.mean_return:.0f}")
