"""Evaluating the bundled Hopper policy, beside the usual loop of transformers and Gymnasium."""

from benchmarks.harness import timed
from benchmarks.peers.training import as_transformers, usual_evaluation
from benchmarks.speed.common import require
from fastdt import Policy
from fastdt.cli.evaluate import DEFAULT_NUM_ENVS
from fastdt.envs import evaluate
from fastdt.envs.demo import ENV_ID, HOPPER

EPISODES, TARGET, CORES = 100, 10, 2
PEER_EPISODES = 3  # it plays them one after another, so each step costs the same


def test_100_hopper_episodes(benchmark, compare):
    require("mujoco")
    checkpoint = Policy.load(HOPPER).checkpoint
    model, step_seconds = as_transformers(checkpoint), []
    for threads in range(1, CORES + 1):
        took, n_steps = timed(usual_evaluation, model, checkpoint, ENV_ID, PEER_EPISODES, threads)
        step_seconds.append(took / n_steps)
    assert n_steps > 500 * PEER_EPISODES  # the peer runs the same policy, so it must not fall early

    num_envs = min(DEFAULT_NUM_ENVS, EPISODES)
    loading, policy = timed(Policy.load, HOPPER, num_envs=num_envs, threads=CORES)
    playing, result = benchmark.pedantic(timed, (evaluate, policy, ENV_ID, EPISODES))
    n_steps, step = sum(result.lengths), min(step_seconds)
    seconds = {"fastdt": loading + playing, "the usual loop": n_steps * step, "  a step": step}
    compare(f"{n_steps:,} steps", seconds, {"the usual loop": TARGET})
