"""Attributes in which a call only leaves tensors behind, such as the last attention map."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Attribute(NamedTuple):
    namespace: dict[str, Any]  # a layer's
    name: str


@contextmanager
def removed(attributes: Sequence[Attribute]) -> Iterator[None]:
    """Meanwhile, code that reads one fails, and a check of the layers does not see them."""
    values = [
        (namespace, name, namespace.pop(name))
        for namespace, name in attributes
        if name in namespace
    ]
    try:
        yield
    finally:
        for namespace, name in attributes:
            namespace.pop(name, None)
        for namespace, name, value in values:
            namespace[name] = value


class Deferred(Tensor):
    """A tensor whose values are computed when any function is first applied to it."""

    compute: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor]) -> Tensor:
        tensor = torch.empty(0).as_subclass(cls)
        tensor.compute = compute
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda x: x.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)
