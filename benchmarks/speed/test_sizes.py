"""`act` and `accelerate` at sizes that nothing was tuned to, back to back, beside their peers."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from benchmarks.harness import BRIEF_ACTING, Contender, latencies
from benchmarks.peers.runtimes import exported_graphs
from benchmarks.peers.trimmed import Trimmed, WindowLoop, window_inputs
from benchmarks.speed import accelerate
from benchmarks.speed.common import RUNTIMES, confined_to, fastest_setups, require
from fastdt import Policy
from fastdt._engine import instruction_sets
from fastdt.latency import Stopwatch, synthetic_inputs
from fastdt.models.untrained import untrained
from fastdt.spec import ATARI_CONVS, ActingSpec, ModelSpec, Space
from support.loops import Sizes

BASE = ModelSpec((17,), 6, width=96, n_layers=2, n_heads=3, context=10)
SIZES = {
    "width 48": replace(BASE, width=48),
    "width 300": replace(BASE, width=300, n_heads=6),
    "width 1024": replace(BASE, width=1024, n_heads=16),
    "context 1": replace(BASE, context=1),
    "context 100": replace(BASE, context=100),
    "context 1000": replace(BASE, context=1000),
    "376 observations": replace(BASE, state_shape=(376,), n_actions=17),
    "dict": replace(BASE, state_shape=(31,)),
    "image": replace(BASE, state_shape=(3, 64, 64), convs=ATARI_CONVS),
    "3 environments": BASE,
    "250 environments": BASE,
    "4096 environments": replace(BASE, width=48, context=5),
    "avx2": BASE,
    "avx2, width 300": replace(BASE, width=300, n_heads=6),
}
KEYS = tuple(map(Space, ("observation", "achieved", "desired"), ((25,), (3,), (3,))))


def peer_act(checkpoint, num_envs, graph, history, actions):
    """Fills a peer's window with fastdt's history, and checks its actions at the last two steps."""
    model, known = Trimmed(checkpoint).model, iter(actions)

    def replay(inputs):
        encoded = model.embed_state(torch.from_numpy(inputs[2])).numpy()
        return np.atleast_2d(next(known)), encoded

    loop = WindowLoop(checkpoint, num_envs, replay)
    act = loop.act
    for arguments in history[:-2]:
        act(*arguments)
    loop.graph = graph
    np.testing.assert_allclose([act(*each) for each in history[-2:]], actions[-2:], atol=1e-4)
    return act


@pytest.mark.parametrize("name", SIZES)
def test_size(benchmark, report, monkeypatch, name):
    require(*RUNTIMES)
    if name.startswith("avx2"):  # the peers keep their widest instructions
        if "avx2" not in instruction_sets():
            pytest.skip("this processor has no AVX2")
        monkeypatch.setenv("FASTDT_ISA", "avx2")
    spec, num_envs = SIZES[name], int(name.split()[0]) if "environments" in name else None
    acting = ActingSpec(
        state_std=(255.0 if spec.convs else 1.0,),
        observation_keys=KEYS * (name == "dict"),
        target_return=1,
    )
    checkpoint = untrained(spec, acting)
    inputs = synthetic_inputs(checkpoint, num_envs)
    history, watches = list(islice(inputs, spec.context + 3)), {}
    with confined_to(2):
        for threads in (1, 2):
            policy = Policy(checkpoint, num_envs=num_envs, threads=threads)
            watch = watches[Contender("fastdt", f"threads={threads}")] = Stopwatch(policy.act)
            actions = [watch.act(*arguments) for arguments in history]
        example = tuple(map(torch.from_numpy, window_inputs(checkpoint, num_envs)))
        for fused in (False, True):
            for peer, graph in exported_graphs(Trimmed(checkpoint, fused), example, 2).items():
                watch = Stopwatch(peer_act(checkpoint, num_envs, graph, history, actions))
                watch.act(*next(inputs))
                watches[peer._replace(setup=peer.setup + ", fused attention" * fused)] = watch
        best = fastest_setups(latencies(watches, inputs, 0, BRIEF_ACTING))
        benchmark.pedantic(policy.act, next(inputs), rounds=5)

    ours, peer = sorted(best, key=lambda contender: contender.runtime != "fastdt")[:2]
    speedup = best[peer].p50 / best[ours].p50
    report.append(
        f"{name:<20}{speedup:5.1f}x{best[ours].p50:10,.0f} µs ({ours.setup})"
        f"{best[peer].p50:10,.0f} µs ({peer.runtime}, {peer.setup})"
    )
    assert speedup >= 1


SMALL = Sizes(state=17, actions=6, context=10, width=96, layers=2, heads=3)
ACCELERATED = {
    "width 48": SMALL._replace(width=48),
    "width 1024": SMALL._replace(width=1024, heads=16, context=4),
    "context 1": SMALL._replace(context=1),
    "context 150": SMALL._replace(context=150),
    "376 observations": SMALL._replace(state=376, actions=17),
}


@pytest.mark.parametrize("name", ACCELERATED)
def test_accelerated_size(benchmark, report, name):
    case = accelerate.CASES["transformers"]._replace(sizes=ACCELERATED[name])
    times = benchmark.pedantic(accelerate.measure, (case,))["back to back"]
    speedup = times["original"] / times["accelerated"]
    report.append(f"accelerate, {name:<20}{speedup:5.1f}x{times['accelerated']:10,.0f} µs")
    assert speedup >= 1
