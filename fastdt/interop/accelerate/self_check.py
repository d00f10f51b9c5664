"""Compares an adapter with the code that it would replace."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import TransformedDistribution

from fastdt.engines import Precision
from fastdt.interop.accelerate.adapter import Adapter, Sample
from fastdt.interop.accelerate.watch import Watch
from fastdt.spec import ModelSpec

# Of an output's largest value, or of 1. In float32, sums in another order differ by up to a tenth
# of this. The others refuse a model that rounding harms far more than is usual.
TOLERANCES = {"float32": 2e-4, "int16": 1e-2, "bfloat16": 0.2, "int8": 0.3}


def check(
    adapter: Adapter,
    original: Callable[[str], Callable[..., Any]],
    watch: Watch,
    precision: Precision,
) -> None:
    """Raises a ValueError that says how they differ. The model must be in evaluation mode.

    Rounding could hide a wrong translation, so float32 comes first. It leaves the adapter at
    `precision`.
    """
    try:
        adapter.runner.use("float32")
        _compare(adapter, original, watch)
    finally:
        adapter.runner.use(precision)
    if precision != "float32":
        _compare(adapter, original, watch)


def _compare(adapter: Adapter, original: Callable[[str], Callable[..., Any]], watch: Watch) -> None:
    precision = adapter.runner.precision
    for method in adapter.methods:
        ours, theirs = map(_positional, (getattr(adapter, method), original(method)))
        if any(a != b for a, b in zip(ours, theirs, strict=False)):
            raise ValueError(f"its {method} takes ({', '.join(theirs)}), not ({', '.join(ours)})")
    for sample in _samples(adapter.runner.spec, adapter.runner.capacity):
        for method, arguments, padded in adapter.probes(sample):
            actual = getattr(adapter, method)(**arguments)
            given = {name: x.clone() for name, x in arguments.items() if isinstance(x, Tensor)}
            try:
                expected = original(method)(**arguments | given)
            except Exception as error:
                raise ValueError(f"its {method} fails on the usual arguments: {error!r}") from error
            if name := next(watch.changed_attributes(), None):
                raise ValueError(f"calling it sets its attribute {name}, and fastdt would not")
            for name, tensor in given.items():
                if not torch.equal(tensor, arguments[name]):
                    raise ValueError(f"its {method} writes to {name}, and fastdt would not")
            if difference := next(_differences(actual, expected, padded, precision), None):
                problem = f"computes something else than {adapter.codebase}'s"
                if precision != "float32":
                    problem = f"is too sensitive for precision={precision!r}"
                raise ValueError(f"its {method} {problem}: {difference}")


def _positional(method: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def _samples(spec: ModelSpec, n_steps: int) -> Iterator[Sample]:
    """A whole window, an episode's first step, and late ones with values that clipping alters."""
    rng = np.random.default_rng(0)
    n_timesteps = spec.n_timesteps or 1

    def normal(size: float, *shape: int) -> Tensor:
        return torch.tensor(rng.normal(0, size, shape), dtype=torch.float32, device="cpu")

    for shape, size, start in (
        ((1, n_steps), 1, 0),
        ((1, 1), 1, 0),
        ((2, min(n_steps, 3)), 30, max(0, n_timesteps - 3)),
    ):
        actions = normal(size, *shape, spec.n_actions)
        if spec.head == "categorical":
            actions = actions.argmax(-1, keepdim=True)
        timesteps = (start + torch.arange(shape[1])).clamp(max=n_timesteps - 1).repeat(shape[0], 1)
        states = normal(size, *shape, *spec.state_shape)
        yield Sample(states, actions, normal(size, *shape, 1), normal(size, *shape, 1), timesteps)


def _differences(ours: Any, theirs: Any, padded: float, precision: Precision) -> Iterator[str]:
    if type(ours) is not type(theirs):
        yield f"it gives a {type(theirs).__name__} in place of a {type(ours).__name__}"
    elif isinstance(ours, TransformedDistribution):
        for moment in ("mean", "stddev"):
            actual, expected = (getattr(one.base_dist, moment) for one in (ours, theirs))
            yield from _differences(actual, expected, padded, precision)
    elif isinstance(ours, Mapping):
        if list(ours) != list(theirs):
            yield f"it gives {', '.join(theirs)} in place of {', '.join(ours)}"
        yield from _differences(list(ours.values()), list(theirs.values()), padded, precision)
    elif isinstance(ours, tuple | list):
        if len(ours) != len(theirs):
            yield f"it gives {len(theirs)} results in place of {len(ours)}"
        for pair in zip(ours, theirs, strict=False):
            yield from _differences(*pair, padded, precision)
    elif ours is not None:
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            yield f"it gives {theirs.dtype} {theirs.shape} in place of {ours.dtype} {ours.shape}"
            return
        if precision != "float32" and ours.dtype.kind != "f":  # rounding may change a close choice
            return
        real = np.s_[:, round(padded * ours.shape[1]) :] if ours.ndim == 3 else ...
        largest = np.abs(ours - theirs)[real].max()
        if not largest <= TOLERANCES[precision] * max(1, np.abs(ours[real]).max()):
            yield f"on random input an output differs by {largest:.2g}"
