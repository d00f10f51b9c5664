"""Makes a Policy of a model that fastdt has never seen. Needs `fastdt[torch]`."""

import numpy as np
import torch
from torch import nn

import fastdt


class MyTransformer(nn.Module):
    """It puts the state before the return, and is built on PyTorch's own encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.ModuleList(nn.Linear(size, 64) for size in (11, 1, 3))
        self.times = nn.Embedding(1000, 64)
        layer = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(64, 3)

    def forward(
        self,
        returns: torch.Tensor,
        states: torch.Tensor,
        actions: torch.Tensor,
        timesteps: torch.Tensor,
    ) -> torch.Tensor:
        parts = zip(self.embed, (states, returns[..., None], actions), strict=True)
        tokens = torch.stack([embed(x) + self.times(timesteps) for embed, x in parts], 2).flatten(
            1, 2
        )
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.encoder(tokens, mask)[:, 1::3]).tanh()


model = MyTransformer().eval()  # These weights are random. Load your own here.
policy = fastdt.trace(
    model, observation_shape=(11,), n_actions=3, context=20, return_scale=1000, target_return=3600
)
policy.save("runs/mine")

action = fastdt.Policy.load("runs/mine").act(np.ones(11))  # This needs no PyTorch, and no class.
first_step = torch.tensor([[3.6]]), torch.ones(1, 1, 11), torch.zeros(1, 1, 3), torch.tensor([[0]])
difference = np.abs(action - model(*first_step)[0, -1].detach().numpy()).max()
print(f"Largest difference between the actions: {difference:.8f}")
