"""Compares a token engine with plain PyTorch, on the very tokens that a search asks for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import cast

import numpy as np

from fastdt.bins import EMPTY_LOGIT, Bins, Floats, Tokens
from fastdt.checkpoint import Checkpoint
from fastdt.engines import EngineOptions
from fastdt.engines.create import create_token_engine
from fastdt.engines.tokens import Limits, Prefix
from fastdt.planning.engine import PlanningEngine
from fastdt.spec import SearchSpec

_N_PLANS = 3


def random_steps(checkpoint: Checkpoint) -> Iterator[tuple[Tokens, Tokens, Floats]]:
    """The arguments of `PlanningEngine.step` for one endless episode, from the bins in use."""
    model, bins, rng = checkpoint.model, Bins.of(checkpoint.weights), np.random.default_rng(0)
    for timestep in count():
        values = bins.decode(rng.integers((~bins.empty).sum(1)), slice(None))
        state, action, reward, _ = np.split(values, [model.state_size, -2, -1])
        if model.head == "categorical":
            action = (action == np.arange(model.n_actions)).astype(np.float32)
        yield np.zeros(1, int), np.array([timestep]), np.concatenate([action, reward, state])[None]


def largest_logit_difference(checkpoint: Checkpoint, options: EngineOptions) -> float:
    """Over a few plans to the full horizon, with a beam narrow enough for PyTorch."""
    search = cast(SearchSpec, checkpoint.acting.search)
    search = replace(search, beam_width=2, samples=2, replan_every=search.horizon, time_budget=None)
    checkpoint = replace(checkpoint, acting=replace(checkpoint.acting, search=search))
    differences = list[float]()

    class Both:
        kernels, group_size = "both", 1

        def __init__(self, checkpoint: Checkpoint, options: EngineOptions, limits: Limits) -> None:
            self._engines = [
                create_token_engine(checkpoint, each, limits)
                for each in (options, EngineOptions("reference"))
            ]

        def extend_prefixes(self, prefixes: Sequence[Prefix]) -> Floats:
            ours, plain = (engine.extend_prefixes(prefixes) for engine in self._engines)
            return self._compared(ours, plain) if len(prefixes[0].tokens) else plain

        def extend_beams(self, parents: Tokens, tokens: Tokens) -> Floats:
            return self._compared(*(each.extend_beams(parents, tokens) for each in self._engines))

        def _compared(self, ours: Floats, plain: Floats) -> Floats:
            in_use = plain > EMPTY_LOGIT / 2
            differences.append(float(np.abs(ours - plain).max(where=in_use, initial=0)))
            return plain

    planner = PlanningEngine(checkpoint, options, Both)
    for step in islice(random_steps(checkpoint), (_N_PLANS - 1) * search.horizon + 1):
        planner.step(*step)
    return float(np.max(differences))
