"""Attributes that each call changes and that traced code never reads, such as attention maps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastdt.compiler.tracing.trace import UnsupportedError


class Attribute(NamedTuple):
    layer: nn.Module
    name: str


@contextmanager
def removed(attributes: Sequence[Attribute]) -> Iterator[None]:
    """Afterwards they are as they were, whatever was written to them meanwhile."""
    values = [
        (layer, name, vars(layer).pop(name)) for layer, name in attributes if name in vars(layer)
    ]
    try:
        yield
    finally:
        for layer, name in attributes:
            vars(layer).pop(name, None)
        for layer, name, value in values:
            vars(layer)[name] = value


@contextmanager
def unreadable(attributes: Sequence[Attribute]) -> Iterator[None]:
    """As `removed`, and reading one before it is written raises an error, even with a default."""

    def read(name: str, layer: nn.Module) -> Any:
        if name not in vars(layer):
            raise UnsupportedError(f"it keeps state between calls: it reads {name}, which changes")
        return vars(layer)[name]

    def write(name: str, layer: nn.Module, value: Any) -> None:
        vars(layer)[name] = value

    classes = {layer: type(layer) for layer, _ in attributes}
    for layer, name in attributes:
        guarded = {name: property(partial(read, name), partial(write, name))}
        layer.__class__ = type(type(layer).__name__, (type(layer),), guarded)
    try:
        with removed(attributes):
            yield
    finally:
        for layer, kind in classes.items():
            layer.__class__ = kind


class Deferred(Tensor):
    """A tensor whose values are computed when any function is first applied to it."""

    compute: Callable[[], Tensor | None]  # which gives None if it no longer can

    @classmethod
    def of(cls, compute: Callable[[], Tensor | None]) -> Tensor:
        tensor = torch.empty(0).as_subclass(cls)
        tensor.compute = compute
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def values(deferred: Deferred) -> Tensor:
            if (tensor := deferred.compute()) is not None:
                return tensor
            if func.__name__ in ("__deepcopy__", "__reduce_ex__"):  # the model can still be saved
                return torch.empty(0)
            raise RuntimeError(
                "fastdt computes the tensors that a call leaves in attributes when they are first "
                "used, and the model has changed since that call. Use this one before the change"
            )

        args, kwargs = tree_map_only(cls, values, (args, kwargs or {}))
        return func(*args, **kwargs)
