"""State dicts of TorchRL's `DTActor` and `OnlineDTActor`, played as its inference wrapper does."""

from dataclasses import replace

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.interop.codebases import gpt2
from fastdt.interop.facts import UNITS, Facts
from fastdt.interop.state_dict import StateDict, spec_for
from fastdt.spec import ActingSpec

_MARGIN = 1e-6  # by which its tanh stays within ±1


def recognises(tensors: StateDict) -> bool:
    names = "transformer.transformer.wpe.weight", "transformer.embed_return.weight"
    return all(name in tensors for name in names)


def convert(tensors: StateDict, facts: Facts) -> Checkpoint:
    if facts.dropped_embeddings():
        raise ValueError("return_token and action_token must be true for a TorchRL checkpoint")
    gaussian = "action_layer_mean.weight" in tensors
    squashed = gaussian or facts.flag("action_tanh")
    options = "n_heads", "activation", "context", "padded_context"
    facts.require(
        "TorchRL",
        *options,
        *UNITS,
        *(("action_low", "action_high") if squashed else ()),
        n_heads="4; 1 in its example",
        context="5, the wrapper's inference_context",
        padded_context="20, the steps in the window that the wrapper is given",
    )
    head = ("action_layer_mean", "action_layer_logstd") if gaussian else "action_layer"
    weights = gpt2.read(tensors, facts, "transformer.transformer.", "transformer.")
    weights |= tensors.layers({"head": head})
    positions = tensors.take("transformer.transformer.wpe.weight", 2)
    tensors.finish(gpt2.UNUSED)
    spec = spec_for(
        weights,
        head="gaussian" if gaussian else "tanh" if squashed else "linear",
        slots="from_start",
        slots_after_norm=True,
        **facts.among(*options),
    )
    if spec.context == 1 < spec.window_steps:
        raise ValueError(
            "with context=1, TorchRL's wrapper hides past observations but not past actions, "
            "which fastdt cannot reproduce"
        )
    if spec.window_steps > (n_steps := len(positions) // 3):
        raise ValueError(f"padded_context is {spec.window_steps}, but wpe covers {n_steps} steps")
    weights["slots"] = positions[: 3 * spec.window_steps]
    weights["padding"] = np.zeros((3, spec.width), np.float32)
    checkpoint = Checkpoint(spec, ActingSpec(), weights)  # checks the shapes used below
    # Steps before the context are zeros, which are embedded like any others.
    for i, token in enumerate(("return", "state.project", "action")):
        weights["padding"][i] = weights[f"embed_{token}.bias"]
    return _within_bounds(checkpoint, *facts.take_action_bounds()) if squashed else checkpoint


def _within_bounds(
    checkpoint: Checkpoint, low: tuple[float, ...], high: tuple[float, ...]
) -> Checkpoint:
    """TanhDelta and TanhNormal map the action onto the bounds, and the model then reads that."""
    spec, weights = checkpoint.model, checkpoint.weights
    ActingSpec(action_low=low, action_high=high).check_fits(spec)
    lows, highs = (np.broadcast_to(bound, spec.n_actions) for bound in (low, high))
    middle, radius = (highs + lows) / 2, (highs - lows) / 2
    if not ((radius > 0) & (radius < 1e12)).all():
        raise ValueError("action_low must be below action_high, and both must be finite")
    if spec.head == "tanh":  # TanhDelta adds the midpoint before the tanh too
        weights["head.bias"] += middle
    weights["embed_action.bias"] += weights["embed_action.weight"] @ middle
    weights["embed_action.weight"] *= radius
    acting = ActingSpec(
        action_offset=tuple(middle),
        action_scale=tuple(radius),
        action_low=tuple(lows + _MARGIN * radius),
        action_high=tuple(highs - _MARGIN * radius),
        feed_back_clipped=True,
    )
    return replace(checkpoint, acting=acting)
