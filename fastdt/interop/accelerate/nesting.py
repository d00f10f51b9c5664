"""Takes the tensors out of a call's arguments or results, and puts others in their places."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from enum import Enum
from types import FunctionType, MemberDescriptorType, NoneType
from typing import Any
from weakref import ReferenceType

import torch
from torch import Tensor, nn

from fastdt.compiler.tracing.trace import UnsupportedError

Rebuild = Callable[[Sequence[Tensor]], Any]

_IMMUTABLE = {NoneType, bool, int, float, str, torch.Size, torch.dtype, torch.device}
_SHARED = slice, Enum, type, FunctionType, ReferenceType, nn.Module


def describe(value: Any, tensors: list[Tensor]) -> Any:
    """All about some arguments but their tensors' values. It adds the tensors to the list."""
    kind = type(value)
    if kind is Tensor or kind is nn.Parameter:
        tensors.append(value)
        return value.shape, value.dtype, value.device
    if kind in _IMMUTABLE or isinstance(value, Enum):
        return kind, value
    if kind is slice and not {*map(type, (value.start, value.stop, value.step))} - _IMMUTABLE:
        return value
    if isinstance(value, tuple | list):
        return kind, *[describe(item, tensors) for item in value]
    if kind in (dict, OrderedDict):
        return kind, *[(key, describe(item, tensors)) for key, item in value.items()]
    raise UnsupportedError(f"it is given a {kind.__name__}, which is no tensor, number or text")


def template(value: Any, tensors: list[Tensor]) -> Rebuild:
    """Adds `value`'s tensors to the list. The result makes a copy of it from another such list.

    Objects such as dataclasses and distributions are copied attribute by attribute.
    """
    kind = type(value)
    if kind is Tensor or kind is nn.Parameter:
        index = len(tensors)
        tensors.append(value)
        return lambda new: new[index]
    if kind in _IMMUTABLE or isinstance(value, _SHARED):
        return lambda _: value
    if isinstance(value, tuple | list):
        parts, make = [template(item, tensors) for item in value], getattr(kind, "_make", kind)
        return lambda new: make([part(new) for part in parts])
    base: Any = next((x for x in (OrderedDict, dict) if isinstance(value, x)), object)
    slots = [
        name
        for each in kind.__mro__
        for name, x in vars(each).items()
        if type(x) is MemberDescriptorType
    ]
    if kind is not dict and (
        kind.__new__ is not base.__new__ or not (slots or hasattr(value, "__dict__"))
    ):
        raise UnsupportedError(f"it returns a {kind.__name__}, which is not made of tensors")
    named = getattr(value, "__dict__", {}) | {
        x: getattr(value, x) for x in slots if hasattr(value, x)
    }
    items, attributes = (
        [(key, template(item, tensors)) for key, item in pairs]
        for pairs in (() if base is object else base.items(value), named.items())
    )

    store: Any = object.__setattr__ if slots else _store_in_dict

    def rebuild(new: Sequence[Tensor]) -> Any:
        copy = base.__new__(kind)
        for key, part in items:
            base.__setitem__(copy, key, part(new))
        for name, part in attributes:
            store(copy, name, part(new))
        return copy

    return rebuild


def tensors_in(value: Any) -> list[Tensor]:
    template(value, tensors := list[Tensor]())
    return tensors


def _store_in_dict(target: Any, name: str, value: Any) -> None:
    vars(target)[name] = value
