"""transformers' Decision Transformer in a plain training loop and a plain evaluation loop."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import DecisionTransformerModel

from benchmarks.peers.runtimes import TransformersBackbone, transformers_config
from benchmarks.workloads import EPISODE_STEPS, Recipe
from fastdt import TrajectoryBuffer
from fastdt.checkpoint import Checkpoint


class _AtariEncoder(nn.Sequential):
    """The paper's convolutional state encoder, which transformers lacks."""

    def __init__(self) -> None:
        shapes = ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
        convs = (layer for shape in shapes for layer in (nn.Conv2d(*shape), nn.ReLU()))
        super().__init__(*convs, nn.Flatten(), nn.Linear(3136, 128), nn.Tanh())

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return super().forward(states.flatten(0, 1)).unflatten(0, states.shape[:2])


def transformers_update(
    recipe: Recipe, data: TrajectoryBuffer, device: str, mixed: bool, compiled: bool = False
) -> Callable[[int], float]:
    """It uses a fused AdamW, and fastdt's sampler, which is quicker than its own collator."""
    config = transformers_config(
        recipe,
        state_dim=17,
        act_dim=6,
        max_ep_len=EPISODE_STEPS,
        n_positions=3 * recipe.context,
        activation_function="gelu" if recipe.images else "relu",
        action_tanh=not recipe.images,
    )
    model = DecisionTransformerModel(config)
    if recipe.images:
        model.embed_state = _AtariEncoder()
    model.to(device).train()
    if compiled:  # The dropout that Inductor generates is slower than PyTorch's own.
        model.compile(dynamic=False, options={"cpp_wrapper": True, "fallback_random": True})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def update(_step: int) -> float:
        windows = data.sample(recipe.batch_size, recipe.context, normalize=not recipe.images)
        states, actions, _, returns, timesteps, mask, _ = (
            torch.from_numpy(x).to(device) for x in windows
        )
        with torch.autocast(device, torch.bfloat16, mixed):
            predicted = model(
                states=states / 255 if recipe.images else states,
                actions=functional.one_hot(actions, 6).float() if recipe.images else actions,
                returns_to_go=returns[..., None],
                timesteps=timesteps,
                attention_mask=mask.long(),
            ).action_preds
            criterion = functional.cross_entropy if recipe.images else functional.mse_loss
            loss = criterion(predicted[mask], actions[mask])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        return loss.item()

    return update


def as_transformers(checkpoint: Checkpoint) -> DecisionTransformerModel:
    parts, spec = TransformersBackbone(checkpoint), checkpoint.model
    ours, config = parts.model, parts.backbone.config
    config.state_dim, config.act_dim = spec.state_size, spec.n_actions
    model = DecisionTransformerModel(config).eval()
    model.encoder, model.embed_ln = parts.backbone, ours.embed_norm
    model.embed_timestep = nn.Embedding.from_pretrained(ours.timesteps)
    model.embed_state, model.embed_action = ours.embed_state.project, ours.embed_action
    model.embed_return, model.predict_action[0] = ours.embed_return, ours.head
    return model


@torch.inference_mode()
def usual_evaluation(
    model: DecisionTransformerModel,
    checkpoint: Checkpoint,
    env_id: str,
    episodes: int,
    threads: int,
) -> int:
    """One Gymnasium environment, and one forward pass over the window a step. Returns the steps."""
    import gymnasium

    torch.set_num_threads(threads)
    acting, context = checkpoint.acting, checkpoint.model.context
    env, n_steps = gymnasium.make(env_id), 0
    mean, std = np.array(acting.state_mean), np.array(acting.state_std)
    for episode in range(episodes):
        states = torch.zeros(1, EPISODE_STEPS, checkpoint.model.state_size)
        actions = torch.zeros(1, EPISODE_STEPS, checkpoint.model.n_actions)
        returns, timesteps = torch.zeros(1, EPISODE_STEPS, 1), torch.arange(EPISODE_STEPS)[None]
        (obs, _), to_go = env.reset(seed=episode), acting.target_return
        for t in range(EPISODE_STEPS):
            states[0, t] = torch.from_numpy((obs - mean) / std)
            returns[0, t] = to_go / acting.return_scale
            window = slice(max(t + 1 - context, 0), t + 1)
            actions[0, t] = model(
                states=states[:, window],
                actions=actions[:, window],
                returns_to_go=returns[:, window],
                timesteps=timesteps[:, window],
            ).action_preds[0, -1]
            obs, reward, terminated, truncated, _ = env.step(actions[0, t].numpy())
            to_go -= 0 if acting.delayed_rewards else reward
            if terminated or truncated:
                break
        n_steps += t + 1
    return n_steps
