"""The configuration, the transformer and its position embeddings."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastdt._util.plain_data import check_range, whole_number
from fastdt._util.plain_data import convert as as_type
from fastdt.checkpoint import Checkpoint, Weights
from fastdt.interop.codebases.d3rlpy.encoders import read_encoder
from fastdt.interop.codebases.d3rlpy.scalers import read_scalers
from fastdt.interop.config import Config, ConfigFile
from fastdt.interop.facts import Facts, activation
from fastdt.interop.state_dict import Names, StateDict, spec_for
from fastdt.models import DecisionTransformer
from fastdt.models.layers import ACTIVATIONS
from fastdt.spec import ActingSpec, ModelSpec

CONFIG_FILE = ConfigFile("params.json", sizes=("observation_shape", "action_size"), settings=())
_BLOCK = "_gpt2._transformer.{}."
_LAYERS: Names = {
    "embed_return": "_rtg_embed",
    "blocks.{}.attention_norm": _BLOCK + "_layer_norm1",
    "blocks.{}.qkv": tuple(f"{_BLOCK}_attention._{part}" for part in "qkv"),
    "blocks.{}.attention_out": _BLOCK + "_attention._proj",
    "blocks.{}.mlp_norm": _BLOCK + "_layer_norm2",
    "blocks.{}.mlp_in": _BLOCK + "_mlp._l1",
    "blocks.{}.mlp_out": _BLOCK + "_mlp._l2",
    "final_norm": "_gpt2._layer_norm",
}
_CONTINUOUS = {"embed_action": "_action_embed", "embed_norm": "_embed_ln", "head": "_output"}
_TYPES = ("decision_transformer", "discrete_decision_transformer")

# The releases that changed the actions of the same weights.
_OLDEST = (2, 2)
_MASKS_PADDING = (2, 8)
_GLOBAL_TABLE = "_position_encoding._global_position_embedding"


def recognises(tensors: StateDict) -> bool:
    return "_gpt2._layer_norm.weight" in tensors and "_rtg_embed.weight" in tensors


def convert(tensors: StateDict, facts: Facts) -> Checkpoint:
    config = _config(tensors, facts)
    kind, params = config.section("config")["type"], config.section("config").section("params")
    if kind not in _TYPES:
        raise ValueError(f"its algorithm is {kind!r}, not {' or '.join(_TYPES)}")
    masks_padding = _masks_padding(tensors, facts, params)
    facts.add_stored(context=as_type("context_size", params["context_size"], int))

    weights, options = read_encoder(tensors, config["observation_shape"], params)
    weights |= tensors.layers(_LAYERS)
    if discrete := kind.startswith("discrete"):
        weights |= tensors.discrete_actions("_action_embed", "_output")
        embed_activation = activation(params["embed_activation_type"])
        options |= {"head": "categorical", "embed_activation": embed_activation}
    else:
        weights |= tensors.layers(_CONTINUOUS)
    table, slots = _positions(tensors, params, as_type("context", facts["context"], int))
    weights |= slots | {"timesteps": table[1:]}  # it counts steps from 1
    tensors.finish(r"_gpt2\._transformer\.\d+\._attention\._mask|_encoder\..*num_batches_tracked")
    if slots:
        options |= {"shared_timestep": True, "slots": "from_end"}
    spec = spec_for(
        weights,
        n_heads=params["num_heads"],
        context=facts["context"],
        activation=activation(params["activation_type"]),
        norm_eps=0.003,
        **options,
    )
    config.check_sizes(action_size=spec.n_actions)
    params.check_sizes(num_layers=spec.n_layers)

    # The weights confirm the stated shapes before the scalers are expanded to them.
    checkpoint = Checkpoint(spec, ActingSpec(), weights)
    acting, return_sign, return_shift = read_scalers(params, spec)
    checkpoint = replace(checkpoint, acting=replace(acting, sample=discrete))
    weights["embed_return.bias"] += return_shift * weights["embed_return.weight"][:, 0]
    weights["embed_return.weight"] *= return_sign
    return checkpoint if masks_padding else _attending_to_padding(checkpoint, facts, table[0])


def _config(tensors: StateDict, facts: Facts) -> Config:
    if "config" in facts:
        return Config.of(facts.pop("config"))
    if "config" in tensors.beside:
        return Config.from_json(tensors.beside["config"], "its configuration")
    raise ValueError(
        "these d3rlpy weights come without their encoder's and scalers' settings. Save both with "
        "algo.save('model.d3'), or pass the run's params.json as the fact config"
    )


def _masks_padding(tensors: StateDict, facts: Facts, params: Config) -> bool:
    """Whether the d3rlpy that trained the weights did. Only `.d3` files name their release."""
    version = facts.pop("d3rlpy_version", tensors.beside.get("version"))
    found = re.match(r"(\d{1,9})\.(\d{1,9})", str(version))
    if not found:
        if version is not None:
            raise ValueError(f"d3rlpy_version must be a release such as '2.8.1', not {version!r}")
        # 2.7 added compile_graph, and writes the same files as 2.8.
        if "padded_context" in facts or "compile_graph" not in params:
            return False
        if "transformer" in tensors.beside:  # save_model's file, and not a live module's weights
            raise ValueError(
                "d3rlpy 2.7 attends to its padding and 2.8 does not, but save_model's file names "
                "no release. Pass the fact d3rlpy_version, such as '2.8.1'"
            )
        return True
    release = tuple(map(int, found.groups()))
    if release < _OLDEST:
        raise ValueError(f"d3rlpy {found[0]} wrote it, and fastdt reads files from 2.2 on")
    return release >= _MASKS_PADDING and "padded_context" not in facts


def _positions(
    tensors: StateDict, params: Config, context: int
) -> tuple[NDArray[np.float32], Weights]:
    """The rows for timesteps 0 to `max_timestep`, and the slots of `global` positions."""
    slots: Weights = {}
    kind = params["position_encoding_type"]
    if kind == "simple":
        table = tensors.take("_position_encoding._embed.weight", 2)
    elif kind == "global":
        if f"{_GLOBAL_TABLE}._parameter" in tensors:  # before 2.5
            table = tensors.table(f"{_GLOBAL_TABLE}._parameter")
        else:
            table = tensors.take(f"{_GLOBAL_TABLE}.weight", 2)
        rows = tensors.table("_position_encoding._block_position_embedding._parameter")
        # It has three rows for each step, but uses one, for all three of the step's tokens.
        n_steps = whole_number("context_size", params["context_size"], 1, len(rows))
        check_range("context", context, 1, n_steps)
        slots = {"slots": rows[n_steps - context : n_steps].repeat(3, axis=0)}
    else:
        raise ValueError(f"position_encoding_type is {kind!r}, not 'simple' or 'global'")
    last = whole_number("max_timestep", params["max_timestep"], 1, len(table) - 1)
    return table[: last + 1], slots


@torch.no_grad()
def _attending_to_padding(
    checkpoint: Checkpoint, facts: Facts, first_row: NDArray[np.float32]
) -> Checkpoint:
    """Short windows are filled with raw zeros at timestep 0, which pass through the scalers."""
    spec = checkpoint.spec(ModelSpec)
    units = replace(checkpoint.acting, **facts.among("state_mean", "state_std", "return_scale"))
    units.check_fits(spec)
    model = DecisionTransformer.from_checkpoint(checkpoint)
    assert model.embed_return is not None and model.embed_action is not None

    def batch(values: Any, *shape: int) -> torch.Tensor:
        return torch.tensor(np.resize(values, (1, 1, *shape)), dtype=torch.float32)

    zero = max(0.0, units.return_low or 0.0) + min(0.0, units.return_high or 0.0)  # clipped
    state = -np.divide(units.state_mean, units.state_std)
    action = -np.divide(units.action_offset, units.action_scale)
    if spec.head == "categorical":
        action = np.eye(1, spec.n_actions)
    tokens = torch.cat(
        [
            model.embed_return(batch(zero / units.return_scale, 1)),
            model.embed_state(batch(state, *spec.state_shape)),
            model.embed_action(batch(action, spec.n_actions)),
        ],
        dim=1,
    )
    padding = ACTIVATIONS[spec.embed_activation](tokens)[0].numpy()
    if not spec.shared_timestep:
        padding += first_row
    spec = replace(spec, padded_context=spec.context)
    return Checkpoint(spec, checkpoint.acting, checkpoint.weights | {"padding": padding})
