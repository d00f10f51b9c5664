"""The head that predicts each step's reward, so that `act` can follow a target without rewards."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.spec import ModelSpec
from fastdt.training.parts.config import ImitationConfig, hindsight_of

_SAMPLED_STEPS = 2**16
_MOST_SAMPLED_VALUES = 2**25
_LEAST_SPREAD = 0.01  # as a share of the mean reward


def with_reward_head(
    start: Checkpoint, data: TrajectoryBuffer, config: ImitationConfig
) -> Checkpoint:
    """Adds or removes the head, as the policy needs. A new head predicts the mean reward."""
    counts_rewards = start.model.return_token and not start.acting.delayed_rewards
    model = replace(start.spec(ModelSpec), reward_head=counts_rewards and config.reward_weight > 0)
    if model == start.model:
        return start
    shapes = model.weight_shapes()
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    weights |= {name: weight for name, weight in start.weights.items() if name in shapes}
    if not model.reward_head:
        return Checkpoint(model, start.acting, weights)
    count = min(_SAMPLED_STEPS, _MOST_SAMPLED_VALUES // model.state_size)
    steps = data.sample(count, 1, normalize=False, hindsight=hindsight_of(config), seed=0)
    mean, std = steps.rewards.mean(dtype=float), steps.rewards.std(dtype=float)
    # A sample may hold none of the rewards, if they are rare.
    scale = max(std, _LEAST_SPREAD * abs(mean)) or start.acting.return_scale
    weights["reward_head.bias"][-1] = mean / scale
    return Checkpoint(model, replace(start.acting, reward_scale=scale), weights)


def reward_loss(outputs: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
    """[..., n_actions + 1], [..., n_actions] and [...] -> [...], all in model units.

    The squared error is least at the mean reward, so the predictions add up to the return.
    """
    predicted = (outputs[..., :-1] * actions).sum(-1) + outputs[..., -1]
    return (predicted - rewards).square()
