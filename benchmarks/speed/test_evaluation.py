"""Evaluating the bundled Hopper policy, beside the usual loop of transformers and Gymnasium."""

import time

from benchmarks.peers.training import as_transformers, usual_evaluation
from fastdt import Policy
from fastdt.cli.demo import ENV_ID, HOPPER
from fastdt.cli.evaluate import DEFAULT_NUM_ENVS
from fastdt.envs import evaluate

EPISODES, TARGET, CORES = 100, 10, 2
PEER_EPISODES = 3  # it plays them one after another, so each step costs the same


def test_100_hopper_episodes(benchmark, report):
    checkpoint = Policy.load(HOPPER).checkpoint
    model, step_seconds = as_transformers(checkpoint), []
    for threads in range(1, CORES + 1):
        start = time.perf_counter()
        n_steps = usual_evaluation(model, checkpoint, ENV_ID, PEER_EPISODES, threads)
        step_seconds.append((time.perf_counter() - start) / n_steps)
    assert n_steps > 500 * PEER_EPISODES  # it runs the same policy, so it hops too

    start = time.perf_counter()
    policy = Policy.load(HOPPER, num_envs=min(DEFAULT_NUM_ENVS, EPISODES), threads=CORES)
    result = benchmark.pedantic(evaluate, (policy, ENV_ID, EPISODES), rounds=1)
    ours, theirs = time.perf_counter() - start, min(step_seconds) * sum(result.lengths)
    report.append(
        f"{EPISODES} Hopper episodes, {sum(result.lengths):,} steps: {ours:.1f} s; the usual loop "
        f"takes {1000 * min(step_seconds):.2f} ms a step, or {theirs:.0f} s; "
        f"{theirs / ours:.1f}x, target {TARGET}x"
    )
    assert theirs / ours >= TARGET
