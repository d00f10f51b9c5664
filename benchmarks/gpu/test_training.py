"""Updates in mixed precision beside transformers, with and without fastdt's CUDA graphs."""

from dataclasses import replace

import pytest

from benchmarks.gpu.rehearsal import TORCH_DEVICE, at_most
from benchmarks.harness import wait_for_quiet
from benchmarks.peers.training import transformers_update
from benchmarks.speed.test_training import TARGET, learner_for
from benchmarks.training_cases import RECIPES, seconds_an_update
from fastdt import TrajectoryBuffer


@pytest.mark.parametrize("name", RECIPES)
def test_update(benchmark, conclude, monkeypatch, name):
    recipe = replace(RECIPES[name], batch_size=at_most(RECIPES[name].batch_size, 1))
    data = TrajectoryBuffer.load(recipe.arrays())
    updates = [learner_for(name, recipe, data, TORCH_DEVICE).update]
    monkeypatch.setattr("fastdt.training.imitation.Graphed", lambda model: model)
    updates.append(learner_for(name, recipe, data, TORCH_DEVICE).update)
    updates.append(transformers_update(recipe, data, TORCH_DEVICE, mixed=True))
    for update in updates:  # the first updates load CUDA's libraries
        update(0)
    wait_for_quiet()
    ours, eager, theirs = (1000 * x for x in seconds_an_update(*updates, n_turns=at_most(3, 1)))
    benchmark.pedantic(updates[0], (0,))
    conclude(
        f"{ours:,.2f} ms an update, or {eager:,.2f} without CUDA graphs; "
        f"{theirs / ours:.2f}x transformers ({theirs:,.2f} ms); target {TARGET}x",
        met=theirs / ours >= TARGET,
    )
