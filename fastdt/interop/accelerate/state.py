"""The Python objects that a model's code can reach: attributes, globals, closures and classes."""

import os
import pickle
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Container, Iterator
from contextlib import ExitStack
from functools import partial
from inspect import getattr_static
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fastdt._util.collector import no_garbage_collection
from fastdt.interop.accelerate.attributes import Attribute

_LIBRARIES = {*sys.stdlib_module_names, "fastdt", "numpy", "torch", "transformers"}
_SETTINGS = Namespace, SimpleNamespace, type(os.environ)  # classes of libraries, for users' values
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_MAX_OBJECTS = 200_000  # a model may hold a whole dataset
# Built-in functions whose effects or results lie outside the process's objects.
_OUTSIDE = {"print", "write", "writelines", "input", "urandom", "time", "perf_counter", "monotonic"}


class Variable(NamedTuple):
    """A global, a closure's variable, or an attribute of anything but a layer."""

    name: str
    read: partial[Any]
    value: Any

    @property
    def key(self) -> object:
        """The same for two readings of one variable."""
        read: Any = self.read
        return self.name, *map(id, (getattr(read.func, "__self__", None), *read.args))


class ReachableState:
    """A record of what those objects hold now, so that a later change can be found."""

    def __init__(self, model: nn.Module) -> None:
        self._variables = list[Variable]()
        self._layers = list[tuple[nn.Module, dict[str, Any]]]()
        self._containers = list[tuple[str, Any, list[Any]]]()
        self._generators: list[Any] = [random, np.random]
        seen, waiting = set[int](), deque[tuple[str, Any]]([("the model", model)])
        while waiting and len(seen) < _MAX_OBJECTS:
            name, value = waiting.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                waiting += self._visit(name, value)
        self._random_states = list(map(_random_state, self._generators))

    def _visit(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Notes what an object holds, and yields those things with their names."""
        if isinstance(value, dict | list | set | deque | tuple):
            self._containers.append((name, value, items := _items_of(value)))
            yield from ((name, item) for item in items[:_MAX_OBJECTS])
        if isinstance(value, _GENERATORS):
            self._generators.append(value)
        if isinstance(value, nn.Module):
            self._layers.append((value, dict(vars(value))))
            yield from vars(value).items()
        for key, read in _variables_of(value):
            self._variables.append(variable := Variable(key, read, read()))
            yield key, variable.value
        if not isinstance(value, nn.Module) and _has_settings(value) and hasattr(value, "__dict__"):
            self._variables.append(
                Variable(name, partial(_n_attributes, value), _n_attributes(value))
            )
        yield from ((name, base) for base in type(value).__mro__ if _is_users(base))

    def written_attributes(self) -> list[Attribute]:
        """The layers' attributes that now hold other objects."""
        return [
            Attribute(layer, name)
            for layer, old in self._layers
            for name, value in vars(layer).items()
            if name not in old or old[name] is not value
        ]

    def changed_attributes(self) -> list[Attribute]:
        """The same, and those whose list or other container now holds other objects."""
        changed = {id(x) for _, x, items in self._containers if not _holds(x, items)}
        return self.written_attributes() + [
            Attribute(layer, name)
            for layer, old in self._layers
            for name in old
            if id(old[name]) in changed
        ]

    def other_change(self) -> str | None:
        """Names the first change that is not a layer's attribute being set."""
        if self._random_states != list(map(_random_state, self._generators)):
            return "the state of a random generator"
        for name, read, value in self._variables:
            if read() is not value:
                return name
        return next(
            (f"what {name} holds" for name, x, items in self._containers if not _holds(x, items)),
            None,
        )

    def variables(self, names: Container[str]) -> list[Variable]:
        """Those with one of these names. For a deque, the value is whether it is unchanged."""
        deques = [
            Variable(name, partial(_holds, x, items), True)
            for name, x, items in self._containers
            if isinstance(x, deque)
        ]
        return [x for x in self._variables + deques if x.name in names]


class CodeInUse:
    """While it is entered, it notes what the Python functions that run refer to."""

    def __init__(self) -> None:
        self.outside_effect: str | None = None
        self._code = dict[CodeType, bool]()  # whether each is the user's

    def __enter__(self) -> "CodeInUse":
        self._earlier, self._pause = sys.getprofile(), ExitStack()
        self._pause.enter_context(no_garbage_collection())
        sys.setprofile(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._earlier)
        self._pause.close()

    def names(self, users_only: bool) -> set[str]:
        return {
            name
            for code, is_users in self._code.items()
            if is_users or not users_only
            for name in _names_in(code)
        }

    def _note(self, frame: Any, event: str, function: Any) -> None:
        package = frame.f_globals.get("__name__", "").split(".")[0]
        if event == "call" and package != "fastdt":
            self._code[frame.f_code] = package not in _LIBRARIES
        elif (
            event == "c_call"
            and function.__name__ in _OUTSIDE
            and package not in ("torch", "fastdt")
        ):
            self.outside_effect = self.outside_effect or function.__name__


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).split(".")[0] not in _LIBRARIES


def _has_settings(value: Any) -> bool:
    return isinstance(value, _SETTINGS) or _is_users(type(value))


def _variables_of(value: Any) -> Iterator[tuple[str, partial[Any]]]:
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, MethodType | staticmethod | classmethod) else value
    if isinstance(value, FunctionType):
        if _is_users(value):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield name, partial(_contents, cell)
            yield from _named_in(value.__globals__, _names_in(value.__code__), set())
    elif isinstance(value, type):
        yield from (
            (name, partial(getattr_static, value, name, None))
            for name in vars(value)
            if _is_users(value)
        )
    elif _has_settings(value) and not isinstance(value, nn.Module):
        attributes = getattr(value, "__dict__", {})
        # The environment's variables lie in one attribute, which code does not name.
        yield from (
            ("environ" if value is os.environ else name, partial(attributes.get, name))
            for name in attributes
        )
        for name in dir(type(value)):
            if isinstance(getattr_static(type(value), name, None), MemberDescriptorType):  # a slot
                yield name, partial(getattr, value, name, None)


def _named_in(
    namespace: dict[str, Any], names: set[str], seen: set[int]
) -> Iterator[tuple[str, partial[Any]]]:
    """Globals with these names, and those of the modules among them, as in `config.temperature`."""
    seen.add(id(namespace))
    for name in names & namespace.keys():
        yield name, partial(namespace.get, name)
        module = namespace[name]
        is_followed = isinstance(module, ModuleType) and (
            module is os or module.__name__.split(".")[0] not in _LIBRARIES
        )
        if is_followed and id(vars(module)) not in seen:
            yield from _named_in(vars(module), names, seen)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _n_attributes(value: Any) -> str:
    """As interned text, so that equal counts are one object."""
    return sys.intern(str(len(vars(value))))


def _names_in(code: CodeType) -> set[str]:
    """Text counts too, since `getattr` takes that."""
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    texts = (x for x in code.co_consts if isinstance(x, str))
    return {*code.co_names, *code.co_freevars, *texts}.union(*inner)


def _items_of(container: Any) -> list[Any]:
    return list(dict.values(container) if isinstance(container, dict) else container)


def _holds(container: Any, items: list[Any]) -> bool:
    return [*map(id, _items_of(container))] == [*map(id, items)]


def _random_state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(
        generator.get_state() if hasattr(generator, "get_state") else generator.getstate()
    )
