"""`fastdt eval`"""

import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

import fastdt
from fastdt._util.extras import require
from fastdt._util.files import reserve
from fastdt._util.plots import plot_returns
from fastdt.cli import options, targets
from fastdt.cli.output import print_json
from fastdt.engines import Precision
from fastdt.policy import Policy

if TYPE_CHECKING:
    from fastdt.envs import Evaluation

DEFAULT_NUM_ENVS = 128


def run(
    context: typer.Context,
    source: options.Source,
    more_targets: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    env: options.Env = None,
    episodes: Annotated[int, options.whole(1)] = 10,
    seed: options.Seed = 0,
    target_return: options.TargetReturn = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option("--targets", help="Such as 1800,3600 or -500,-200: plot what each achieves."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="For --targets; returns.png by default.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="For --targets, the dataset whose best return to mark.")
    ] = None,
    video: Annotated[Path | None, typer.Option(help="Also record an episode (.mp4).")] = None,
    env_option: options.EnvOption = None,
    fact: options.Fact = None,
    facts_file: options.FactsFile = None,
    num_envs: Annotated[int, options.whole(1, help="Episodes played at once.")] = DEFAULT_NUM_ENVS,
    device: options.Device = "cpu",
    threads: options.Threads = 1,
    precision: options.PrecisionName = "float32",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Play whole episodes and report the return."""
    from fastdt.envs.evaluation import environment_for
    from fastdt.envs.sweep import summarize_sweep, sweep_targets

    for word in more_targets or ():
        if not targets.is_number_list(word):
            raise ValueError(
                f"eval takes one checkpoint, but was given {source} and {word}. "
                "Run it once for each, and name an environment with --env"
            )
    if not sweep and more_targets:
        raise ValueError(f"give a target as --target {more_targets[0]}, or several with --targets")
    if not sweep and (plot or data):
        raise ValueError(f"{'--plot' if plot else '--data'} needs --targets")
    if sweep and (target_return is not None or video):
        raise ValueError("--targets goes with neither --target nor --video")
    requested = targets.parse(sweep + (more_targets or [])) if sweep else []
    plot = targets.reserve_plot(plot, overwrite, context) if sweep else None
    if video:
        require("imageio_ffmpeg", extra="video")
        if video.suffix.lower() != ".mp4":
            raise ValueError(f"--video must name an .mp4 file, not {video}")
        video = context.with_resource(reserve(video, overwrite))
    env_options = options.parse_assignments(env_option)
    target_return = requested[0] if requested else target_return
    checkpoint = options.open_checkpoint(source, facts_file, fact, target_return=target_return)
    target, best = checkpoint.acting.target_return, checkpoint.acting.dataset_best_return
    options.require_target(checkpoint)
    if requested and not checkpoint.model.return_token:
        raise ValueError("the policy reads no return-to-go, so --targets would change nothing")
    env_options = environment_for(checkpoint, env, env_options)[1]
    if data:
        if not (dataset := fastdt.TrajectoryBuffer.load(data)).has_rewards:
            raise ValueError(f"{data} has no rewards, so it has no best return to mark")
        best = float(dataset.episodes.returns.max())
    policy = Policy(
        checkpoint,
        device=device,
        num_envs=min(num_envs, episodes),
        threads=threads,
        precision=cast(Precision, precision),
        seed=seed,
    )

    start = time.perf_counter()
    with redirect_stdout(sys.stderr):  # environments may print
        results = sweep_targets(
            policy, requested or [target], episodes, env=env, seed=seed, env_options=env_options
        )
    result, seconds = results[0], time.perf_counter() - start
    setting = {
        "env": result.env_id,
        "env_options": env_options,
        "seed": seed,
        "num_envs": policy.num_envs,
        "seconds": seconds,
    }

    if plot:
        summary = summarize_sweep(requested, results)
        plot_returns(requested, summary["mean_returns"], summary["standard_errors"], best, plot)
        summary |= {"dataset_best_return": best, "plot": str(plot)}
        print_json(summary | setting) if as_json else targets.print_report(summary)
    elif as_json:
        names = ("mean_return", "standard_error", "normalized_score", "returns", "lengths")
        print_json(
            {name: getattr(result, name) for name in names} | {"target_return": target} | setting
        )
    else:
        _print_result(result, target, seed, seconds)
    if video:
        from fastdt.envs.video import record_video

        total = record_video(checkpoint, cast(str, result.env_id), env_options, seed, video)
        print(f"wrote {video}, an episode with return {total:,.1f}", file=sys.stderr)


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
