"""`model.pt` of facebookresearch/online-dt."""

from collections.abc import Mapping
from typing import Any

from fastdt.checkpoint import Checkpoint
from fastdt.interop.codebases import gpt2
from fastdt.interop.config import Config
from fastdt.interop.facts import UNITS, Facts, activation
from fastdt.interop.state_dict import StateDict, spec_for
from fastdt.spec import ActingSpec

_MARGIN = 1e-6  # by which its actions stay within the environment's bounds
_KZL_HEADS = ["predict_state.weight", "predict_action.0.weight", "predict_return.weight"]


def recognises(tensors: StateDict) -> bool:
    """Without its Gaussian head and its ordering it has kzl's weights, but ignores the timesteps.

    A state dict lists layers in the order of their creation, and online-dt creates the action head
    last. So kzl's order rules it out. Any other may come from sorting the names, or from a fork.
    """
    if "transformer.ln_f.weight" not in tensors:
        return False
    in_kzl_order = [name for name in tensors.names() if name in _KZL_HEADS] == _KZL_HEADS
    return is_certain(tensors) or ("predict_action.0.weight" in tensors and not in_kzl_order)


def is_certain(tensors: StateDict) -> bool:
    """Whether something in the checkpoint rules out kzl's model."""
    return (
        "predict_action.mu.weight" in tensors
        or "embed_ordering.weight" in tensors
        or _are_its_arguments(tensors.beside.get("args"))
    )


def _are_its_arguments(args: Any) -> bool:
    args = getattr(args, "__dict__", None) or args  # an argparse.Namespace
    return isinstance(args, Mapping) and {"eval_context_length", "ordering"} <= args.keys()


def convert(tensors: StateDict, facts: Facts) -> Checkpoint:
    if "config" in facts:
        args = Config.of(facts.pop("config"))
    else:
        args = Config.holding(tensors.beside.get("args", {}), "args")
    facts.add_stored(
        n_heads=args.get("n_head"),
        context=args.get("eval_context_length"),
        target_return=args.get("eval_rtg"),
    )
    if "activation_function" in args:
        facts.add_stored(activation=activation(args["activation_function"]))
    if "env" in args and _are_its_arguments(args):  # its script fixes the scale
        facts.add_stored(return_scale=1 if "antmaze" in str(args["env"]) else 1000)
    needed = "n_heads", "activation", "context", *UNITS, "action_low", "action_high"
    facts.require("online-dt", *needed, n_heads="4", context="5, its eval_context_length")

    weights = gpt2.read(tensors, facts, "transformer.")
    if "predict_action.mu.weight" in tensors:
        head = "gaussian"
        weights |= tensors.layers({"head": ("predict_action.mu", "predict_action.log_std")})
    else:
        head = "tanh" if facts.flag("action_tanh") else "linear"
        weights |= tensors.layers({"head": "predict_action.0"})
    if args.get("ordering", "embed_ordering.weight" in tensors):
        weights["timesteps"] = tensors.take("embed_ordering.weight", 2)
    tensors.finish(gpt2.UNUSED + r"|embed_timestep\.weight")  # stored, but never read
    spec = spec_for(weights, head=head, **facts.among("n_heads", "activation"))

    low, high = facts.take_action_bounds()
    ActingSpec(action_low=low, action_high=high).check_fits(spec)
    acting = ActingSpec(  # one range serves all dimensions
        action_low=(min(low) + _MARGIN,), action_high=(max(high) - _MARGIN,), feed_back_clipped=True
    )
    return Checkpoint(spec, acting, weights)
