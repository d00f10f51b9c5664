"""What the codebases that descend from kzl's GPT-2 Decision Transformer have in common."""

from fastdt.checkpoint import Weights
from fastdt.interop.facts import Facts
from fastdt.interop.state_dict import StateDict

_EMBEDDINGS = {
    "embed_return": "embed_return",
    "embed_state.project": "embed_state",
    "embed_action": "embed_action",
    "embed_norm": "embed_ln",
}
_GPT2 = {
    "blocks.{}.attention_norm": "h.{}.ln_1",
    "blocks.{}.qkv": "h.{}.attn.c_attn",
    "blocks.{}.attention_out": "h.{}.attn.c_proj",
    "blocks.{}.mlp_norm": "h.{}.ln_2",
    "blocks.{}.mlp_in": "h.{}.mlp.c_fc",
    "blocks.{}.mlp_out": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
}

# The other heads, the word table and the stored masks play no part in choosing an action.
UNUSED = (
    r"predict_(state|return)\.(weight|bias)"
    r"|(encoder\.|(transformer\.)+)(wte\.weight|h\.\d+\.attn\.(masked_)?bias)"
)


def read(tensors: StateDict, facts: Facts, gpt2: str, embeddings: str = "") -> Weights:
    """All but the positions and the head. `gpt2` and `embeddings` are those parts' prefixes."""
    names = {ours: embeddings + name for ours, name in _EMBEDDINGS.items()}
    weights = tensors.layers(names, without=facts.dropped_embeddings())
    blocks = {ours: gpt2 + name for ours, name in _GPT2.items()}
    return weights | tensors.layers(blocks, transposed=True)
