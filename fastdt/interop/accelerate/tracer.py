"""Learns which calls a loop repeats, and compiles those by tracing the model's own code."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdt.compiler.tracing.recorder import Effects
from fastdt.compiler.tracing.trace import UnsupportedError
from fastdt.engines import Precision
from fastdt.interop.accelerate.assumptions import Assumptions
from fastdt.interop.accelerate.attributes import Attribute, unreadable
from fastdt.interop.accelerate.engines import Engines
from fastdt.interop.accelerate.nesting import describe, template
from fastdt.interop.accelerate.original import check_no_hooks, own_code
from fastdt.interop.accelerate.served import ServedForm, check_only_tensors
from fastdt.interop.accelerate.state import CodeInUse, ReachableState
from fastdt.interop.accelerate.traced_call import CompiledMethod, MasksNeededError
from fastdt.interop.accelerate.unused import Arguments, ReadError, UnusedArguments, with_unreadable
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
    served: ServedForm | None = None
    problem: str | None = None


class _Call(NamedTuple):
    method: Callable[..., Any]
    given: Arguments
    arguments: Arguments  # with a marker in place of each unused one
    signature: tuple[Hashable, ...]  # the method's name, and `describe` of the arguments
    tensors: list[Tensor]


class Tracer:
    def __init__(self, module: nn.Module, frozen: bool, precision: Precision) -> None:
        self._module, self._frozen, self._precision = module, frozen, precision
        self._n_calls = self._n_restarts = 0
        self._patience = 0  # how many calls a form must wait, while the model keeps changing
        self._learns = False  # whether a backward pass has gone through one of its calls
        self._masks = dict[Hashable, list[int]]()  # by signature: which tensors are masks
        self._unused = defaultdict[Hashable, UnusedArguments](UnusedArguments)  # by method

        self._restart([])

    def _restart(self, ignored: list[Attribute]) -> None:
        self._forms = dict[Hashable, _Form]()
        self._engines = Engines(self._precision)
        self._assumptions = Assumptions(self._module, list(dict.fromkeys(ignored)), self._frozen)
        self._n_answered = 0

    def answer(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """To leave the call to the original, it raises a DeclinedError or an UnsupportedError."""
        tensors = list[Tensor]()
        marked = self._unused[name].marked(args, kwargs)
        signature = name, describe(marked[0], tensors), describe(marked[1], tensors)
        if not tensors:
            raise DeclinedError
        if not self._assumptions.hold():
            self._follow_change()
        form = self._form_of(name, signature, tensors)
        self._n_calls += 1
        if form.problem:
            raise UnsupportedError(form.problem)
        if form.served:
            self._n_answered += 1
            return form.served(tensors)

        # A form that comes in every call is compiled on its second. A rarer one must show that it
        # keeps coming, since an episode's first steps may each have a form of their own.
        gap = self._n_calls - form.last_seen
        form.last_seen, form.count = self._n_calls, form.count + 1
        if form.count**2 <= gap or form.count <= max(1, self._patience):
            self._unused[name].observe(*marked)
            raise DeclinedError
        call = _Call(method, (args, kwargs), marked, signature, tensors)
        return self._call_and_compile(form, call)

    def report(self) -> Iterator[str]:
        for form in self._forms.values():
            if form.served:
                yield f"{form.title}: traced, with {form.served.compiled.n_tokens} tokens"
            elif form.problem:
                yield f"{form.title}: runs its own code, since {form.problem}"
        if n_rare := sum(not (form.served or form.problem) for form in self._forms.values()):
            yield f"{n_rare} forms of call have not come often enough to be traced"
        if self._n_restarts:
            yield f"its weights or settings have changed {self._n_restarts} times since tracing"

    def _follow_change(self) -> None:
        ignored = self._assumptions.ignored
        unrelated = [x for x in self._assumptions.unrelated_changes() if x not in ignored]
        if not unrelated:
            self._patience = (
                0 if self._n_answered > _CALLS_TO_REPAY else max(10, 2 * self._patience)
            )
            self._n_restarts += 1
        self._restart([*ignored, *unrelated])

    def _form_of(self, name: str, signature: Hashable, tensors: list[Tensor]) -> _Form:
        gradients = []
        if torch.is_grad_enabled():
            gradients = [x.requires_grad for x in (*tensors, *self._assumptions.weights)]
        if self._learns and any(gradients):  # its own code would have to run as well
            raise DeclinedError
        masks = [tensors[i].numpy(force=True).tobytes() for i in self._masks.get(signature, ())]
        key = signature, bytes(gradients), *masks
        if key not in self._forms:
            if len(self._forms) >= _MAX_FORMS:
                self._forms = {key: form for key, form in self._forms.items() if form.served}
            shapes = ", ".join(str(list(x.shape)) for x in tensors)
            self._forms[key] = _Form(f"{name}({shapes})", self._n_calls)
        return self._forms[key]

    def _call_and_compile(self, form: _Form, call: _Call) -> Any:
        """The model answers this call itself. It runs again only if that had no effects."""
        try:
            check_no_hooks(self._module)
            state, watch = ReachableState(self._module), Watch(self._module, ())
        except Exception as error:
            form.problem = _explanation(error)
            raise DeclinedError from None
        args, kwargs = call.given

        with own_code(self._module), CodeInUse() as code, Effects() as effects:
            result = call.method(*args, **kwargs)
        try:
            if effects.effect:
                raise effects.effect
            if code.outside_effect:
                raise UnsupportedError(f"it calls {code.outside_effect}, which fastdt would not")
            if change := state.other_change() or (not watch.values_are_unchanged() and "an array"):
                raise UnsupportedError(f"it keeps state between calls: it changes {change}")
            _check_arguments_are_unchanged(call)
            self._compile(form, call, result, state, code)
        except MasksNeededError as error:
            self._masks[call.signature] = sorted(
                {*self._masks.get(call.signature, ()), *error.indices}
            )
            self._forget(form)
        except (Exception, ReadError) as error:  # no fault of ours may lose the call's result
            if (unused := self._unused[call.signature[0]]).keys:
                unused.keys = frozenset()
                self._forget(form)
            else:
                form.problem = _explanation(error)
        return result

    def _forget(self, form: _Form) -> None:
        self._forms = {key: other for key, other in self._forms.items() if other is not form}

    def _compile(
        self, form: _Form, call: _Call, result: Any, state: ReachableState, code: CodeInUse
    ) -> None:
        check_only_tensors(written := state.written_attributes())
        if written and self._unused[call.signature[0]].keys:  # it may have stored one of those
            raise ReadError
        if not set(written) <= set(ignored := self._assumptions.ignored):
            forms = self._forms  # those that were compiled may have read these attributes
            self._restart([*ignored, *written])
            self._forms = {key: other for key, other in forms.items() if not other.served}
        assumptions, method, rebuild = self._assumptions, call.method, template(call.arguments, [])

        def function(tensors: Sequence[Tensor]) -> Any:
            args, kwargs = with_unreadable(*rebuild(tensors))
            return method(*args, **kwargs)

        def in_isolation(tensors: Sequence[Tensor]) -> Any:
            with unreadable(assumptions.ignored):
                return function(tensors)

        with own_code(self._module), torch.inference_mode(False):
            masks = self._masks.get(call.signature, [])
            compiled = CompiledMethod(in_isolation, call.tensors, result, masks, self._engines)
        assumptions.add(
            compiled.read,
            state.variables(code.names(users_only=True)),
            code.names(users_only=False),
        )
        form.served = ServedForm(
            compiled, function, self._module, written, assumptions, self._note_backward
        )

    def _note_backward(self) -> None:
        self._learns = True


def _check_arguments_are_unchanged(call: _Call) -> None:
    tensors = list[Tensor]()
    now = tuple(describe(part, tensors) for part in call.arguments)
    if now != call.signature[1:] or [*map(id, tensors)] != [*map(id, call.tensors)]:
        raise UnsupportedError("it writes to a list or a dict among its arguments")


def _explanation(error: BaseException) -> str:
    return (
        str(error) if isinstance(error, ValueError) else f"fastdt failed to compile it: {error!r}"
    )
