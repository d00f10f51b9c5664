"""Evaluating a policy at several target returns, to see how well it follows them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastdt._util.progress import progress_bar
from fastdt.envs.evaluation import Evaluation, evaluate
from fastdt.policy import Policy


def sweep_targets(
    policy: Policy, targets: Sequence[float | None], episodes: int, **options: Any
) -> list[Evaluation]:
    """Plays `episodes` episodes for each target. `options` are those of `evaluate`."""
    results: list[Evaluation] = []
    with progress_bar() as bar:
        task = bar.add_task("episodes", total=episodes * len(targets))

        def show(n_finished: int, n_steps: int) -> None:
            n_finished += episodes * len(results)
            bar.update(task, completed=n_finished, description=f"episodes, {n_steps:,} steps")

        for target in targets:
            policy.reset(target)
            results.append(evaluate(policy, episodes=episodes, progress=show, **options))
    return results


def summarize_sweep(targets: list[float], results: list[Evaluation]) -> dict[str, Any]:
    means = [result.mean_return for result in results]
    varies = np.ptp(targets) > 0 and np.ptp(means) > 0
    return {
        "targets": targets,
        "mean_returns": means,
        "standard_errors": [result.standard_error for result in results],
        "correlation": float(np.corrcoef(targets, means)[0, 1]) if varies else None,
    }
