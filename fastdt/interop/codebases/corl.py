"""`dt_checkpoint.pt` of CORL, with the `config.yaml` next to it."""

from fastdt._util.plain_data import convert as as_type
from fastdt.checkpoint import Checkpoint
from fastdt.interop.config import Config, ConfigFile
from fastdt.interop.facts import UNITS, Facts
from fastdt.interop.state_dict import StateDict, spec_for
from fastdt.spec import ActingSpec

CONFIG_FILE = ConfigFile(
    "config.yaml",
    sizes=("embedding_dim", "num_layers", "seq_len"),
    settings=("num_heads", "seq_len", "reward_scale", "max_action", "target_returns"),
)
_LAYERS = {
    "embed_return": "return_emb",
    "embed_state.project": "state_emb",
    "embed_action": "action_emb",
    "embed_norm": "emb_norm",
    "blocks.{}.attention_norm": "blocks.{}.norm1",
    "blocks.{}.attention_out": "blocks.{}.attention.out_proj",
    "blocks.{}.mlp_norm": "blocks.{}.norm2",
    "blocks.{}.mlp_in": "blocks.{}.mlp.0",
    "blocks.{}.mlp_out": "blocks.{}.mlp.2",
    "final_norm": "out_norm",
    "head": "action_head.0",
}


def recognises(tensors: StateDict) -> bool:
    return "blocks.0.attention.in_proj_weight" in tensors and "state_emb.weight" in tensors


def convert(tensors: StateDict, facts: Facts) -> Checkpoint:
    config = Config.of(facts.pop("config", {}))
    dropped = facts.dropped_embeddings()  # such a fork's mask may have 2 or 3 rows for a step
    if not dropped and (mask := tensors.shape("blocks.0.causal_mask")):
        config.check_sizes(seq_len=mask[-1] // 3)
        facts.add_stored(context=mask[-1] // 3)
    if multiplier := config.read("reward_scale", float):
        facts.add_stored(return_scale=1 / multiplier)
    facts.add_stored(
        n_heads=config.read("num_heads", int),
        context=config.read("seq_len", int),
        max_action=config.read("max_action", float),
        target_return=next(iter(config.read("target_returns", tuple[float, ...], ())), None),
        state_mean=tensors.beside.get("state_mean"),
        state_std=tensors.beside.get("state_std"),
    )
    facts.require("CORL", "n_heads", "context", *UNITS, "max_action")

    weights = tensors.layers(_LAYERS, without=dropped)
    weights["timesteps"] = tensors.take("timestep_emb.weight", 2)
    for i in range(sum(name.endswith("mlp_in.bias") for name in weights)):
        weights[f"blocks.{i}.qkv.weight"] = tensors.take(f"blocks.{i}.attention.in_proj_weight", 2)
        weights[f"blocks.{i}.qkv.bias"] = tensors.take(f"blocks.{i}.attention.in_proj_bias", 1)
    tensors.finish(r"blocks\.\d+\.causal_mask")
    spec = spec_for(weights, n_heads=facts["n_heads"], activation="gelu")
    config.check_sizes(embedding_dim=spec.width, num_layers=spec.n_layers)

    max_action = as_type("max_action", facts.pop("max_action"), float)
    if not 0 < max_action < 1e12:
        raise ValueError(f"max_action must be positive and below 1e12, not {max_action}")
    if spec.action_token:
        weights["embed_action.weight"] *= max_action  # it reads past actions after scaling
    return Checkpoint(spec, ActingSpec(action_scale=(max_action,)), weights)
