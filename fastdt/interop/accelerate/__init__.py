"""Runs a live PyTorch model on fastdt's engine, behind its own methods."""

from inspect import getattr_static, isfunction
from typing import Any

from torch import nn

from fastdt.engines import Precision
from fastdt.interop.accelerate.adapter import Adapter
from fastdt.interop.accelerate.corl import Corl
from fastdt.interop.accelerate.d3rlpy import D3rlpy
from fastdt.interop.accelerate.huggingface import Transformers
from fastdt.interop.accelerate.kzl_atari import KzlAtari
from fastdt.interop.accelerate.kzl_gym import KzlGym
from fastdt.interop.accelerate.min_dt import MinDt
from fastdt.interop.accelerate.online_dt import OnlineDt
from fastdt.interop.accelerate.patch import Patch
from fastdt.interop.accelerate.self_check import TOLERANCES
from fastdt.interop.accelerate.torchrl import TorchRl

__all__ = ["accelerate", "explain"]


# online-dt comes before kzl's gym model, whose layers it also has.
_ADAPTERS: tuple[type[Adapter], ...] = (
    Transformers,
    OnlineDt,
    KzlGym,
    KzlAtari,
    MinDt,
    Corl,
    D3rlpy,
    TorchRl,
)


def accelerate[Model](
    model: Model, *, precision: Precision = "float32", frozen: bool = False, enabled: bool = True
) -> Model:
    """Makes a Decision Transformer's evaluation calls faster, in place, and returns it.

    Its methods keep their arguments and results: see docs/other-codebases.md. A call that cannot
    be compiled runs the model's own code, and `explain` says why.

    Args:
        model: any PyTorch module that maps a window of steps to its results, a module that holds
            one, or a d3rlpy algorithm or wrapper.
        precision: "int16", "bfloat16" or "int8" trades some accuracy for speed.
        frozen: True promises that the model will not change, so calls skip the check of its
            weights and attributes. If it does change, call `accelerate` again.
        enabled: False undoes it.

    Raises:
        TypeError: it is neither a module nor from d3rlpy.
        ValueError: it comes from `torch.compile`, or from d3rlpy with parts that fastdt lacks,
            or the CPU has no such precision.
    """
    if not (isinstance(precision, str) and precision in TOLERANCES):
        raise ValueError(f"precision must be one of {', '.join(TOLERANCES)}, not {precision!r}")
    parts = _parts(model)
    for patch in _patches(model):
        patch.undo()
    if not enabled:
        return model
    patches = list[Patch]()
    for part in parts:
        if adapter := next((kind for kind in _ADAPTERS if kind.recognises(part)), None):
            try:
                patches.append(Patch(part, adapter.methods, adapter, frozen, precision))
            except ValueError as error:  # a fork, which tracing may follow
                if not isinstance(part, nn.Module):
                    raise ValueError(
                        f"cannot accelerate {type(part).__name__}: {error}"
                    ) from error.__cause__
    if not patches:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"{type(model).__name__} is neither a PyTorch module nor an algorithm of d3rlpy"
            )
        patches = [
            Patch(part, _public_methods(part), None, frozen, precision)
            for part in _whole_networks(model)
        ]
    for patch in patches:
        patch.family = patches
    return model


def explain(model: Any) -> str:
    """Which of an accelerated model's calls run on fastdt's engine, and why the others do not."""
    patches = _patches(model)
    lines = [f"{patch.name}: {line}" for patch in patches for line in patch.report()]
    return "\n".join(lines) or (
        "it has had no evaluation call yet" if patches else "it is not accelerated"
    )


def _parts(model: Any) -> list[Any]:
    parts = (
        list(model.modules()) if isinstance(model, nn.Module) else [getattr(model, "algo", model)]
    )
    if any(hasattr(part, "_orig_mod") for part in parts):
        raise ValueError("cannot accelerate what torch.compile returns: pass the plain model")
    return parts


def _patches(model: Any) -> list[Patch]:
    return [patch for part in _parts(model) if (patch := Patch.of(part))]


def _whole_networks(module: nn.Module) -> list[nn.Module]:
    """The module, and those within it that can be traced where it cannot, as when it samples.

    Such a part holds a stack of layers, and is not itself a layer in a stack.
    """
    stacks = nn.ModuleList, nn.Sequential

    def holds_a_stack(part: nn.Module) -> bool:
        return any(
            isinstance(x, stacks) and any(layer._modules for layer in x) for x in part.modules()
        )

    inner = [x for x in module.children() if not isinstance(x, stacks) and holds_a_stack(x)]
    return list(dict.fromkeys([module, *(x for part in inner for x in _whole_networks(part))]))


def _public_methods(module: nn.Module) -> list[str]:
    own = (
        base
        for base in type(module).__mro__
        if base.__module__.split(".")[0] not in ("torch", "transformers")
    )
    names = (
        name
        for base in own
        for name in vars(base)
        if not (name[0] == "_" or hasattr(nn.Module, name))
    )
    return [
        "forward",
        *{name: None for name in names if isfunction(getattr_static(type(module), name))},
    ]
