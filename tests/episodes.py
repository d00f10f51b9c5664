"""Model variants, random episodes, and the actions that the PyTorch model takes in them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fastdt.models import DecisionTransformer
from fastdt.models.untrained import untrained
from fastdt.spec import ATARI_CONVS, ATARI_EMBEDDING, ActingSpec, ConvLayer, DenseLayer, ModelSpec

# float32 sums in another order differ by about 1e-6; any slip in the logic, by over 1e-3.
TOLERANCE = 1e-4

SMALL = ModelSpec((5,), 3, width=32, n_layers=3, n_heads=2, context=4, n_timesteps=50)
VARIANTS = {
    "small": SMALL,
    "gym": ModelSpec((11,), 3),
    "one_head": replace(SMALL, n_heads=1),
    "odd_width": replace(SMALL, width=21, n_heads=3, mlp_width=37, activation="gelu_tanh"),
    "wide": replace(SMALL, width=150, n_heads=5, n_layers=2, mlp_width=333),
    "one_layer": replace(SMALL, n_layers=1),
    "one_layer_one_head": replace(SMALL, n_layers=1, n_heads=1),
    "one_step": replace(SMALL, context=1),
    "long_context": replace(SMALL, context=70, n_layers=2, width=16),
    "linear_head": replace(SMALL, head="linear", activation="silu"),
    "llama": replace(SMALL, rms_norm=True, gated_mlp=True, activation="silu"),
    "rms_post_norm": replace(SMALL, rms_norm=True, gated_mlp=True, post_norm=True, n_heads=1),
    "no_return": replace(SMALL, return_token=False),
    "sliding": replace(SMALL, attention="sliding"),
    "sliding_one_head": replace(SMALL, attention="sliding", n_heads=1, context=15),
    "sliding_one_step": replace(SMALL, attention="sliding", context=1),
    "sliding_no_return": replace(SMALL, attention="sliding", return_token=False, post_norm=True),
    "small_image": replace(
        SMALL, state_shape=(3, 13, 10), convs=(ConvLayer(5, 3, 2), ConvLayer(7, 2, 1, "tanh"))
    ),
    # The architectures of other codebases.
    "online_dt": replace(SMALL, head="gaussian", n_timesteps=0),
    "min_dt": replace(SMALL, post_norm=True, activation="gelu"),
    "min_dt_one_head": replace(SMALL, post_norm=True, activation="gelu", n_heads=1),
    "d3rlpy": replace(SMALL, dense=(DenseLayer(24),), state_activation="relu", norm_eps=0.003),
    "d3rlpy_layer_norm": replace(
        SMALL, dense=(DenseLayer(24, norm=True), DenseLayer(9, norm=True))
    ),
    "d3rlpy_unmasked": replace(SMALL, padded_context=4),
    "d3rlpy_discrete": replace(
        SMALL,
        head="categorical",
        state_activation="relu",
        embed_activation="tanh",
        embed_norm=False,
        shared_timestep=True,
        slots="from_end",
    ),
    "torchrl": replace(
        SMALL, n_timesteps=0, slots="from_start", slots_after_norm=True, padded_context=7
    ),
    "torchrl_one_step": replace(SMALL, context=1, n_layers=1, slots="from_end", padded_context=3),
    "kzl_atari": replace(
        SMALL,
        state_shape=(4, 84, 84),
        convs=ATARI_CONVS,
        head="categorical",
        activation="gelu",
        **ATARI_EMBEDDING,
    ),
}

GTRXL = replace(
    SMALL,
    attention="sliding",
    relative_positions=True,
    gated=True,
    return_token=False,
    action_token=False,
    n_timesteps=0,
    embed_norm=False,
)
MEMORY_VARIANTS = {
    "gtrxl": GTRXL,
    "gtrxl_dt": replace(SMALL, attention="sliding", relative_positions=True, gated=True),
    "gtrxl_window": replace(SMALL, relative_positions=True, gated=True, n_heads=1),
    "gtrxl_odd_width": replace(GTRXL, width=21, n_heads=3, mlp_width=37, context=19),
    "memoryless": replace(GTRXL, context=1),
    "ungated": replace(GTRXL, gated=False, n_heads=1, n_layers=1),
    "only_gates": replace(SMALL, gated=True, n_heads=1),
    "only_states": replace(SMALL, return_token=False, action_token=False),
    "spans": replace(GTRXL, span_ramp=3, context=45, n_heads=4, n_layers=2),
    "spans_dt": replace(SMALL, attention="sliding", span_ramp=2, context=14, n_layers=2),
    "coberl": replace(GTRXL, lstm=True, action_token=True, head="categorical"),
    "lstm": replace(GTRXL, lstm=True, n_layers=0, width=22),
}


def random_checkpoint(spec=SMALL, seed=0, **acting):
    rng = np.random.default_rng(seed)
    units = {"target_return": 30.0, "return_scale": 20.0}
    if spec.convs:
        units |= {"state_std": 255.0}
    else:
        size = spec.state_size
        units |= {"state_mean": rng.normal(size=size), "state_std": rng.uniform(0.5, 2, size)}
    return untrained(spec, ActingSpec(**units | acting), seed)


class Episode(NamedTuple):
    observations: np.ndarray  # [T, *state_shape]
    rewards: np.ndarray  # [T]; rewards[t] is earned by action t


def random_episode(spec=SMALL, length=None, seed=0):
    rng = np.random.default_rng(seed)
    shape = (length or 3 * spec.context + 5, *spec.state_shape)
    observations = rng.integers(0, 256, shape, np.uint8) if spec.convs else rng.normal(size=shape)
    return Episode(observations, rng.normal(0.5, 2, shape[0]))


def play(policy, episode, between_steps=lambda: None):
    actions, reward = [], None
    for observation, next_reward in zip(*episode, strict=True):
        actions.append(policy.act(observation, reward))
        reward = next_reward
        between_steps()
    return np.array(actions)


@torch.inference_mode()
def model_outputs(checkpoint, episode, actions, target=None):
    """The head's outputs at each step, given the actions taken, without fastdt's bookkeeping."""
    spec, acting = checkpoint.model, checkpoint.acting
    model = DecisionTransformer.from_checkpoint(checkpoint)
    length = len(actions)
    flat = episode.observations.reshape(length, -1)
    states = ((flat - acting.state_mean) / acting.state_std).reshape(length, *spec.state_shape)
    returns = (acting.target_return if target is None else target) - np.cumsum(
        [0, *episode.rewards[:-1]]
    )
    if spec.head == "categorical":
        actions = np.eye(spec.n_actions)[actions]
    floats = (returns / acting.return_scale, states, actions)
    inputs = [torch.tensor(x, dtype=torch.float32)[None] for x in floats] + [
        torch.arange(length)[None]
    ]
    if spec.attention == "sliding":
        return model(*inputs)[0].numpy()
    windows = (slice(max(0, t + 1 - spec.context), t + 1) for t in range(length))
    return np.array([model(*(x[:, window] for x in inputs))[0, -1].numpy() for window in windows])


def model_actions(checkpoint, episode, actions, target=None):
    """What the PyTorch model does at each step, after the given actions."""
    outputs, spec = model_outputs(checkpoint, episode, actions, target), checkpoint.model
    if spec.head == "categorical":
        return outputs.argmax(-1)
    return outputs if spec.head == "linear" else np.tanh(outputs[:, : spec.n_actions])


def assert_close(actual, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def check_episode(checkpoint, policy, episode, between_steps=lambda: None):
    actions = play(policy, episode, between_steps)
    assert_close(actions, model_actions(checkpoint, episode, actions))
