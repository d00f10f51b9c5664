"""POPGym's RepeatPreviousMedium (Morad et al., 2023). The control is an LSTM of the same size."""

import math
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from benchmarks.harness import ACTING, latencies
from benchmarks.learning.adaptive_span import spans_of
from benchmarks.learning.memory import Run, ppo
from fastdt import Policy
from fastdt.checkpoint import Checkpoint
from fastdt.envs import evaluate
from fastdt.latency import Stopwatch

ENV, N_TESTS = "popgym:popgym-RepeatPreviousMedium-v0", 500
RECIPE: dict[str, Any] = {
    "env": ENV,
    "steps": 1000,
    "eval_episodes": 0,
    "log_every": 8,  # each round
    "width": 32,
    "n_layers": 1,
    "context": 128,
    "learning_rate": 3e-3,
    "discount": 0,  # An action decides only its own reward.
    "target_kl": 0.05,
    "threads": 1,
}
AGENTS: dict[str, dict[str, Any]] = {
    "score": {},
    "control": {"lstm": True, "n_layers": 0, "width": 56},
    "spans": {"span_ramp": 16, "span_penalty": 1e-4},
}


def mean_return(run: Run) -> float:
    return evaluate(run.policy(), ENV, N_TESTS, seed=run.seed + 1000).mean_return


def step_times(learned: Checkpoint, num_envs: int) -> list[float]:
    """Microseconds with the learned spans, and with the same weights at their first spans."""
    spans = {k: np.ones_like(x) for k, x in learned.weights.items() if k.endswith(".spans")}
    checkpoints = {"learned": learned, "first": replace(learned, weights=learned.weights | spans)}
    watches = {k: Stopwatch(Policy(x, num_envs=num_envs).act) for k, x in checkpoints.items()}
    cards = np.random.default_rng(0).integers(4, size=(256, num_envs))
    for watch in watches.values():
        for obs in cards:  # This fills the caches.
            watch.act(obs, 0.0)
    results = latencies(watches, cycle((obs, 0.0) for obs in cards), 0, ACTING)
    return [round(results[name].p50, 1) for name in checkpoints]


def run(seed: int) -> dict[str, Any]:
    runs = {name: ppo(seed, **RECIPE | settings) for name, settings in AGENTS.items()}
    shapes = {name: x.checkpoint.model.weight_shapes().values() for name, x in runs.items()}
    return {name: mean_return(each) for name, each in runs.items()} | {
        "training_seconds": {name: round(x.metrics[-1]["seconds"]) for name, x in runs.items()},
        "env_steps": runs["score"].metrics[-1]["env_steps"],
        "weights": {name: sum(map(math.prod, own)) for name, own in shapes.items()},
        "learned_spans": spans_of(runs["spans"]).astype(float).round(1).tolist(),
        "step_microseconds": {n: step_times(runs["spans"].checkpoint, n) for n in (1, 64)},
    }
