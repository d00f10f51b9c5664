"""Writes a policy as a folder for transformers' `DecisionTransformerModel`, with a model card."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import safetensors.numpy

from fastdt._util.files import atomic_write
from fastdt.checkpoint import Checkpoint, Weights
from fastdt.interop.layer_names import EMBEDDINGS, GPT2_BLOCKS
from fastdt.spec import ModelSpec, Space
from fastdt.spec.spaces import describe

FILE_NAMES = "model.safetensors", "config.json", "README.md"
UNITS_KEY = "fastdt_units"  # in config.json: the fields of `ActingSpec`

_ACTIVATIONS = {"gelu_tanh": "gelu_new", "identity": "linear"}  # The others have the same name.
# The fields of `ModelSpec` that transformers has a setting for, or that the export rewrites.
_FREE = (
    *("state_shape", "n_actions", "context", "head", "width", "n_layers", "n_heads"),
    *("mlp_width", "activation", "norm_eps", "n_timesteps", "reward_head", "slots_after_norm"),
)


def export_transformers(checkpoint: Checkpoint, folder: Path) -> None:
    spec = _expressible(checkpoint)
    config = {
        "model_type": "decision_transformer",
        "architectures": ["DecisionTransformerModel"],
        "state_dim": spec.state_size,
        "act_dim": spec.n_actions,
        "hidden_size": spec.width,
        "n_inner": spec.hidden_width,
        "n_layer": spec.n_layers,
        "n_head": spec.n_heads,
        "activation_function": _ACTIVATIONS.get(spec.activation, spec.activation),
        "layer_norm_epsilon": spec.norm_eps,
        "max_ep_len": max(spec.n_timesteps, 1),
        "n_positions": 3 * spec.context,
        "action_tanh": spec.head in ("tanh", "gaussian"),
        "vocab_size": 1,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "context": spec.context,
        "discrete": spec.head == "categorical",
        UNITS_KEY: asdict(checkpoint.acting),
    }
    contents = (
        safetensors.numpy.save(_weights(checkpoint.weights, spec), {"format": "pt"}),
        json.dumps(config, indent=2).encode(),
        _model_card(checkpoint, spec).encode(),
    )
    for name, content in zip(FILE_NAMES, contents, strict=True):
        with atomic_write(folder / name) as file:
            file.write(content)


def _expressible(checkpoint: Checkpoint) -> ModelSpec:
    if not isinstance(spec := checkpoint.model, ModelSpec):
        raise ValueError(f"transformers cannot express a {spec.title}")
    plain, acting = vars(ModelSpec((1,), 1)), checkpoint.acting
    lacking = [name for name, x in vars(spec).items() if name not in _FREE and x != plain[name]]
    lacking += ["horizon"] * bool(acting.horizon)
    lacking += ["sample"] * (acting.sample and spec.head == "gaussian")
    if lacking:
        stored = vars(spec) | vars(acting)
        listed = (x if isinstance(stored[x], tuple) else f"{x}={stored[x]}" for x in lacking)
        raise ValueError(
            f"transformers' Decision Transformer cannot express this model's {', '.join(listed)}. "
            "ONNX (--to onnx) holds more kinds of model"
        )
    return spec


def _weights(own: Weights, spec: ModelSpec) -> Weights:
    def zeros(*shape: int) -> Any:
        return np.zeros(shape, np.float32)

    # A Gaussian head's first rows are its means.
    weights = {
        f"predict_action.0.{x}": own[f"head.{x}"][: spec.n_actions] for x in ("weight", "bias")
    }
    for part in ("weight", "bias"):
        weights |= {
            f"{theirs}.{part}": own[f"{ours}.{part}"] for ours, theirs in EMBEDDINGS.items()
        }
        for layer in range(spec.n_layers):
            for ours, theirs in GPT2_BLOCKS.items():  # GPT-2 stores its matrices transposed.
                weights[f"encoder.{theirs}.{part}".format(layer)] = own[
                    f"{ours}.{part}".format(layer)
                ].T
    weights["embed_timestep.weight"] = own.get("timesteps", zeros(1, spec.width))
    # The rest plays no part in choosing an action.
    weights["encoder.wte.weight"] = zeros(1, spec.width)
    weights["encoder.wpe.weight"] = zeros(3 * spec.context, spec.width)
    for name, size in (("predict_state", spec.state_size), ("predict_return", 1)):
        weights |= {f"{name}.weight": zeros(size, spec.width), f"{name}.bias": zeros(size)}
    return {name: np.ascontiguousarray(weight) for name, weight in weights.items()}


def _model_card(checkpoint: Checkpoint, spec: ModelSpec) -> str:
    acting, action = checkpoint.acting, checkpoint.acting.action_space_for(spec)
    names = [
        "target_return",
        "return_scale",
        "return_low",
        "return_high",
        "state_mean",
        "state_std",
    ]
    names += ["state_low", "state_high", "observation_names", "action_names", "env_id"]
    if not action.all_choices:
        names += ["action_offset", "action_scale", "action_low", "action_high"]
    # As JSON in a code block, a user's names cannot be taken for markup.
    lines = (
        f"{name} = {json.dumps(value, ensure_ascii=False)}"
        for name in names
        if (value := getattr(acting, name)) not in (None, ())
    )
    template = Template(Path(__file__).with_name("model_card.md").read_text("utf-8"))
    return template.substitute(
        size=f"{sum(map(math.prod, spec.weight_shapes().values())):,}",
        context=spec.context,
        observations=describe(acting.observation_spaces(spec)),
        actions=action,
        units="\n".join(lines),
        decide=_decision(action),
    )


def _decision(action: Space) -> str:
    """The card's code from the model's `output` to the `action` and what is `fed_back`."""
    if action.all_choices:
        lines = [
            f"parts = output.split({list(action.all_choices)})  # the logits of each value",
            "fed_back = torch.cat([torch.eye(len(x))[x.argmax()] for x in parts])",
            f"first_choices = torch.tensor({list(action.all_starts)})",
            "action = first_choices + torch.stack([x.argmax() for x in parts])",
        ]
    else:
        lines = [
            'offset, scale = unit("action_offset"), unit("action_scale")',
            'action = clip(offset + scale * output, "action")',
            'fed_back = (action - offset) / scale if units["feed_back_clipped"] else output',
        ]
    return "\n        ".join([*lines, f"action = action.reshape({action.shape}).numpy()"])
