"""Runs another codebase's live model on fastdt's engine, behind its own methods."""

from typing import Any

from torch import nn

from fastdt.interop.accelerate.adapter import Adapter
from fastdt.interop.accelerate.corl import Corl
from fastdt.interop.accelerate.d3rlpy import D3rlpy
from fastdt.interop.accelerate.huggingface import Transformers
from fastdt.interop.accelerate.kzl_atari import KzlAtari
from fastdt.interop.accelerate.kzl_gym import KzlGym
from fastdt.interop.accelerate.min_dt import MinDt
from fastdt.interop.accelerate.online_dt import OnlineDt
from fastdt.interop.accelerate.stand_in import StandIn
from fastdt.interop.accelerate.torchrl import TorchRl

__all__ = ["accelerate"]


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


def accelerate[Model](model: Model, *, frozen: bool = False, enabled: bool = True) -> Model:
    """Makes a Decision Transformer's evaluation calls faster, in place, and returns it.

    Its methods keep their arguments and results: see docs/other-codebases.md.

    Args:
        model: one from a supported codebase, or a module or d3rlpy wrapper that holds one.
        frozen: True promises that the model will not change, so calls skip the check of its
            weights and attributes. If it does change, call `accelerate` again.
        enabled: False undoes it.

    Raises:
        TypeError: it is from no supported codebase.
        ValueError: fastdt cannot reproduce it. It then runs its own code, as before.
    """
    found = _find(model)
    _undo(found)
    for target, kind in found if enabled else ():
        try:
            StandIn(target, kind, frozen).apply()
        except BaseException as error:
            _undo(found)
            if not isinstance(error, ValueError):
                raise
            message = f"cannot accelerate {type(target).__name__}: {error}"
            raise ValueError(message) from error.__cause__
    return model


def _undo(found: list[tuple[Any, type[Adapter]]]) -> None:
    for target, _ in found:
        if stand_in := StandIn.of(target):
            stand_in.undo()


def _find(model: Any) -> list[tuple[Any, type[Adapter]]]:
    parts = (
        list(model.modules()) if isinstance(model, nn.Module) else [getattr(model, "algo", model)]
    )
    if any(hasattr(part, "_orig_mod") for part in parts):
        raise ValueError("cannot accelerate what torch.compile returns: pass the plain model")
    kinds = (next((kind for kind in _ADAPTERS if kind.recognises(part)), None) for part in parts)
    if found := [(part, kind) for part, kind in zip(parts, kinds, strict=True) if kind]:
        return found
    raise TypeError(
        f"{type(model).__name__} is not a Decision Transformer from "
        f"{', '.join(kind.codebase for kind in _ADAPTERS)}, and holds none"
    )
