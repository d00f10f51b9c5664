"""Folders saved by transformers' `DecisionTransformerModel`."""

from fastdt.checkpoint import Checkpoint
from fastdt.interop.codebases import gpt2
from fastdt.interop.config import Config, ConfigFile
from fastdt.interop.facts import UNITS, Facts, activation
from fastdt.interop.state_dict import StateDict, spec_for
from fastdt.interop.transformers_export import UNITS_KEY
from fastdt.spec import ActingSpec

_ALIASES = {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
_DEFAULTS = {"n_head": 1, "activation_function": "relu", "action_tanh": True}
_MODEL_TYPE = "decision_transformer"

CONFIG_FILE = ConfigFile(
    "config.json",
    sizes=("state_dim", "act_dim", "hidden_size"),
    model_type=_MODEL_TYPE,
    settings=(
        *_DEFAULTS,
        *("num_attention_heads", "max_length", "layer_norm_epsilon", "is_causal"),
        *("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    ),
)


def recognises(tensors: StateDict) -> bool:
    return "encoder.wpe.weight" in tensors and "embed_state.weight" in tensors


def convert(tensors: StateDict, facts: Facts) -> Checkpoint:
    config = _as_transformers_reads(Config.of(facts.pop("config", {})))
    named = config.read("activation_function", str)
    facts.add_stored(
        n_heads=config.read("n_head", int),
        activation=None if named is None else activation(named),
        action_tanh=config.read("action_tanh", bool),
        context=config.get("max_length"),
    )
    acting, discrete = ActingSpec(), False
    if UNITS_KEY in config:  # fastdt exported it
        acting, discrete = config.read(UNITS_KEY, ActingSpec), config.read("discrete", bool)
        facts.add_stored(context=config.read("context", int))
    facts.require(
        "transformers", "n_heads", "activation", "context", *UNITS * (UNITS_KEY not in config)
    )

    weights = gpt2.read(tensors, facts, "encoder.")
    weights |= tensors.layers({"head": "predict_action.0"})
    weights["timesteps"] = tensors.take("embed_timestep.weight", 2)
    positions = tensors.take("encoder.wpe.weight", 2)
    tensors.finish(gpt2.UNUSED)
    spec = spec_for(
        weights,
        head="categorical" if discrete else "tanh" if facts.flag("action_tanh") else "linear",
        norm_eps=config.read("layer_norm_epsilon", float, 1e-5),
        **facts.among("n_heads", "activation"),
    )
    config.check_sizes(
        hidden_size=spec.width,
        n_layer=spec.n_layers,
        state_dim=spec.state_size,
        act_dim=spec.n_actions,
        max_ep_len=spec.n_timesteps,
    )
    checkpoint = Checkpoint(spec, acting, weights)  # checks the shapes used below
    if positions.shape[1] != spec.width:
        raise ValueError(f"the weight encoder.wpe.weight has shape {positions.shape}")

    # GPT-2's position table is still there, and every token gets its row 0.
    weights["embed_norm.bias"] += positions[0]
    scaled = config.read("scale_attn_weights", bool, True)
    by_layer = config.read("scale_attn_by_inverse_layer_idx", bool, False)
    for layer in range(spec.n_layers):
        factor = 1.0 if scaled else (spec.width // spec.n_heads) ** 0.5
        if by_layer:
            factor /= layer + 1
        for part in ("weight", "bias"):
            weights[f"blocks.{layer}.qkv.{part}"][: spec.width] *= factor
    return checkpoint


def _as_transformers_reads(config: Config) -> Config:
    """With its aliases resolved and, only in a config that is its own, its defaults filled in."""
    if not config.read("is_causal", bool, True):
        raise ValueError("its configuration has is_causal=false, which fastdt cannot reproduce")
    settings = {name: config[alias] for alias, name in _ALIASES.items() if alias in config}
    defaults = _DEFAULTS if config.get("model_type") == _MODEL_TYPE else {}
    config = Config(defaults | config | settings)
    # transformers 4 lists its defaults for generating text in every full config.
    if "num_beams" in config and config.get("max_length") == 20:
        del config["max_length"]
    return config
