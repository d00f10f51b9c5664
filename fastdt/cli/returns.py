"""`fastdt eval` on one policy in an environment: at one target return, or at several."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastdt._util.plots import plot_returns
from fastdt.checkpoint import Checkpoint
from fastdt.cli.output import print_json

if TYPE_CHECKING:
    from fastdt.envs import Evaluation


def evaluate(checkpoint: Checkpoint, video: Path | None, as_json: bool, **playing: Any) -> None:
    from fastdt.envs.sweep import sweep_targets

    target = checkpoint.acting.target_return
    (result,), conditions = sweep_targets(checkpoint, [target], **playing)
    env, env_options, seed = (conditions[name] for name in ("env", "env_options", "seed"))
    if as_json:
        names = "mean_return", "standard_error", "normalized_score", "returns", "lengths"
        report = {name: getattr(result, name) for name in names}
        print_json(report | {"target_return": target} | conditions)
    else:
        _print_result(result, target, seed, conditions["seconds"])
    if video:
        from fastdt.envs.video import record_video

        total = record_video(checkpoint, env, env_options, seed, video)
        print(f"wrote {video}, an episode with return {total:,.1f}", file=sys.stderr)


def sweep(
    checkpoint: Checkpoint,
    targets: list[float],
    data: str | None,
    reading: dict[str, Any],
    plot: Path,
    as_json: bool,
    **playing: Any,
) -> None:
    from fastdt.envs.sweep import best_return_in, summarize_sweep, sweep_targets

    if not checkpoint.model.return_token:
        raise ValueError("the policy reads no return-to-go, so --targets would change nothing")
    best = best_return_in(data, reading) if data else checkpoint.acting.dataset_best_return
    results, conditions = sweep_targets(checkpoint, targets, **playing)
    summary = summarize_sweep(targets, results)
    summary.update(dataset_best_return=best, plot=str(plot))
    plot_returns(targets, summary["mean_returns"], summary["standard_errors"], best, plot)
    if as_json:
        print_json(summary | conditions)
    else:
        _print_sweep(summary)


def _print_result(result: "Evaluation", target: float | None, seed: int, seconds: float) -> None:
    error = result.standard_error
    asked = "no target" if target is None else f"target {target:g}"
    spread = "" if error is None else f" ± {error:,.1f} (standard error)"
    print(f"{result.env_id}, {asked}, seed {seed}")
    print(f"mean return {result.mean_return:,.1f}{spread}")
    print(f"worst {min(result.returns):,.1f}, best {max(result.returns):,.1f}")
    if result.normalized_score is not None:
        print(f"D4RL-normalised score {result.normalized_score:.1f}")
    print(f"{len(result.returns):,} episodes, {sum(result.lengths):,} steps, {seconds:.1f} s")


def _print_sweep(summary: dict[str, Any]) -> None:
    print(f"{'requested':>12}{'achieved':>12}")
    columns = (summary[name] for name in ("targets", "mean_returns", "standard_errors"))
    for target, mean, error in zip(*columns, strict=True):
        print(f"{target:12,.1f}{mean:12,.1f}" + ("" if error is None else f" ± {error:,.1f}"))
    if summary["correlation"] is not None:
        print(f"correlation {summary['correlation']:.3f}")
    print(f"wrote {summary['plot']}")
