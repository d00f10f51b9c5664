"""Updates a second with the paper's recipes, sampling included, beside transformers and d3rlpy."""

import pytest
import torch

from benchmarks.harness import in_subprocess, median_update_seconds
from benchmarks.peers import d3rlpy
from benchmarks.peers.training import transformers_update
from benchmarks.workloads import RECIPES
from fastdt import TrajectoryBuffer
from fastdt.checkpoint import Checkpoint
from fastdt.models import DecisionTransformer
from fastdt.training.methods.decision_transformer import Imitation, TrainConfig
from fastdt.training.parts.reward_head import with_reward_head
from fastdt.training.parts.specs import derive_specs
from fastdt.training.run.processes import Processes
from fastdt.training.run.settings import PRESETS

TARGET = 2


def learner_for(name, recipe, data, device):
    config = TrainConfig(**PRESETS[name] | {"batch_size": recipe.batch_size})
    spec, acting = derive_specs(data, None, config)
    sizes = (spec.context, spec.n_layers, spec.n_heads)
    assert sizes == (recipe.context, recipe.n_layers, recipe.n_heads)
    start = Checkpoint(spec, acting, DecisionTransformer(spec).weights())
    start = with_reward_head(start, data, config)  # as by default, though the peers have none
    return Imitation(start, data, config, torch.empty(0, device=device).device, Processes())


@pytest.mark.parametrize("name", RECIPES, ids="{}_update".format)
def test_update(benchmark, compare, name):
    recipe = RECIPES[name]
    data = TrajectoryBuffer.load(recipe.arrays())
    learner = learner_for(name, recipe, data, "cpu")
    theirs = transformers_update(recipe, data, "cpu", mixed=False)
    seconds = median_update_seconds({"fastdt": learner.update, "transformers": theirs})
    if d3rlpy.PYTHON:
        seconds["d3rlpy"] = in_subprocess(d3rlpy.PYTHON, d3rlpy.time_update, name)
    benchmark.pedantic(learner.update, (0,), rounds=1)
    compare("one update", seconds, dict.fromkeys(seconds.keys() - {"fastdt"}, TARGET))
