"""Answers one form of call from its program, with the gradients and attributes of the original."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdt.compiler.tracing.trace import UnsupportedError
from fastdt.interop.accelerate.assumptions import Assumptions
from fastdt.interop.accelerate.attributes import Attribute, Deferred, removed
from fastdt.interop.accelerate.gradients import Recomputed
from fastdt.interop.accelerate.nesting import template, tensors_in
from fastdt.interop.accelerate.original import own_code
from fastdt.interop.accelerate.traced_call import CompiledMethod, Function


def check_only_tensors(written: Sequence[Attribute]) -> None:
    """A call may leave tensors in attributes, since those can be computed when they are used."""
    for layer, name in written:
        try:
            tensors = tensors_in(vars(layer)[name])
        except UnsupportedError:
            tensors = []
        if not tensors:
            raise UnsupportedError(f"it keeps state between calls: it changes {name}")


class ServedForm:
    def __init__(
        self,
        compiled: CompiledMethod,
        function: Function,
        module: nn.Module,
        written: Sequence[Attribute],
        assumptions: Assumptions,
        on_backward: Callable[[], None],
    ) -> None:
        """`written` are the attributes that the call sets, and they hold its values now."""
        self.compiled, self._function, self._module = compiled, function, module
        self._written, self._assumptions, self._on_backward = written, assumptions, on_backward
        self._rebuild_written = template(self._written_values(), tensors := list[Tensor]())
        self._n_written = len(tensors)

    def __call__(self, tensors: list[Tensor]) -> Any:
        results, compiled = self.compiled(tensors), self.compiled
        if self._written:
            self._write_attributes([x.clone() for x in tensors])
        if any(compiled.differentiable):
            inputs = *tensors, *self._assumptions.weights
            attached = iter(
                Recomputed.apply(
                    self._differentiable(results), self._recompute, len(tensors), *inputs
                )
            )
            results = [
                next(attached) if on else x
                for x, on in zip(results, compiled.differentiable, strict=True)
            ]
        return compiled.rebuild(results)

    def _written_values(self) -> list[Any]:
        return [vars(layer)[name] for layer, name in self._written]

    def _differentiable(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [x for x, on in zip(results, self.compiled.differentiable, strict=True) if on]

    def _recompute(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._on_backward()
        with own_code(self._module, evaluating=True):
            if not self._assumptions.hold():
                raise RuntimeError("the model has changed between a call and its backward pass")
            with removed(self._assumptions.ignored):
                return self._differentiable(tensors_in(self._function(arguments)))

    def _write_attributes(self, arguments: list[Tensor]) -> None:
        had_gradients = torch.is_grad_enabled()

        @cache
        def compute() -> Sequence[Tensor | None]:
            with own_code(self._module, evaluating=True), torch.set_grad_enabled(had_gradients):
                if not self._assumptions.hold():
                    return [None] * self._n_written
                with removed(self._assumptions.ignored):
                    self._function(arguments)
                    return tensors_in(self._written_values())

        deferred = [Deferred.of(partial(lambda i: compute()[i], i)) for i in range(self._n_written)]
        for (layer, name), value in zip(
            self._written, self._rebuild_written(deferred), strict=True
        ):
            vars(layer)[name] = value
