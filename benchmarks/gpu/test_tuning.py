"""Where the GPU's time goes, what each optimisation gains, and whether other tiles are faster.

Each variant of a pass is captured as a graph and timed whole, since launches overlap.
"""

from contextlib import suppress
from itertools import count, pairwise
from statistics import median

import pytest
import torch
from triton.runtime.errors import TritonError
from triton.runtime.jit import KernelInterface

from benchmarks.cases import checkpoint_of
from benchmarks.gpu.jobs import wait_for_other_jobs
from benchmarks.gpu.rehearsal import at_most, sized
from benchmarks.harness import timed
from fastdt.compiler import compile_policy
from fastdt.engines.cuda.gpu import Gpu
from fastdt.engines.cuda.network import PolicyNetwork
from fastdt_kernels import attention, decode_attention, gates, linear, mlp

CASES = ["gym:1", "gym:64", "gym:4096", "online_dt:1", "atari:1", "gtrxl:1"]  # model:num_envs
TILE_CHOICES = [
    (linear, "product_tiles"),
    (mlp, "_choose_tiles"),
    (attention, "_choose_tiles"),
    (decode_attention, "_choose_tiles"),
    (gates, "_choose_tiles"),
]


class Passes:
    """A case's step and rebuild, on a full window."""

    def __init__(self, case):
        model, n = case.split(":")
        checkpoint = sized(checkpoint_of(model))
        spec, n = checkpoint.model, at_most(int(n), 2)
        program, self.gpu = compile_policy(spec, checkpoint.weights, fewest_ops=True), Gpu("cuda")
        with self.gpu.working(), self.gpu.device:
            network = PolicyNetwork(program, n, self.gpu.device, torch.float32)
            steps = torch.stack([torch.arange(n), torch.full((n,), 2 * spec.context)])
            inputs, outputs = (
                torch.randn(n, program.n_inputs),
                torch.empty(n, program.outputs.width),
            )
            for cache in network.caches:
                cache.memory.normal_()  # zeros would take less power, and run faster
        self.work = {"step": lambda: network.step(steps, inputs, outputs)}
        if network.rebuilds:
            self.work["rebuild"] = lambda: network.rebuild(steps)

    def capture(self, name, *patches):
        """Each patch is (object, attribute, value)."""
        with pytest.MonkeyPatch.context() as patcher, self.gpu.working():
            for patch in patches:
                patcher.setattr(*patch)
            return self.gpu.capture(self.work[name])

    def microseconds(self, graph):
        def sample(repeats):
            return 1e6 * timed(self.gpu.run, *[graph] * repeats)[0] / repeats

        repeats = at_most(max(round(2000 / sample(1)), 2), 1)
        return median(sample(repeats) for _ in range(at_most(7, 1)))


def intercept(launch):
    """A patch that sends every launch through `launch(name, options, run)`."""
    bind = KernelInterface.__getitem__

    def intercepted(kernel, grid):
        name = kernel.fn.__name__.strip("_").removesuffix("_kernel")
        return lambda *arguments, **options: launch(
            name, options, lambda: bind(kernel, grid)(*arguments, **options)
        )

    return KernelInterface, "__getitem__", intercepted


def prefix_graphs(passes, name):
    """The names of a pass's launches, and graphs of its first launch, its first two, and so on."""
    names = []
    passes.capture(name, intercept(lambda kernel, _, run: (names.append(kernel), run())))
    names = names[: len(names) // 2]  # a capture runs the pass twice

    def first(n):
        counter = count()
        return intercept(lambda *call: next(counter) % len(names) < n and call[2]())

    return names, [passes.capture(name, first(n + 1)) for n in range(len(names))]


@pytest.mark.parametrize("case", CASES)
def test_launches(benchmark, conclude, case):
    switches = {
        "without overlapping launches": [
            intercept(lambda _, options, run: (options.update(launch_pdl=False), run()))
        ],
        "without split float16": [(linear, "MANY_ROWS", 2**62), (mlp, "MANY_ROWS", 2**62)],
    }
    passes, lines = Passes(case), []
    prefixes = {name: prefix_graphs(passes, name) for name in passes.work}
    switched = {
        name: {label: passes.capture(name, *patches) for label, patches in switches.items()}
        for name in passes.work
    }
    wait_for_other_jobs()
    for name, (kernels, graphs) in prefixes.items():
        ends = [0, *map(passes.microseconds, graphs)]
        others = (f"{passes.microseconds(x):,.1f} {label}" for label, x in switched[name].items())
        lines.append(f"{name} {ends[-1]:,.1f} µs; {'; '.join(others)}")
        added = (f"{x} {b - a:,.1f}" for x, (a, b) in zip(kernels, pairwise(ends), strict=True))
        lines.append("  " + ", ".join(added))
    benchmark.pedantic(passes.gpu.run, (graphs[-1],))
    conclude("\n".join(lines))


def neighbours(tiles):
    """With one size halved or doubled, or with one more or one fewer stage."""
    for field, size in tiles._asdict().items():
        for other in (size - 1, size + 1) if field == "n_stages" else (size // 2, 2 * size):
            if other:
                yield tiles._replace(**{field: other})


def sweep(passes, name, module, function):
    """For each shape that a pass launches: a label, and a graph for each tiling, fastdt's first."""
    choose, chosen = getattr(module, function), {}
    graph = passes.capture(name, (module, function, lambda *x: chosen.setdefault(x, choose(*x))))
    for shape, tiles in chosen.items():
        graphs = {tiles: graph}
        for other in list(neighbours(tiles))[: at_most(99, 1)]:
            choices = chosen | {shape: other}
            patch = module, function, lambda *x, choices=choices: choices.get(x) or choose(*x)
            with suppress(TritonError, RuntimeError):  # such tiles do not compile, or do not fit
                graphs[other] = passes.capture(name, patch)
        yield f"{module.__name__.partition('.')[2]}{shape}", graphs


@pytest.mark.parametrize("name", ["step", "rebuild"])
@pytest.mark.parametrize("case", CASES)
def test_tiles(benchmark, conclude, case, name):
    passes, lines = Passes(case), []
    if name not in passes.work:
        pytest.skip("sliding attention rebuilds nothing")
    sweeps = [each for choice in TILE_CHOICES for each in sweep(passes, name, *choice)]
    wait_for_other_jobs()
    for label, graphs in sweeps:
        times = {tiles: passes.microseconds(graph) for tiles, graph in graphs.items()}
        chosen, *others = times
        best = (f"{tuple(x)} {times[x]:,.1f}" for x in sorted(others, key=times.get)[:3])
        lines.append(f"{label}: {tuple(chosen)} {times[chosen]:,.1f} µs; {', '.join(best)}")
    benchmark.pedantic(passes.gpu.run, (graphs[chosen],))
    conclude("\n".join(lines))
