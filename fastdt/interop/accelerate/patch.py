"""Decides, call by call, whether fastdt or the model's own code answers."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from fastdt.compiler.tracing.trace import UnsupportedError
from fastdt.engines import Precision
from fastdt.interop.accelerate.adapter import Adapter
from fastdt.interop.accelerate.imported import ImportedModel
from fastdt.interop.accelerate.original import wants_own_code
from fastdt.interop.accelerate.tracer import Tracer
from fastdt.interop.accelerate.windows import DeclinedError

_DECLINED: Any = object()
_CALLS_BEFORE_A_WARNING = 4


class Patch:
    """Replaces a model's methods, as attributes of that one object, until `undo`.

    A codebase's adapter answers if there is one. Otherwise, or if gradients are on, a tracer does.
    """

    def __init__(
        self,
        model: Any,
        methods: Sequence[str],
        adapter: type[Adapter] | None,
        frozen: bool,
        precision: Precision = "float32",
    ) -> None:
        """Raises a ValueError that names whatever the adapter cannot reproduce."""
        self._model, self.name = model, type(model).__name__
        self._module: Callable[[], nn.Module] = partial((adapter or Adapter).module, model)
        self._shadowed = {name: vars(model)[name] for name in methods if name in vars(model)}
        self.family = [self]  # the patches that one call of `accelerate` made
        self._warned = set[str]()
        self._problems, self._n_problems = dict[str, str](), Counter[str]()
        self._busy = threading.Lock()  # another thread that finds it taken runs the original
        self.tracer = Tracer(model, frozen, precision) if isinstance(model, nn.Module) else None
        self.imported: ImportedModel | None = None
        vars(model).update({name: Method(self, name) for name in methods})
        vars(model)["__getstate__"] = _GetState(self, "__getstate__")
        try:
            if adapter:
                self.imported = ImportedModel(
                    model, adapter, frozen, precision, self.original, self.warn_once
                )
        except BaseException:
            self.undo()
            raise

    @staticmethod
    def of(model: Any) -> "Patch | None":
        method = getattr(model, "__dict__", {}).get("__getstate__")
        return method.patch if isinstance(method, Method) else None

    def undo(self) -> None:
        self._busy.acquire()  # for good: a method that the user has kept now runs the original
        self._restore(vars(self._model))

    def plain_state(self) -> Any:
        """The model's state without the patched methods, so that a copy answers by itself."""
        state = self.original("__getstate__")()
        return self._restore(dict(state)) if isinstance(state, dict) else state

    def _restore(self, attributes: dict[str, Any]) -> dict[str, Any]:
        for name, value in list(attributes.items()):
            if isinstance(value, Method) and value.patch is self:
                del attributes[name]
                if name in self._shadowed:
                    attributes[name] = self._shadowed[name]
        return attributes

    def original(self, name: str) -> Callable[..., Any]:
        """Looked up for each call, since the model's class can be replaced or patched."""
        return self._shadowed.get(name) or getattr(type(self._model), name).__get__(self._model)

    def portable_original(self, name: str) -> Callable[..., Any]:
        """A bound method is pickled by its name, which would find the patch again."""
        return self._shadowed.get(name) or partial(getattr(type(self._model), name), self._model)

    def answer(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call, or _DECLINED."""
        if torch.compiler.is_compiling() or self._module().training or wants_own_code():
            return _DECLINED
        if not self._busy.acquire(blocking=False):
            return _DECLINED
        try:
            if self.imported and not (torch.is_grad_enabled() and self.tracer):
                return self.imported.answer(name, args, kwargs)
            assert self.tracer is not None
            result = self.tracer.answer(name, self.original(name), args, kwargs)
        except UnsupportedError as error:
            self._note_problem(name, str(error))
            return _DECLINED
        except DeclinedError:
            return _DECLINED
        finally:
            self._busy.release()
        for patch in self.family:
            patch._n_problems.clear()
        return result

    def report(self) -> Iterator[str]:
        if self.tracer and self._module().training and self is self.family[0]:
            yield "runs its own code while it is in training mode: call eval()"
        if self.imported:
            yield self.imported.report()
        lines = list(self.tracer.report()) if self.tracer else []
        yield from lines
        for name, problem in self._problems.items():
            if not any(problem in line for line in lines):
                yield f"{name}: runs its own code, since {problem}"

    def _note_problem(self, name: str, problem: str) -> None:
        """It is worth a warning only if no other method, such as one that this calls, is served."""
        self._problems[name] = problem
        self._n_problems[name] += 1
        has_warned = any(patch._warned for patch in self.family)
        if self._n_problems[name] == _CALLS_BEFORE_A_WARNING and not has_warned:
            self.warn_once(problem)

    def warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"{self.name} runs its own code, not fastdt's: {reason}", stacklevel=2)


class Method:
    """What a model holds in place of one of its methods."""

    def __init__(self, patch: Patch, name: str) -> None:
        update_wrapper(self, patch.original(name), updated=())
        self.patch, self._name = patch, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.patch.answer(self._name, args, kwargs)
        return self._run_original(*args, **kwargs) if result is _DECLINED else result

    def _run_original(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.patch.original(self._name)(*args, **kwargs)

    @property
    def __code__(self) -> Any:
        """torch.export reads this of a model's `forward`."""
        return self.__wrapped__.__code__  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of a method is the original, which needs nothing of fastdt."""
        return partial, (self.patch.portable_original(self._name),)


class _GetState(Method):
    def __call__(self) -> Any:
        return self.patch.plain_state()
