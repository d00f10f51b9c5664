"""Updates a second with the paper's recipes, sampling included, beside transformers and d3rlpy."""

import pytest
import torch

from benchmarks import d3rlpy_peer
from benchmarks.training_cases import RECIPES, seconds_an_update
from benchmarks.training_peers import transformers_update
from benchmarks.turns import wait_for_quiet
from fastdt import TrajectoryBuffer
from fastdt.checkpoint import Checkpoint
from fastdt.models import DecisionTransformer
from fastdt.training.config import TrainConfig
from fastdt.training.imitation import Imitation
from fastdt.training.processes import Processes
from fastdt.training.settings import PRESETS
from fastdt.training.specs import derive_specs

TARGET = 2
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *(pytest.param(name, "cpu", id=f"{name}_update") for name in RECIPES),
        *(
            pytest.param(name, "cuda", id=f"{name}_update_cuda", marks=needs_gpu)
            for name in RECIPES
        ),
    ],
)
def test_update(benchmark, report, name, device):
    """In float32 on a CPU, and in mixed precision, which d3rlpy lacks, on a GPU."""
    recipe, on_gpu = RECIPES[name], device == "cuda"
    data = TrajectoryBuffer.load(recipe.arrays())
    config = TrainConfig(**PRESETS[name])
    spec, acting = derive_specs(data, None, config)
    sizes = (config.batch_size, spec.context, spec.n_layers, spec.n_heads)
    assert sizes == (recipe.batch_size, recipe.context, recipe.n_layers, recipe.n_heads)
    start = Checkpoint(spec, acting, DecisionTransformer(spec).weights())
    learner = Imitation(start, data, config, torch.empty(0, device=device).device, Processes())
    plain = transformers_update(recipe, data, device, on_gpu)
    if on_gpu:  # the first updates load CUDA's libraries
        plain(0), learner.update(0)
    wait_for_quiet()
    ours, theirs = seconds_an_update(learner.update, plain)
    seconds = {"transformers": theirs}
    if not on_gpu and (apart := d3rlpy_peer.call("time_update", name, device)):
        seconds["d3rlpy"] = apart
    benchmark.pedantic(learner.update, (0,), rounds=1)

    speedup = min(seconds.values()) / ours
    peers = ", ".join(f"{peer} {1000 * value:,.1f} ms" for peer, value in seconds.items())
    summary = f"{1000 * ours:,.1f} ms an update; {peers}; {speedup:.2f}x, target {TARGET}x"
    benchmark.extra_info.update(seconds, fastdt=ours, speedup=speedup, summary=summary)
    report.append(f"training, {name} recipe on {device}: {summary}")
    assert speedup >= TARGET
