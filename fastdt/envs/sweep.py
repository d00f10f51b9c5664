"""Evaluating a policy at several target returns, to see how well it follows them."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from fastdt._util.progress import progress_bar
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.envs.evaluation import Evaluation, environment_for, evaluate
from fastdt.policy import Policy


def sweep_targets(
    checkpoint: Checkpoint,
    targets: Sequence[float | None],
    *,
    env: str | None,
    env_options: Mapping[str, Any],
    episodes: int,
    seed: int,
    num_envs: int,
    **engine: Any,
) -> tuple[list[Evaluation], dict[str, Any]]:
    """Plays `episodes` episodes for each target. Gives their results, and how they were played.

    `engine` has further options of `Policy`.
    """
    env_id, options = environment_for(checkpoint, env, env_options)
    policy = Policy(checkpoint, num_envs=min(num_envs, episodes), seed=seed, **engine)
    results: list[Evaluation] = []
    start = time.perf_counter()
    with redirect_stdout(sys.stderr), progress_bar() as bar:  # Environments may print.
        task = bar.add_task("episodes", total=episodes * len(targets))

        def show(n_finished: int, n_steps: int) -> None:
            n_finished += episodes * len(results)
            bar.update(task, completed=n_finished, description=f"episodes, {n_steps:,} steps")

        for target in targets:
            policy.reset(target)
            results.append(
                evaluate(policy, env, episodes, seed=seed, env_options=options, progress=show)
            )
    return results, {
        "env": env_id,
        "env_options": options,
        "seed": seed,
        "num_envs": policy.num_envs,
        "seconds": time.perf_counter() - start,
    }


def best_return_in(dataset: str, reading: Mapping[str, Any]) -> float:
    """`reading` has the options of `TrajectoryBuffer.load`."""
    if not (data := TrajectoryBuffer.load(dataset, **reading)).has_rewards:
        raise ValueError(f"{dataset} has no rewards, so it has no best return to mark")
    return float(data.episodes.returns.max())


def summarize_sweep(targets: list[float], results: list[Evaluation]) -> dict[str, Any]:
    means = [result.mean_return for result in results]
    varies = np.ptp(targets) > 0 and np.ptp(means) > 0
    return {
        "targets": targets,
        "mean_returns": means,
        "standard_errors": [result.standard_error for result in results],
        "correlation": float(np.corrcoef(targets, means)[0, 1]) if varies else None,
    }
