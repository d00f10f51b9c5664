"""Updates in mixed precision beside transformers, with and without fastdt's CUDA graphs."""

from dataclasses import replace

import pytest

from benchmarks.gpu.jobs import wait_for_other_jobs
from benchmarks.gpu.rehearsal import TORCH_DEVICE, at_most
from benchmarks.harness import TRAINING, median_update_seconds
from benchmarks.peers.training import transformers_update
from benchmarks.speed.test_training import TARGET, learner_for
from benchmarks.workloads import RECIPES
from fastdt import TrajectoryBuffer


@pytest.mark.parametrize("name", RECIPES)
def test_update(benchmark, compare, monkeypatch, name):
    recipe = replace(RECIPES[name], batch_size=at_most(RECIPES[name].batch_size, 1))
    data = TrajectoryBuffer.load(recipe.arrays())
    updates = {"fastdt": learner_for(name, recipe, data, TORCH_DEVICE).update}
    monkeypatch.setattr("fastdt.training.parts.gradients.Graphed", lambda model: model)
    updates["fastdt, without CUDA graphs"] = learner_for(name, recipe, data, TORCH_DEVICE).update
    updates["transformers"] = transformers_update(recipe, data, TORCH_DEVICE, mixed=True)
    for update in updates.values():  # the first updates load CUDA's libraries
        update(0)
    wait_for_other_jobs()
    seconds = median_update_seconds(updates, TRAINING._replace(rounds=at_most(3, 1)))
    benchmark.pedantic(updates["fastdt"], (0,))
    compare("one update", seconds, {"transformers": TARGET})
