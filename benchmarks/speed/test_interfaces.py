"""Each kind of policy through Python, C and `fastdt bench`, at sizes that nothing was tuned to.

Calls are back to back on one thread. No interface may take a quarter longer than the fastest, with
an allowance of a few microseconds for a call from Python.
"""

import json
import sys
from dataclasses import replace
from itertools import islice
from statistics import median

import pytest

import fastdt
from benchmarks.harness import SETTLE, take_turns, timed
from benchmarks.speed.c_library import UNTIMED_CALLS, c_calls
from fastdt.latency import Stopwatch, synthetic_inputs
from fastdt.models import DecisionTransformer
from fastdt.models.untrained import untrained
from fastdt.spec import ATARI_CONVS, ActingSpec, ModelSpec, Space, StatePart
from support.builds import run

SIZES = {
    "small": ModelSpec((9,), 4, width=40, n_layers=2, n_heads=2, context=7),
    "large": ModelSpec((67,), 12, width=224, n_layers=4, n_heads=7, context=17),
}
ROUNDS, N_CALLS = 7, 60
MOST_SLOWER, PYTHON_MICROSECONDS = 1.25, 3


def plain(spec, acting=None, **changes):
    return fastdt.Policy(
        untrained(replace(spec, **changes), ActingSpec(target_return=1, **acting or {}))
    )


def traced(spec):
    model = DecisionTransformer(replace(spec, rms_norm=True, gated_mlp=True, activation="silu"))
    sizes = {"n_actions": spec.n_actions, "context": spec.context}
    return fastdt.trace(model.eval(), observation_shape=spec.state_shape, **sizes, target_return=1)


def camera(spec):
    image = Space.of_array("camera", (side := spec.width // 2 + 20, side, 3), "uint8")
    keys = image, Space("joints", spec.state_shape)
    parts = StatePart(image.image_shape, ATARI_CONVS), StatePart(spec.state_shape)
    stds = [255.0] * image.size + [1.0] * spec.state_size
    acting = {"observation_keys": keys, "state_std": stds}
    return plain(spec, acting, state_shape=(len(stds),), parts=parts)


def multi_discrete(spec):
    acting = {"action_space": Space.discrete([5] * spec.n_actions), "sample": True}
    return plain(spec, acting, n_actions=5 * spec.n_actions, head="categorical")


def gtrxl(spec):
    flags = {"relative_positions": True, "gated": True, "attention": "sliding"}
    return plain(spec, context=10 * spec.context, **flags)


# How each policy is made, and the options that it is loaded with.
FEATURES = {
    "float32": (plain, {}),
    "int16": (plain, {"precision": "int16"}),
    "int8": (plain, {"precision": "int8"}),
    "5 environments": (plain, {"num_envs": 5}),
    "traced": (traced, {}),
    "camera": (camera, {}),
    "MultiDiscrete": (multi_discrete, {}),
    "GTrXL": (gtrxl, {}),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("feature", FEATURES)
def test_interfaces(benchmark, tables, tmp_path, feature, size):
    make, options = FEATURES[feature]
    file = make(SIZES[size]).save(tmp_path / "policy.fastdt")
    load_seconds, policy = timed(fastdt.Policy.load, file, **options)
    inputs = synthetic_inputs(policy.checkpoint, options.get("num_envs"))

    def python_turn():
        watch = Stopwatch(fastdt.Policy.load(file, **options).act)
        for arguments in islice(inputs, UNTIMED_CALLS + N_CALLS):
            watch.act(*arguments)
        return watch.samples[UNTIMED_CALLS:]

    turns = {
        "Python": python_turn,
        "C": lambda: [each for each, _ in c_calls(file, N_CALLS, **options)],
    }
    samples = benchmark.pedantic(take_turns, (turns, ROUNDS, SETTLE))
    times = {name: median(each) for name, each in samples.items()}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    seconds, output = timed(run, sys.executable, "-m", "fastdt", "bench", file, "--json", *flags)
    # The command cannot take turns, so its figure is shown but not judged.
    reported = json.loads(output)["latency_us"]["fastdt"]["back_to_back"]["p50"]
    tables["A call through each interface"].append(
        {"Policy": f"{feature}, {size}"}
        | {f"{name}, µs": f"{each:,.1f}" for name, each in times.items()}
        | {"`fastdt bench`, µs": f"{reported:,.1f}", "The whole command, s": f"{seconds:.1f}"}
        | {"`Policy.load`, ms": f"{1e3 * load_seconds:,.0f}"}
    )
    assert max(times.values()) <= MOST_SLOWER * min(times.values()) + PYTHON_MICROSECONDS
