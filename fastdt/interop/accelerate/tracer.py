"""Learns which calls a loop repeats, and compiles those by tracing the model's own code."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdt.compiler.tracing.recorder import Effects
from fastdt.compiler.tracing.trace import UnsupportedError
from fastdt.interop.accelerate.attributes import Attribute, Deferred, removed
from fastdt.interop.accelerate.engines import Engines
from fastdt.interop.accelerate.gradients import Recomputed
from fastdt.interop.accelerate.nesting import Rebuild, describe, template
from fastdt.interop.accelerate.original import check_no_hooks, own_code
from fastdt.interop.accelerate.state import ReachableState, names_in_use
from fastdt.interop.accelerate.traced_call import CompiledMethod, Function, MasksNeededError
from fastdt.interop.accelerate.watch import Watch
from fastdt.interop.accelerate.windows import DeclinedError

_MAX_FORMS = 4096  # that are remembered
_CALLS_TO_REPAY = 100  # a trace takes about as long as so many calls of the original


@dataclass
class _Form:
    """The calls of one method that differ only in the values of tensors other than masks."""

    title: str
    last_seen: int
    count: int = 0
    compiled: CompiledMethod | None = None
    problem: str | None = None
    # The attributes in which it leaves tensors, and how to make their values from so many tensors.
    written: Sequence[Attribute] = ()
    rebuild_written: Rebuild = list
    n_written: int = 0


class Tracer:
    def __init__(self, module: nn.Module, frozen: bool) -> None:
        self._module, self._frozen = module, frozen
        self._n_calls = 0
        self._patience = (
            0  # the calls that a form must wait. It grows while the model keeps changing.
        )
        self._written = list[Attribute]()  # by any form
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._forms = dict[Hashable, _Form]()
        self._masks = dict[Hashable, list[int]]()  # by the method and its arguments' description
        self._engines = Engines()
        self._read = list[Tensor]()
        self._weights = list(self._module.parameters())
        self._variables = list[tuple[Callable[[], Any], Any]]()
        self._watch: Watch | None = None
        self._n_answered = 0

    def answer(self, name: str, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Leaves the call to the original by a DeclinedError, or an UnsupportedError with why."""
        tensors = list[Tensor]()
        signature = name, describe(args, tensors), describe(kwargs, tensors)
        if not tensors:
            raise DeclinedError
        if self._watch and not self._is_unchanged(self._watch):
            self._patience = (
                0 if self._n_answered > _CALLS_TO_REPAY else max(10, 2 * self._patience)
            )
            self._start_afresh()
        differentiates = torch.is_grad_enabled() and any(
            x.requires_grad for x in (*self._weights, *tensors)
        )
        masks = self._masks.get(signature, ())
        key = signature, differentiates, *(tensors[i].numpy(force=True).tobytes() for i in masks)
        if (form := self._forms.get(key)) is None:
            form = self._add_form(key, name, tensors)
        self._n_calls += 1
        if form.problem:
            raise UnsupportedError(form.problem)
        if compiled := form.compiled:
            results = compiled(tensors)
            self._n_answered += 1
            if form.written:
                self._write_attributes(form, _bind(original, args, kwargs), tensors)
            if any(compiled.differentiable):
                results = self._with_gradients(
                    results, compiled, _bind(original, args, kwargs), tensors
                )
            return compiled.rebuild(results)

        # A form that comes in every call is compiled on its second. A rarer one must show that it
        # keeps coming, since an episode's first steps may each have a form of their own.
        gap, form.last_seen, form.count = (
            self._n_calls - form.last_seen,
            self._n_calls,
            form.count + 1,
        )
        if form.count**2 <= gap or form.count <= max(1, self._patience):
            raise DeclinedError
        return self._call_and_compile(form, signature, _bind(original, args, kwargs), tensors)

    def report(self) -> Iterator[str]:
        for form in self._forms.values():
            if form.compiled:
                yield f"{form.title}: traced, with {form.compiled.n_tokens} tokens"
            elif form.problem:
                yield f"{form.title}: runs its own code, since {form.problem}"
        if n_rare := sum(not (form.compiled or form.problem) for form in self._forms.values()):
            yield f"{n_rare} forms of call have not come often enough to be traced"

    def _is_unchanged(self, watch: Watch) -> bool:
        with removed(self._written) if self._written else nullcontext():
            return watch.is_unchanged() and all(read() is value for read, value in self._variables)

    def _add_form(self, key: Hashable, name: str, tensors: Sequence[Tensor]) -> _Form:
        if len(self._forms) >= _MAX_FORMS:
            self._forms = {key: form for key, form in self._forms.items() if form.compiled}
        shapes = ", ".join(str(list(x.shape)) for x in tensors)
        self._forms[key] = form = _Form(f"{name}({shapes})", self._n_calls)
        return form

    def _call_and_compile(
        self, form: _Form, signature: Hashable, function: Function, tensors: list[Tensor]
    ) -> Any:
        """The model answers this call itself. It runs again only if that had no effects."""
        state, watch = ReachableState(self._module), Watch(self._module, ())
        with own_code(self._module), names_in_use() as names, Effects() as effects:
            result = function(tensors)
        try:
            check_no_hooks(self._module)
            if effects.effect:
                raise effects.effect
            if change := state.other_change() or (not watch.values_are_unchanged() and "an array"):
                raise UnsupportedError(f"it keeps state between calls: it changes {change}")
            self._note_written(form, state.written_attributes())
            masks = self._masks.get(signature, [])
            with own_code(self._module), torch.inference_mode(False):
                form.compiled = CompiledMethod(
                    partial(self._afresh, function), tensors, result, masks, self._engines
                )
        except MasksNeededError as error:
            self._masks[signature] = sorted({*masks, *error.indices})
            self._forms = {key: other for key, other in self._forms.items() if other is not form}
        except ValueError as error:
            form.problem = str(error)
        except Exception as error:  # the call has its result, which no fault of ours may lose
            form.problem = f"fastdt failed to compile it: {error!r}"
        else:
            self._guard(form.compiled.read, state.outside_layers(names))
        return result

    def _guard(self, read: list[Tensor], variables: list[tuple[Callable[[], Any], Any]]) -> None:
        self._read = list(
            {(x.data_ptr(), x.shape, x.stride()): x for x in self._read + read}.values()
        )
        bases = (x if x._base is None else x._base for x in read)
        self._weights = list(
            {
                id(x): x
                for x in (*self._weights, *bases)
                if isinstance(x, nn.Parameter) or x.requires_grad
            }.values()
        )
        self._variables += [
            new
            for new in variables
            if not any(new[1] is old[1] and new[0].args == old[0].args for old in self._variables)
        ]  # type: ignore[attr-defined]
        if not self._frozen:
            containers = [x for _, x in self._variables if isinstance(x, dict | list | set)]
            with removed(self._written):
                self._watch = Watch(self._module, containers, self._read)

    def _note_written(self, form: _Form, attributes: list[Attribute]) -> None:
        """A call may leave tensors in attributes, provided that no traced call reads them."""
        tensors = list[Tensor]()
        for namespace, name in attributes:
            with suppress(UnsupportedError):
                template(namespace[name], found := list[Tensor]())
            if not found:
                raise UnsupportedError(f"it keeps state between calls: it changes {name}")
        form.rebuild_written = template(
            [namespace[name] for namespace, name in attributes], tensors
        )
        form.written, form.n_written = attributes, len(tensors)
        known = {(id(namespace), name) for namespace, name in self._written}
        if new := [x for x in attributes if (id(x.namespace), x.name) not in known]:
            self._written += new
            for other in self._forms.values():  # which may have read them
                other.compiled = None

    def _afresh(self, function: Function, tensors: Sequence[Tensor]) -> Any:
        with removed(self._written):
            try:
                return function(tensors)
            except AttributeError as error:
                raise UnsupportedError(f"it keeps state between calls: {error}") from None

    def _write_attributes(self, form: _Form, function: Function, tensors: list[Tensor]) -> None:
        """The model's own code computes their tensors, if anything ever uses one."""
        arguments = [x.detach().clone() for x in tensors]

        @cache
        def compute() -> list[Tensor]:
            with removed(self._written), own_code(self._module, evaluating=True), torch.no_grad():
                function(arguments)
                template(
                    [namespace[name] for namespace, name in form.written], found := list[Tensor]()
                )
            return found

        deferred = [
            Deferred.of(partial(lambda i: compute()[i], index)) for index in range(form.n_written)
        ]
        for (namespace, name), value in zip(
            form.written, form.rebuild_written(deferred), strict=True
        ):
            namespace[name] = value

    def _with_gradients(
        self,
        results: list[Tensor],
        compiled: CompiledMethod,
        function: Function,
        tensors: list[Tensor],
    ) -> list[Tensor]:
        def chosen(all_results: Sequence[Tensor]) -> list[Tensor]:
            return [x for x, on in zip(all_results, compiled.differentiable, strict=True) if on]

        def recompute(arguments: Sequence[Tensor]) -> list[Tensor]:
            with removed(self._written), own_code(self._module, evaluating=True):
                template(function(arguments), again := list[Tensor]())
            return chosen(again)

        attached = iter(
            Recomputed.apply(chosen(results), recompute, len(tensors), *tensors, *self._weights)
        )
        return [
            next(attached) if on else x
            for x, on in zip(results, compiled.differentiable, strict=True)
        ]


def _bind(original: Callable[..., Any], args: Any, kwargs: Any) -> Function:
    """The call, as a function of its tensors."""
    return partial(_call, original, template((args, kwargs), []))


def _call(original: Callable[..., Any], rebuild: Function, tensors: Sequence[Tensor]) -> Any:
    args, kwargs = rebuild(tensors)
    return original(*args, **kwargs)
