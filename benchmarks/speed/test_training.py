"""Updates a second with the paper's recipes, sampling included, beside transformers and d3rlpy."""

import pytest
import torch

from benchmarks.peers import d3rlpy
from benchmarks.peers.training import transformers_update
from benchmarks.training_cases import RECIPES, seconds_an_update
from fastdt import TrajectoryBuffer
from fastdt.checkpoint import Checkpoint
from fastdt.models import DecisionTransformer
from fastdt.training.config import TrainConfig
from fastdt.training.imitation import Imitation
from fastdt.training.processes import Processes
from fastdt.training.reward_head import with_reward_head
from fastdt.training.settings import PRESETS
from fastdt.training.specs import derive_specs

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
def test_update(benchmark, report, name):
    recipe = RECIPES[name]
    data = TrajectoryBuffer.load(recipe.arrays())
    learner = learner_for(name, recipe, data, "cpu")
    ours, theirs = seconds_an_update(
        learner.update, transformers_update(recipe, data, "cpu", False)
    )
    seconds = {"transformers": theirs}
    if apart := d3rlpy.call("time_update", name, "cpu"):
        seconds["d3rlpy"] = apart
    benchmark.pedantic(learner.update, (0,), rounds=1)

    speedup = min(seconds.values()) / ours
    peers = ", ".join(f"{peer} {1000 * value:,.1f} ms" for peer, value in seconds.items())
    summary = f"{1000 * ours:,.1f} ms an update; {peers}; {speedup:.2f}x, target {TARGET}x"
    benchmark.extra_info.update(seconds, fastdt=ours, speedup=speedup, summary=summary)
    report.append(f"training, {name} recipe: {summary}")
    assert speedup >= TARGET
