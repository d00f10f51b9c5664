"""A module that `fastdt.train` has trained, beside its peers, and what validation costs."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import fastdt
from benchmarks.harness import ACTING, Contender, Schedule, latencies, median_update_seconds, timed
from benchmarks.peers.runtimes import exported_graphs, torch_graph
from benchmarks.speed.common import require
from benchmarks.speed.test_tracing import PAUSES, warmed
from benchmarks.workloads import d4rl_arrays
from fastdt.interop import load_checkpoint
from fastdt.latency import synthetic_inputs
from fastdt.training.methods.decision_transformer import Imitation, TrainConfig
from fastdt.training.parts.held_out import Split
from fastdt.training.run.processes import Processes
from fastdt.training.run.record import read_record

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_your_own_model.py"


class LastAction(nn.Module):
    """The peers are spared the other head, the units and the history."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, returns, states, actions):
        action = self.model(returns, states, actions, None)[0][:, -1]
        return action, action.clone()


@pytest.fixture(scope="module")
def rotary(tmp_path_factory):
    require("onnx", "onnxruntime", "openvino")
    example, folder = runpy.run_path(str(EXAMPLE)), tmp_path_factory.mktemp("rotary")
    model = example["RotaryDT"](17, 6)
    fastdt.train(d4rl_arrays(5000), folder, model=model, loss=example["loss"], steps=20)
    module = LastAction(model).requires_grad_(False).eval()
    window = torch.randn(1, 20), torch.randn(1, 20, 17), torch.randn(1, 20, 6)
    graphs = exported_graphs(module, window, cores=2)
    compiled = torch.compile(module, dynamic=False, options={"freezing": True, "cpp_wrapper": True})
    graphs[Contender("torch.compile", "threads=1")] = torch_graph(compiled, 1)
    graphs[Contender("PyTorch", "threads=1")] = torch_graph(module, 1)
    return folder, graphs, [x.numpy() for x in window]


@pytest.mark.parametrize("pacing", PAUSES)
def test_trained_module(benchmark, report, rotary, pacing):
    folder, graphs, window = rotary
    contenders = {name: lambda *_, graph=graph: graph(window) for name, graph in graphs.items()}
    for threads in (1, 2):
        policy = fastdt.Policy.load(folder, threads=threads)
        contenders[Contender("fastdt", f"threads={threads}")] = policy.act
    inputs = synthetic_inputs(policy.checkpoint)
    results = benchmark.pedantic(
        latencies, (warmed(contenders, inputs), inputs, PAUSES[pacing], ACTING)
    )
    times = {name: latency.p50 for name, latency in results.items()}
    ours = min(time for name, time in times.items() if name not in graphs)
    peer = min(graphs, key=times.get)
    report += [
        "",
        f"a trained rotary DT, {pacing}: {ours:,.0f} µs, {times[peer] / ours:.2f}x the fastest "
        f"peer (target 2x), which is {peer}: {times[peer]:,.0f} µs",
    ]
    assert times[peer] >= 2 * ours


@pytest.mark.parametrize("steps", [10_000, 1_000_000])
def test_validation(benchmark, report, tmp_path, steps):
    """The default model's validation, against the 100 updates that lie between two."""
    data = fastdt.TrajectoryBuffer.load(d4rl_arrays(steps))
    start = load_checkpoint(fastdt.train(data, tmp_path, steps=1).checkpoint)
    split = Split.of(read_record(tmp_path).data.held_out, data.n_episodes)
    learner = Imitation(start, data, TrainConfig(), torch.device("cpu"), Processes(), split)
    calls = {"update": learner.update, "validate": lambda _: learner.validate()}
    update, validate = benchmark.pedantic(median_update_seconds, (calls, Schedule(5, 0.3))).values()
    seconds, result = timed(fastdt.validate, tmp_path, data, episodes=4)
    n_steps = 2 * len(result.logged)  # As many again are from trained episodes.
    report.append(
        f"{steps:,} steps: validation adds {validate / (100 * update):.1%} (target 5%), "
        f"and replaying {n_steps:,} steps takes {seconds:.1f} s"
    )
    assert validate <= 5 * update
