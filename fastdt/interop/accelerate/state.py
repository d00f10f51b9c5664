"""The Python objects that a model's code can reach: attributes, globals and closures."""

import random
import sys
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fastdt.interop.accelerate.attributes import Attribute

_LIBRARIES = {*sys.stdlib_module_names, "fastdt", "numpy", "torch", "transformers"}
_MAX_PLACES = 200_000  # a model may hold a whole dataset


class _Place(NamedTuple):
    """A variable, or an attribute of anything but a layer."""

    name: str
    read: Callable[[], Any]
    value: Any


class ReachableState:
    """What they hold now, so that a later change can be named."""

    def __init__(self, model: nn.Module) -> None:
        self._places, self._items = list[_Place](), list[tuple[str, Any, list[Any]]]()
        self._layers = list[tuple[nn.Module, dict[str, Any]]]()
        self._generators = _random_states()
        seen, waiting = set[int](), deque[tuple[str, Any]]([("the model", model)])
        while waiting and len(seen) < _MAX_PLACES:
            name, value = waiting.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, dict | list | set | deque | tuple):
                self._items.append((name, value, items := _items_of(value)))
                waiting += ((name, item) for item in items[:_MAX_PLACES])
            if isinstance(value, nn.Module):
                self._layers.append((value, dict(vars(value))))
                waiting += vars(value).items()
            elif isinstance(value, SimpleNamespace) or _is_users(type(value)):
                waiting.append((name, getattr(value, "__dict__", None)))
            for key, read in _places_in(value):
                self._places.append(place := _Place(key, read, read()))
                waiting.append((key, place.value))
            if _is_users(type(value)):
                waiting += (
                    x for base in filter(_is_users, type(value).__mro__) for x in vars(base).items()
                )

    def written_attributes(self) -> list[Attribute]:
        """The layers' attributes that now hold other objects."""
        return [
            Attribute(vars(layer), name)
            for layer, old in self._layers
            for name, value in vars(layer).items()
            if name not in old or old[name] is not value
        ]

    def other_change(self) -> str | None:
        if _random_states() != self._generators:
            return "the state of a random generator"
        for place in self._places:
            if place.read() is not place.value:
                return place.name
        for name, container, items in self._items:
            if [*map(id, _items_of(container))] != [*map(id, items)]:
                return f"what {name} holds"
        return None

    def outside_layers(self, names: Container[str]) -> list[tuple[Callable[[], Any], Any]]:
        """How to read each variable that has one of these names, and its value."""
        return [(x.read, x.value) for x in self._places if x.name in names]


@contextmanager
def names_in_use() -> Iterator[set[str]]:
    """Collects the attributes and variables that the user's code names, in functions that run."""
    names, earlier = set[str](), sys.getprofile()

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "call" and frame.f_globals.get("__name__", "").split(".")[0] not in _LIBRARIES:
            names.update(frame.f_code.co_names, frame.f_code.co_freevars)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(earlier)


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).split(".")[0] not in _LIBRARIES


def _places_in(value: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    value = value.__func__ if isinstance(value, MethodType | staticmethod | classmethod) else value
    if isinstance(value, FunctionType) and _is_users(value):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield name, partial(_contents, cell)
        for name in _names_in(value.__code__) & value.__globals__.keys():
            yield name, partial(value.__globals__.get, name)
    elif isinstance(value, SimpleNamespace) or (
        _is_users(type(value)) and not isinstance(value, nn.Module)
    ):
        attributes = getattr(value, "__dict__", {})
        yield from ((name, partial(attributes.get, name)) for name in attributes)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    )


def _items_of(container: Any) -> list[Any]:
    return list(dict.values(container) if isinstance(container, dict) else container)


def _random_states() -> Any:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
