"""Decides, call by call, whether fastdt or the model's own code answers."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from fastdt.interop.accelerate import self_check
from fastdt.interop.accelerate.adapter import Adapter
from fastdt.interop.accelerate.network import DeclinedError
from fastdt.interop.accelerate.watch import Watch, hook_tables

# Importing weights takes as long as some ten calls of the original. So that a loop which learns at
# every step is never much slower than before, new weights must first last that long.
SETTLING_CALLS = 10
_RESTLESS_CHANGES = 100  # so many, of which none lasted, deserve a word

_DECLINED: Any = object()


class StandIn:
    """Replaces a model's methods, as attributes of that one object, from `apply` until `undo`."""

    def __init__(self, model: Any, kind: type[Adapter], frozen: bool) -> None:
        self._model, self._kind, self._frozen = model, kind, frozen
        self._name = type(model).__name__
        self._shadowed = {name: vars(model)[name] for name in kind.methods if name in vars(model)}
        self._warned: set[str] = set()
        self._n_changes = 0
        self._n_unchanged_calls = 0
        # Whoever finds it taken runs the original: another thread, or the self-check's inner calls.
        self._busy = threading.Lock()
        self.adapter: Adapter | None = None

    @staticmethod
    def of(model: Any) -> "StandIn | None":
        method = vars(model).get("__getstate__")
        return method.stand_in if isinstance(method, Method) else None

    def apply(self) -> None:
        """Raises a ValueError that names whatever fastdt cannot reproduce."""
        self._module = self._kind.module(self._model)
        vars(self._model).update({name: Method(self, name) for name in self._kind.methods})
        vars(self._model)["__getstate__"] = _GetState(self, "__getstate__")
        with self._busy:
            self._import()

    def undo(self) -> None:
        self._busy.acquire()  # for good: a method that the user has kept now runs the original
        self._restore(vars(self._model))

    def plain_state(self) -> Any:
        """The model's state without the stand-ins, so that no copy answers with this model."""
        state = self.original("__getstate__")()
        return self._restore(dict(state)) if isinstance(state, dict) else state

    def _restore(self, attributes: dict[str, Any]) -> dict[str, Any]:
        for name, value in list(attributes.items()):
            if isinstance(value, Method) and value.stand_in is self:
                del attributes[name]
                if name in self._shadowed:
                    attributes[name] = self._shadowed[name]
        return attributes

    def original(self, name: str) -> Callable[..., Any]:
        """Looked up for each call, since the model's class can be replaced or patched."""
        return self._shadowed.get(name) or getattr(type(self._model), name).__get__(self._model)

    def portable_original(self, name: str) -> Callable[..., Any]:
        """A bound method is pickled by its name, which would find the stand-in again."""
        return self._shadowed.get(name) or partial(getattr(type(self._model), name), self._model)

    def answer(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call, or _DECLINED."""
        if torch.compiler.is_compiling() or self._module.training:
            return _DECLINED
        if torch.is_grad_enabled() and not self._kind.turns_gradients_off:
            self._warn_once("gradients are on. Evaluate under torch.no_grad()")
            return _DECLINED
        if _operators_are_intercepted() or not self._busy.acquire(blocking=False):
            return _DECLINED
        try:
            # The engine's worker goes on preparing the window during this check.
            if not (self._frozen or self._watch.is_unchanged()):
                self._forget()
            elif self.adapter is None:
                self._settle()
            if (adapter := self.adapter) is None:
                return _DECLINED
            result, network = getattr(adapter, name)(*args, **kwargs), adapter.network
            n_tokens = 3 * max(network.room, adapter.padded_steps)
            if not (self._frozen or self._watch.tables_are_unchanged(network.timesteps, n_tokens)):
                self._forget()
                return _DECLINED
            if network.room > self._n_checked_steps:
                self._check_longer_windows(adapter)
            return result
        except (DeclinedError, TypeError):  # the latter for arguments that only the original knows
            return _DECLINED
        finally:
            self._busy.release()

    def _new_watch(self) -> Watch:
        self._module = self._kind.module(self._model)
        return Watch(self._module, self._kind.settings(self._model))

    def _forget(self) -> None:
        self.adapter = None
        self._n_unchanged_calls = 0
        self._n_changes += 1
        if self._n_changes == _RESTLESS_CHANGES:
            self._warn_once("its weights or attributes keep changing between calls")
        with suppress(RuntimeError, DeclinedError):  # within vmap, its weights have no memory
            self._watch = self._new_watch()

    def _settle(self) -> None:
        if not self._watch.tables_are_unchanged((0, sys.maxsize), sys.maxsize):
            return self._forget()
        self._n_unchanged_calls += 1
        if self._n_unchanged_calls != SETTLING_CALLS:
            return None
        self._n_changes = 0
        try:
            if any(part.training for part in self._module.modules()):
                raise ValueError("some of its layers are in training mode")
            self._import()
        except ValueError as error:
            self._warn_once(str(error))
            self._watch = self._new_watch()  # the attempt may have set attributes
        return None

    def _import(self) -> None:
        """Makes an adapter for the model as it is now, or raises a ValueError."""
        for tensor in (*self._module.parameters(), *self._module.buffers()):
            if not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32):
                raise ValueError(
                    f"it has {tensor.dtype} weights on {tensor.device}, and needs float32 on the "
                    "CPU. Move it there, or use fastdt.Policy"
                )
        for table in hook_tables(self._module):
            # Those that transformers leaves behind are idle unless a call asks for hidden states.
            if any(not _is_from_transformers(hook) for hook in table.values()):
                raise ValueError("its layers have forward hooks, which fastdt would not call")
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _evaluating(self._module):
            try:
                before = self._new_watch()
                adapter = self._kind(self._model)
                self_check.check(adapter, self.original, before)
            except (AttributeError, LookupError, TypeError, DeclinedError) as error:
                raise ValueError(
                    f"it is not built like {self._kind.codebase}'s: {error!r}"
                ) from error
            # Python may have cached something on a class meanwhile, which is no change.
            after = self._new_watch()
            if not before.values_are_unchanged():
                raise ValueError("a call, or another thread, writes to its weights or buffers")
        self.adapter, self._watch, self._n_checked_steps = adapter, after, adapter.network.room

    def _check_longer_windows(self, adapter: Adapter) -> None:
        """A fork that crops its windows, or attends locally, differs only on long ones."""
        try:
            self_check.check(adapter, self.original, self._watch)
        except (ValueError, DeclinedError) as error:
            adapter.network.limit(self._n_checked_steps)
            self._warn_once(f"for windows of over {self._n_checked_steps} steps, {error}")
            raise DeclinedError from error
        self._n_checked_steps = adapter.network.room

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"{self._name} runs its own code, not fastdt's: {reason}", stacklevel=2)


class Method:
    """What a model holds in place of one of its methods."""

    def __init__(self, stand_in: StandIn, name: str) -> None:
        update_wrapper(self, stand_in.original(name), updated=())
        self.stand_in, self._name = stand_in, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.stand_in.answer(self._name, args, kwargs)
        return self._run_original(*args, **kwargs) if result is _DECLINED else result

    def _run_original(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.stand_in.original(self._name)(*args, **kwargs)

    @property
    def __code__(self) -> Any:
        """torch.export reads this of a model's `forward`."""
        return self.__wrapped__.__code__  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of a method is the original, which needs nothing of fastdt."""
        return partial, (self.stand_in.portable_original(self._name),)


class _GetState(Method):
    def __call__(self) -> Any:
        return self.stand_in.plain_state()


def _operators_are_intercepted() -> bool:
    """Whether PyTorch would do more for each operator than compute its value in float32."""
    return (
        torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or (
            torch._C._is_torch_function_mode_enabled()
            and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        )
    )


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
