"""A traced model is exact or declined, never wrong. FASTDT_THOROUGH=1 tries ten times as many."""

import os
from functools import cache

import pytest
import torch

import fastdt
from tests.episodes import assert_close
from tests.tracing.models import N_ACTIONS, RandomModel, play, windows

SEEDS = range(300 if os.environ.get("FASTDT_THOROUGH") else 30)


@cache
@torch.no_grad()
def accelerated(seed):
    """Checks an episode, and returns what `explain` then says."""
    plain, model = RandomModel(seed), fastdt.accelerate(RandomModel(seed))
    for window in windows(
        plain.context, plain.observation_shape, plain.context + 7, n_rows=1 + seed % 2
    ):
        assert_close(model(*window), plain(*window))
    return fastdt.explain(model)


@cache
@torch.no_grad()
def traced(seed):
    """Checks an episode, or returns why the model was refused."""
    model = RandomModel(seed)
    sizes = {"observation_shape": model.observation_shape, "context": model.context}
    try:
        policy = fastdt.trace(model, n_actions=N_ACTIONS, **sizes)
    except ValueError as error:
        assert str(error).startswith("cannot trace RandomModel")
        return str(error)
    calls = list(windows(n_steps=3 * model.context + 2, **sizes))
    assert_close(
        play(policy, calls), [model(*window).reshape(-1, N_ACTIONS)[-1] for window in calls]
    )
    return None


@pytest.mark.filterwarnings("ignore:.*runs its own code")
@pytest.mark.parametrize("seed", SEEDS)
def test_neither_route_is_ever_wrong(seed):
    assert "failed to compile" not in accelerated(seed)
    print(accelerated(seed), traced(seed), sep="\n")


def test_nearly_all_are_compiled():
    n_accelerated = sum("traced, with" in accelerated(seed).splitlines()[0] for seed in SEEDS)
    n_traced = sum(traced(seed) is None for seed in SEEDS)
    print(f"of {len(SEEDS)}, accelerate compiled {n_accelerated}, and trace {n_traced}")
    assert min(n_accelerated, n_traced) >= 0.9 * len(SEEDS)
