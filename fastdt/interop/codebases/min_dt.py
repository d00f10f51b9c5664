"""State dicts of nikhilbarhate99/min-decision-transformer."""

from fastdt.checkpoint import Checkpoint
from fastdt.interop.facts import UNITS, Facts
from fastdt.interop.state_dict import Names, StateDict, spec_for
from fastdt.spec import ActingSpec

_LAYERS: Names = {
    "embed_return": "embed_rtg",
    "embed_state.project": "embed_state",
    "embed_action": "embed_action",
    "embed_norm": "embed_ln",
    "blocks.{}.qkv": tuple(f"transformer.{{}}.attention.{part}_net" for part in "qkv"),
    "blocks.{}.attention_out": "transformer.{}.attention.proj_net",
    "blocks.{}.attention_norm": "transformer.{}.ln1",
    "blocks.{}.mlp_in": "transformer.{}.mlp.0",
    "blocks.{}.mlp_out": "transformer.{}.mlp.2",
    "blocks.{}.mlp_norm": "transformer.{}.ln2",
    "head": "predict_action.0",
}


def recognises(tensors: StateDict) -> bool:
    return "transformer.0.attention.q_net.weight" in tensors and "embed_state.weight" in tensors


def convert(tensors: StateDict, facts: Facts) -> Checkpoint:
    dropped = facts.dropped_embeddings()  # such a fork's mask may have 2 or 3 rows for a step
    if not dropped and (mask := tensors.shape("transformer.0.attention.mask")):
        facts.add_stored(context=mask[-1] // 3)
    facts.require("min-decision-transformer", "n_heads", "context", *UNITS)
    weights = tensors.layers(_LAYERS, without=dropped)
    weights["timesteps"] = tensors.take("embed_timestep.weight", 2)
    tensors.finish(r"predict_(state|rtg)\.(weight|bias)|transformer\.\d+\.attention\.mask")
    spec = spec_for(
        weights,
        n_heads=facts["n_heads"],
        head="tanh" if facts.flag("action_tanh") else "linear",
        activation="gelu",
        post_norm=True,
    )
    return Checkpoint(spec, ActingSpec(), weights)
