"""An update of the paper's recipes, sampling included. All the contenders take turns."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

from benchmarks.harness import median_update_seconds, served_by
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
    updates = {
        "fastdt": learner.update,
        "transformers": transformers_update(recipe, data, "cpu", mixed=False),
        "torch.compile": transformers_update(recipe, data, "cpu", mixed=False, compiled=True),
    }
    with ExitStack() as stack:
        if d3rlpy.PYTHON:
            update = stack.enter_context(served_by(d3rlpy.PYTHON, d3rlpy.update))
            updates["d3rlpy"] = partial(update, name)
        seconds = median_update_seconds(updates)
    benchmark.pedantic(learner.update, (0,), rounds=1)
    compare("one update", seconds, dict.fromkeys(seconds.keys() - {"fastdt"}, TARGET))
