"""What warming the caches gains in a paced loop, and the CPU time that it costs."""

import time
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest

from benchmarks.cases import CASES, checkpoint_of
from benchmarks.harness import SETTLE, take_turns
from benchmarks.speed.common import confined_to
from fastdt import Policy
from fastdt.latency import Stopwatch, synthetic_inputs

# A sliding step reads the same weights and needs no prefill, so `background` only warms for it.
SETUPS = {
    "Not warmed": ("sliding", {"background": False}),
    "Warmed": ("sliding", {}),
    "Default": ("window", {}),
    "Busy wait": ("window", {"busy_wait": True}),
}
PACED = [case for case in CASES if case.pause and case.threads == 1 and case.target]
ROUNDS, SECONDS = 4, 0.25


@pytest.mark.parametrize("case", PACED, ids=lambda case: case.name)
def test_warming(benchmark, tables, case):
    checkpoint = checkpoint_of(case.model)
    inputs = synthetic_inputs(checkpoint)

    def turn(attention, options):
        """A new policy each time, since one that busy-waits would disturb the others."""
        model = replace(checkpoint.model, attention=attention)
        watch = Stopwatch(Policy(replace(checkpoint, model=model), **options).act)
        for step, arguments in enumerate(islice(inputs, model.context + 5)):
            watch.pause = case.pause * (step >= model.context)
            watch.act(*arguments)
        watch.samples, start, used = [], time.perf_counter(), time.process_time()
        while (seconds := time.perf_counter() - start) < SECONDS:
            watch.act(*next(inputs))
        return [(sample, (time.process_time() - used) / seconds) for sample in watch.samples]

    turns = {name: partial(turn, *setup) for name, setup in SETUPS.items()}
    with confined_to(2):
        samples = benchmark.pedantic(take_turns, (turns, ROUNDS, SETTLE))
    medians = {name: np.median(each, 0) for name, each in samples.items()}
    cells = {name: f"{micros:,.0f} ({cores:.2f})" for name, (micros, cores) in medians.items()}
    tables["Warming: p50 µs (cores in use)"].append({"Case": case.name} | cells)
