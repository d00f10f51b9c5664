"""Keeps a codebase's adapter in step with the model whose weights it imported."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from fastdt.engines import Precision
from fastdt.interop.accelerate import self_check
from fastdt.interop.accelerate.adapter import Adapter
from fastdt.interop.accelerate.original import check_no_hooks, own_code
from fastdt.interop.accelerate.watch import Watch
from fastdt.interop.accelerate.windows import DeclinedError

# Importing weights takes as long as some ten calls of the original. So that a loop which learns at
# every step is never much slower than before, new weights must first last that long.
SETTLING_CALLS = 10
_MOST_BRIEF_CHANGES = 100  # after so many changes that did not last, there is a warning


class ImportedModel:
    def __init__(
        self,
        model: Any,
        kind: type[Adapter],
        frozen: bool,
        precision: Precision,
        original: Callable[[str], Callable[..., Any]],
        warn_once: Callable[[str], None],
    ) -> None:
        """Raises a ValueError that names whatever the adapter cannot reproduce."""
        self._model, self._module = model, kind.module(model)
        self._kind, self._frozen = kind, frozen
        self._original, self._warn_once, self._precision = original, warn_once, precision
        self._n_changes = self._n_unchanged_calls = 0
        self.adapter: Adapter | None = None
        self._import()

    def answer(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises a DeclinedError to leave the call to the original."""
        # The engine's worker goes on preparing the window during this check.
        if not (self._frozen or self._watch.is_unchanged()):
            self._forget()
        elif self.adapter is None:
            self._settle()
        if (adapter := self.adapter) is None:
            raise DeclinedError
        try:
            result, runner = getattr(adapter, name)(*args, **kwargs), adapter.runner
        except TypeError:  # for arguments that only the original knows
            raise DeclinedError from None
        n_tokens = 3 * max(runner.capacity, adapter.padded_steps)
        if not (self._frozen or self._watch.tables_are_unchanged(runner.timesteps, n_tokens)):
            self._forget()
            raise DeclinedError
        if runner.capacity > self._n_checked_steps:
            self._check_longer_windows(adapter)
        return result

    def report(self) -> str:
        if self.adapter is None:
            return "runs its own code, since it has changed"
        return f"{', '.join(self._kind.methods)}: imported as the model of {self._kind.codebase}"

    def _new_watch(self) -> Watch:
        self._module = self._kind.module(self._model)
        return Watch(self._module, self._kind.settings(self._model))

    def _forget(self) -> None:
        self.adapter = None
        self._n_unchanged_calls = 0
        self._n_changes += 1
        if self._n_changes == _MOST_BRIEF_CHANGES:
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
        check_no_hooks(self._module)
        with (
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            own_code(self._module, evaluating=True),
        ):
            before, buffers = self._new_watch(), {x: x.clone() for x in self._module.buffers()}
            try:
                adapter = self._checked_adapter(before)
            except ValueError:
                # The model goes on with its own code, so undo what the check's calls changed.
                before.restore_attributes()
                for buffer, old in buffers.items():
                    buffer.data.copy_(old)
                raise
            # Python may have cached something on a class meanwhile, which is no change.
            after = self._new_watch()
        self.adapter, self._watch, self._n_checked_steps = adapter, after, adapter.runner.capacity

    def _checked_adapter(self, before: Watch) -> Adapter:
        try:
            adapter = self._kind(self._model)
            self_check.check(adapter, self._original, before, self._precision)
        except (AttributeError, LookupError, TypeError, DeclinedError) as error:
            raise ValueError(f"it is not built like {self._kind.codebase}'s: {error!r}") from error
        if not before.values_are_unchanged():
            raise ValueError("a call, or another thread, writes to its weights or buffers")
        return adapter

    def _check_longer_windows(self, adapter: Adapter) -> None:
        """A fork that crops its windows, or attends locally, differs only on long ones."""
        try:
            with own_code(self._module):
                self_check.check(adapter, self._original, self._watch, self._precision)
        except (ValueError, DeclinedError) as error:
            adapter.runner.limit(self._n_checked_steps)
            self._warn_once(f"for windows of over {self._n_checked_steps} steps, {error}")
            raise DeclinedError from error
        self._n_checked_steps = adapter.runner.capacity
