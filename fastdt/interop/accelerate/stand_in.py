"""Decides, call by call, whether fastdt or the model's own code answers."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from fastdt.interop.accelerate import self_check
from fastdt.interop.accelerate.adapter import Adapter
from fastdt.interop.accelerate.network import DeclinedError
from fastdt.interop.accelerate.watch import Watch, hook_tables, weights_of

# Importing weights takes as long as some ten calls of the original. So that a loop which learns at
# every step is never much slower than before, new weights must first last that long.
SETTLING_CALLS = 10
_RESTLESS_CHANGES = 100  # so many, of which none lasted, deserve a word

_DECLINED: Any = object()


class StandIn:
    """Replaces a model's methods, as attributes of that one object, until `undo`."""

    def __init__(self, model: Any, kind: type[Adapter]) -> None:
        self._model, self._kind = model, kind
        self._name = type(model).__name__
        self._originals = {name: getattr(model, name) for name in kind.methods}
        self._shadowed = {name: vars(model)[name] for name in kind.methods if name in vars(model)}
        self._warned: set[str] = set()
        self._n_changes = 0
        # Whoever finds it taken runs the original: another thread, or the self-check's inner calls.
        self._busy = threading.Lock()
        self.adapter: Adapter | None = self._checked_adapter()

    @staticmethod
    def of(model: Any, kind: type[Adapter]) -> "StandIn | None":
        method = vars(model).get(kind.methods[0])
        return method.stand_in if isinstance(method, Method) else None

    def apply(self) -> None:
        for name, original in self._originals.items():
            vars(self._model)[name] = Method(self, name, original)
        with _evaluating(self._kind.module(self._model)):  # as it will be when it matters
            self._watch_anew()

    def undo(self) -> None:
        for name in self._originals:
            vars(self._model).pop(name, None)
        vars(self._model).update(self._shadowed)

    def plain_method(self, name: str) -> Callable[..., Any]:
        """The original, in a form that a copy or pickle of the model can hold."""
        return self._shadowed.get(name) or partial(getattr(type(self._model), name), self._model)

    def answer(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call, or _DECLINED."""
        if torch.compiler.is_compiling() or self._module.training:
            return _DECLINED
        if torch.is_grad_enabled() and not self._kind.turns_gradients_off:
            self._warn_once("gradients are on. Evaluate under torch.no_grad()")
            return _DECLINED
        if torch._C._is_any_autocast_enabled() or not self._busy.acquire(blocking=False):
            return _DECLINED
        try:
            if not self._watch.looks_unchanged():
                self._forget()
            elif self.adapter is None:
                self._settle()
            if (adapter := self.adapter) is None:
                return _DECLINED
            result = getattr(adapter, name)(*args, **kwargs)
            # A new episode can afford the check that misses nothing.
            if adapter.network.continued or self._watch.is_unchanged():
                return result
            self._forget()
            return _DECLINED
        except (DeclinedError, TypeError):  # the latter for arguments that only the original knows
            return _DECLINED
        finally:
            self._busy.release()

    def _watch_anew(self) -> None:
        self._n_unchanged_calls = 0
        self._module = self._kind.module(self._model)
        self._watch = Watch(self._module, self._kind.settings(self._model))

    def _forget(self) -> None:
        self.adapter = None
        self._n_changes += 1
        if self._n_changes == _RESTLESS_CHANGES:
            self._warn_once("its weights or attributes keep changing between calls")
        with suppress(RuntimeError):  # within vmap, its weights have no memory to watch
            self._watch_anew()

    def _settle(self) -> None:
        self._n_unchanged_calls += 1
        if self._n_unchanged_calls != SETTLING_CALLS:
            return
        self._n_changes = 0
        try:
            if any(part.training for part in self._module.modules()):
                raise ValueError("some of its layers are in training mode")
            self.adapter = self._checked_adapter()
        except ValueError as error:
            self._warn_once(str(error))
        else:
            self._watch_anew()

    def _checked_adapter(self) -> Adapter:
        module = self._kind.module(self._model)
        for tensor in weights_of(module):
            if not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32):
                raise ValueError(
                    f"it has {tensor.dtype} weights on {tensor.device}, and needs float32 on the "
                    "CPU. Move it there, or use fastdt.Policy"
                )
        for table in hook_tables(module):
            # Those that transformers leaves behind are idle unless a call asks for hidden states.
            if any(not _is_from_transformers(hook) for hook in table.values()):
                raise ValueError("its layers have forward hooks, which fastdt would not call")
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _evaluating(module):
            before = vars(self._model).copy()
            try:
                adapter = self._kind(self._model)
                self_check.check(adapter, self._originals)
            except (AttributeError, DeclinedError) as error:
                raise ValueError(
                    f"it is not built like {self._kind.codebase}'s: {error!r}"
                ) from error
            for name, value in vars(self._model).items():
                if name not in before or value is not before[name]:
                    raise ValueError(f"calling it sets its attribute {name}, and fastdt would not")
        return adapter

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"{self._name} runs its own code, not fastdt's: {reason}", stacklevel=2)


class Method:
    """What a model holds in place of one of its methods."""

    def __init__(self, stand_in: StandIn, name: str, original: Callable[..., Any]) -> None:
        update_wrapper(self, original, updated=())
        self.stand_in, self._name, self._original = stand_in, name, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.stand_in.answer(self._name, args, kwargs)
        return self._original(*args, **kwargs) if result is _DECLINED else result

    @property
    def __code__(self) -> Any:
        """torch.export reads this of a model's `forward`."""
        return self._original.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the model is a plain one, which needs nothing of fastdt."""
        return partial, (self.stand_in.plain_method(self._name),)


def _is_from_transformers(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", None)).startswith("transformers.")


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    for part in modes:
        part.training = False
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
