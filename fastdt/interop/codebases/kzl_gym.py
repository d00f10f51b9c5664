"""State dicts of the gym model in kzl/decision-transformer."""

from fastdt.checkpoint import Checkpoint
from fastdt.interop.codebases import gpt2, online_dt
from fastdt.interop.facts import UNITS, Facts
from fastdt.interop.state_dict import StateDict, spec_for
from fastdt.spec import ActingSpec


def recognises(tensors: StateDict) -> bool:
    return (
        "transformer.ln_f.weight" in tensors
        and "predict_action.0.weight" in tensors
        and not online_dt.is_certain(tensors)
    )


def convert(tensors: StateDict, facts: Facts) -> Checkpoint:
    facts.require("kzl gym", "n_heads", "activation", "context", *UNITS)
    weights = gpt2.read(tensors, facts, "transformer.")
    weights |= tensors.layers({"head": "predict_action.0"})
    weights["timesteps"] = tensors.take("embed_timestep.weight", 2)
    tensors.finish(gpt2.UNUSED)
    head = "tanh" if facts.flag("action_tanh") else "linear"
    spec = spec_for(weights, head=head, **facts.among("n_heads", "activation"))
    return Checkpoint(spec, ActingSpec(), weights)
