"""What lay behind a policy's last action: its distribution, and the attention in the model."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdt._util.extras import require
from fastdt._util.memory import check_fits_in_memory
from fastdt.checkpoint import Checkpoint
from fastdt.spec import CompiledSpec, ModelSpec, Space

Floats = NDArray[np.float32]


class Distribution(NamedTuple):
    """What an action was drawn from. With `num_envs`, each field has a leading axis of them.

    A continuous action is `action_offset + action_scale * tanh(x)` for a Gaussian x.
    """

    log_prob: Any  # of the action taken. For a continuous one, the density in raw units.
    logits: Floats | None = None  # [n choices], each value's side by side. Masked ones are -inf.
    mean: Floats | None = None  # of x, in the action's shape
    std: Floats | None = None


def distribution_of(rows: Floats, action: Space) -> Distribution:
    """`rows` [..., 2 * n_actions + 1] are as csrc/engine/units.h describes them."""
    first, second = np.split(rows[..., :-1], 2, -1)
    if not action.all_choices:
        shape = (*rows.shape[:-1], *action.shape)
        for values in (first, second):  # Before a swap, the head may have been another.
            values[np.isnan(rows[..., -1])] = np.nan
        return Distribution(rows[..., -1][()], None, first.reshape(shape), second.reshape(shape))
    starts = np.cumsum([0, *action.all_choices[:-1]])
    with np.errstate(invalid="ignore"):  # An environment that has taken no step has NaN.
        normalizers = np.logaddexp.reduceat(first, starts, -1).sum(-1)
    return Distribution(first.sum(-1, where=second == 1) - normalizers, first)


@dataclass(frozen=True)
class AttentionMaps:
    """How much each token of a window attends to each. The last token chose the action."""

    weights: Floats  # [layers, heads, queries, keys]. Each query's add up to 1.
    tokens: tuple[str, ...]  # such as "state 12", where the number is the timestep

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draws each head's map into a .png, .svg or .pdf file."""
        from fastdt._util.plots import plot_attention

        plot_attention(self.weights, self.tokens, file)


def attention_of(checkpoint: Checkpoint, inputs: Floats, n_steps_taken: int) -> AttentionMaps:
    """`inputs` [steps, n inputs] are the last steps', as `Engine.step` takes them."""
    if isinstance(checkpoint.model, CompiledSpec):
        raise ValueError(
            "attention maps come from the PyTorch model, which a compiled policy lacks"
        )
    if not (spec := checkpoint.spec(ModelSpec)).n_layers:
        raise ValueError("this model has no attention")
    require("torch", extra="torch")
    import torch

    from fastdt.engines.reference import model_arguments
    from fastdt.models import DecisionTransformer

    n_slots = spec.window_steps if spec.padded_context else len(inputs)
    n_scores = spec.n_layers * spec.n_heads * (n_slots * spec.tokens_per_step) ** 2
    check_fits_in_memory("the attention maps", 16 * n_scores)
    steps = np.arange(n_steps_taken - len(inputs), n_steps_taken)
    with torch.inference_mode():
        model = DecisionTransformer.from_checkpoint(checkpoint)
        weights = model.attention_maps(*model_arguments(spec, inputs[None], steps[None]))[0].numpy()

    kinds = ["return"] * spec.return_token + ["state"] + ["action"] * spec.action_token
    tokens = ["padding"] * len(kinds) * (n_slots - len(steps))
    tokens += [f"{kind} {step}" for step in steps for kind in kinds]
    end = len(tokens) - spec.action_token  # The newest action was not yet known.
    return AttentionMaps(weights[..., :end, :end], tuple(tokens[:end]))
