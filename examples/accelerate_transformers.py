"""Runs a transformers model on fastdt's engine. Needs transformers and `fastdt[torch]`."""

import torch
from transformers import DecisionTransformerConfig, DecisionTransformerModel

import fastdt

# These weights are random. For trained ones, use DecisionTransformerModel.from_pretrained.
config = DecisionTransformerConfig(state_dim=11, act_dim=3, bos_token_id=None, eos_token_id=None)
model = DecisionTransformerModel(config).eval()

window = {  # One sequence of 20 steps.
    "states": torch.randn(1, 20, 11),
    "actions": torch.randn(1, 20, 3),
    "returns_to_go": torch.ones(1, 20, 1),
    "timesteps": torch.arange(20)[None],
    "attention_mask": torch.ones(1, 20, dtype=torch.long),
}

with torch.no_grad():
    original = model(**window).action_preds[0, -1]
    model = fastdt.accelerate(model)  # This is the only line to add to your own loop.
    accelerated = model(**window).action_preds[0, -1]

print(f"Largest difference between the actions: {(accelerated - original).abs().max():.8f}")
