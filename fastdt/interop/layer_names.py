"""The names that kzl's Decision Transformer and its descendants have for fastdt's layers."""

EMBEDDINGS = {
    "embed_return": "embed_return",
    "embed_state.project": "embed_state",
    "embed_action": "embed_action",
    "embed_norm": "embed_ln",
}
GPT2_BLOCKS = {
    "blocks.{}.attention_norm": "h.{}.ln_1",
    "blocks.{}.qkv": "h.{}.attn.c_attn",
    "blocks.{}.attention_out": "h.{}.attn.c_proj",
    "blocks.{}.mlp_norm": "h.{}.ln_2",
    "blocks.{}.mlp_in": "h.{}.mlp.c_fc",
    "blocks.{}.mlp_out": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
}
