"""State dicts of the Atari model in kzl/decision-transformer."""

from fastdt.checkpoint import Checkpoint
from fastdt.interop.facts import Facts
from fastdt.interop.state_dict import Names, StateDict, spec_for
from fastdt.spec import ATARI_CONVS, ATARI_EMBEDDING, ActingSpec

_LAYERS: Names = {
    "embed_state.convs.0": "state_encoder.0",
    "embed_state.convs.1": "state_encoder.2",
    "embed_state.convs.2": "state_encoder.4",
    "embed_state.project": "state_encoder.7",
    "embed_return": "ret_emb.0",
    "blocks.{}.attention_norm": "blocks.{}.ln1",
    "blocks.{}.qkv": ("blocks.{}.attn.query", "blocks.{}.attn.key", "blocks.{}.attn.value"),
    "blocks.{}.attention_out": "blocks.{}.attn.proj",
    "blocks.{}.mlp_norm": "blocks.{}.ln2",
    "blocks.{}.mlp_in": "blocks.{}.mlp.0",
    "blocks.{}.mlp_out": "blocks.{}.mlp.2",
    "final_norm": "ln_f",
}


def recognises(tensors: StateDict) -> bool:
    return "global_pos_emb" in tensors and "state_encoder.0.weight" in tensors


def convert(tensors: StateDict, facts: Facts) -> Checkpoint:
    facts.require("kzl Atari", "n_heads", n_heads="8")
    weights = tensors.layers(_LAYERS, without=facts.dropped_embeddings())
    weights |= tensors.discrete_actions("action_embeddings.0", "head")
    weights["timesteps"] = tensors.table("global_pos_emb")
    slots = tensors.table("pos_emb")  # [3K + 1, D]
    tensors.finish(r"tok_emb\.weight|blocks\.\d+\.attn\.mask")
    if not facts.flag("action_token"):
        del weights["embed_action.weight"], weights["embed_action.bias"]
    facts.add_stored(context=len(slots) // 3)
    spec = spec_for(
        weights,
        state_shape=(4, 84, 84),
        convs=ATARI_CONVS,
        head="categorical",
        activation="gelu",
        **ATARI_EMBEDDING,
        **facts.among("n_heads", "context"),
    )
    if spec.context > len(slots) // 3:
        raise ValueError(f"context is {spec.context}, but pos_emb covers {len(slots) // 3} steps")
    weights["slots"] = slots[: spec.context * spec.tokens_per_step]
    return Checkpoint(spec, ActingSpec(state_std=(255,), whole_returns=True, sample=True), weights)
