"""What the codebases that descend from kzl's GPT-2 Decision Transformer have in common."""

from fastdt.checkpoint import Weights
from fastdt.interop.facts import Facts
from fastdt.interop.layer_names import EMBEDDINGS, GPT2_BLOCKS
from fastdt.interop.state_dict import StateDict

# The other heads, the word table and the stored masks play no part in choosing an action.
UNUSED = (
    r"predict_(state|return)\.(weight|bias)"
    r"|(encoder\.|(transformer\.)+)(wte\.weight|h\.\d+\.attn\.(masked_)?bias)"
)


def read(tensors: StateDict, facts: Facts, gpt2: str, embeddings: str = "") -> Weights:
    """All but the positions and the head. `gpt2` and `embeddings` are those parts' prefixes."""
    names = {ours: embeddings + name for ours, name in EMBEDDINGS.items()}
    weights = tensors.layers(names, without=facts.dropped_embeddings())
    blocks = {ours: gpt2 + name for ours, name in GPT2_BLOCKS.items()}
    return weights | tensors.layers(blocks, transposed=True)
