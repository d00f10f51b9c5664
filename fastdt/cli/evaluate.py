"""`fastdt eval`"""

import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

import fastdt
from fastdt._util.files import reserve
from fastdt._util.progress import progress_bar
from fastdt.cli import options, targets, video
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
    film: Annotated[
        Path | None, typer.Option("--video", help="Also record an episode (.mp4).")
    ] = None,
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
    from fastdt.envs import evaluate
    from fastdt.envs.evaluation import environment_for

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
    if sweep and (target_return is not None or film):
        raise ValueError("--targets goes with neither --target nor --video")
    requested = targets.parse(sweep + (more_targets or [])) if sweep else []
    plot = targets.reserve_plot(plot, overwrite, context) if sweep else None
    if film:
        video.check_can_record(film)
        film = context.with_resource(reserve(film, overwrite))
    env_options = options.parse_assignments(env_option)
    target_return = requested[0] if requested else target_return
    checkpoint = options.open_checkpoint(source, facts_file, fact, target_return=target_return)
    target, best = checkpoint.acting.target_return, checkpoint.acting.dataset_best_return
    options.require_target(checkpoint)
    if requested and not checkpoint.model.return_token:
        raise ValueError("the policy reads no return-to-go, so --targets would change nothing")
    env_options = environment_for(checkpoint, env, env_options)[1]
    if data:
        best = float(fastdt.TrajectoryBuffer.load(data).episodes.returns.max())
    policy = Policy(
        checkpoint,
        device=device,
        num_envs=min(num_envs, episodes),
        threads=threads,
        precision=cast(Precision, precision),
        seed=seed,
    )

    start, results = time.perf_counter(), list["Evaluation"]()
    with redirect_stdout(sys.stderr), progress_bar() as bar:  # environments may print
        task = bar.add_task("episodes", total=episodes * max(len(requested), 1))

        def show(n_finished: int, n_steps: int) -> None:
            n_finished += episodes * len(results)
            bar.update(task, completed=n_finished, description=f"episodes, {n_steps:,} steps")

        for index in range(max(len(requested), 1)):
            policy.reset(requested[index] if requested else target)
            results.append(
                evaluate(policy, env, episodes, seed=seed, env_options=env_options, progress=show)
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
        summary = targets.report(requested, results, best, plot)
        print_json(summary | setting) if as_json else targets.print_report(summary)
    elif as_json:
        names = ("mean_return", "standard_error", "normalized_score", "returns", "lengths")
        print_json(
            {name: getattr(result, name) for name in names} | {"target_return": target} | setting
        )
    else:
        _print_result(result, target, seed, seconds)
    if film:
        total = video.record(checkpoint, cast(str, result.env_id), env_options, seed, film)
        print(f"wrote {film}, an episode with return {total:,.1f}", file=sys.stderr)


def _print_result(result: "Evaluation", target: float | None, seed: int, seconds: float) -> None:
    print(
        f"{result.env_id}, {'no target' if target is None else f'target {target:g}'}, seed {seed}"
    )
    spread = (
        "" if result.standard_error is None else f" ± {result.standard_error:,.1f} (standard error)"
    )
    print(f"mean return {result.mean_return:,.1f}{spread}")
    print(f"worst {min(result.returns):,.1f}, best {max(result.returns):,.1f}")
    if result.normalized_score is not None:
        print(f"D4RL-normalised score {result.normalized_score:.1f}")
    print(f"{len(result.returns):,} episodes, {sum(result.lengths):,} steps, {seconds:.1f} s")
