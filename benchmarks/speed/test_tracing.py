"""Traced models, beside the imported model, the original and ONNX Runtime in the same run."""

from dataclasses import replace
from itertools import cycle, islice

import pytest
import torch

import fastdt
from benchmarks.cases import checkpoint_of
from benchmarks.harness import ACTING, latencies
from benchmarks.peers.runtimes import onnx_runtime_graph
from benchmarks.speed.common import require
from fastdt.latency import Stopwatch, synthetic_inputs
from fastdt.models import DecisionTransformer

PAUSES = {"back_to_back": 0, "paced": 0.002}


def warmed(contenders, inputs, n_steps=25):
    watches = {name: Stopwatch(act) for name, act in contenders.items()}
    for watch in watches.values():
        for arguments in islice(inputs, n_steps):
            watch.act(*arguments)
    return watches


@pytest.mark.parametrize("pacing", PAUSES)
def test_traced_policy(benchmark, report, pacing):
    checkpoint = checkpoint_of("gym")
    model, inputs = DecisionTransformer.from_checkpoint(checkpoint), synthetic_inputs(checkpoint)
    sizes = {"observation_shape": (11,), "n_actions": 3, "context": 20}
    traced = fastdt.trace(
        lambda *x: model(*x).tanh(), **sizes, return_scale=1000, target_return=3600
    )
    watches = warmed({"imported": fastdt.Policy(checkpoint).act, "traced": traced.act}, inputs)
    results = benchmark.pedantic(latencies, (watches, inputs, PAUSES[pacing], ACTING))
    ours, imported = results["traced"].p50, results["imported"].p50
    report += [
        "",
        f"traced, {pacing}: {ours:.0f} µs, {ours / imported:.2f}x (target 1.15x)",
    ]
    assert ours <= 1.15 * imported


@pytest.mark.parametrize("pacing", PAUSES)
@torch.no_grad()
def test_accelerate_by_tracing(benchmark, report, pacing):
    """A model that no adapter knows: the paper's size, with RMSNorm and SwiGLU."""
    require("onnx", "onnxruntime")
    spec = replace(checkpoint_of("gym").model, rms_norm=True, gated_mlp=True, activation="silu")
    original, accelerated, frozen = (DecisionTransformer(spec).eval() for _ in range(3))
    episode = (
        torch.randn(1, 999),
        torch.randn(1, 999, 11),
        torch.randn(1, 999, 3),
        torch.arange(999)[None],
    )
    windows = [tuple(x[:, end - 20 : end].clone() for x in episode) for end in range(20, 999)]
    for window in windows:
        window[2][:, -1] = 0

    names = [f"input{i}" for i in range(4)]
    exported = torch.onnx.export(original, windows[0], input_names=names, verbose=False)
    models = {
        "original": original,
        "fastdt": fastdt.accelerate(accelerated),
        "frozen": fastdt.accelerate(frozen, frozen=True),
    }
    contenders = {name: lambda x, _, model=model: model(*x) for name, model in models.items()}
    for threads in (1, 2):
        graph = onnx_runtime_graph(exported.model_proto.SerializeToString(), threads)
        contenders[f"ONNX Runtime {threads}"] = lambda _, arrays, graph=graph: graph(arrays)
    inputs = cycle((window, [x.numpy() for x in window]) for window in windows)
    results = benchmark.pedantic(
        latencies, (warmed(contenders, inputs), inputs, PAUSES[pacing], ACTING)
    )

    times = {name: latency.p50 for name, latency in results.items()}
    ours, peer = times["fastdt"], min(times["ONNX Runtime 1"], times["ONNX Runtime 2"])
    benchmark.extra_info.update(times)
    report += [
        "",
        f"accelerate by tracing, {pacing}: "
        + ", ".join(f"{name} {x:,.0f} µs" for name, x in times.items()),
    ]
    report.append(
        f"  {times['original'] / ours:.1f}x the original (target 4x), "
        f"{peer / ours:.1f}x ONNX Runtime (target 2x)"
    )
    assert times["original"] >= 4 * ours and peer >= 2 * ours
