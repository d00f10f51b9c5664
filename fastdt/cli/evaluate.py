"""`fastdt eval`"""

import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import fastdt
from fastdt._util.extras import is_installed, require
from fastdt._util.files import reserve
from fastdt._util.plots import plot_returns
from fastdt.cli import experiments, options, targets
from fastdt.cli.output import print_json
from fastdt.interop import is_checkpoint
from fastdt.policy import Policy

if TYPE_CHECKING:
    from fastdt.envs import Evaluation

DEFAULT_EPISODES, DEFAULT_NUM_ENVS = 10, 128


def run(
    context: typer.Context,
    source: options.Source,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[MORE]...", help="Further runs, to compare.")
    ] = None,
    env: options.Env = None,
    episodes: Annotated[
        int | None, options.whole(1, help="10 by default, or all of those in --data.")
    ] = None,
    seed: options.Seed = 0,
    target_return: options.TargetReturn = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option("--targets", help="Such as 1800,3600 or -500,-200: plot what each achieves."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="The plot's file, for --targets, --data or several runs.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="Logged episodes to replay. With --targets, it marks their best return."),
    ] = None,
    video: Annotated[Path | None, typer.Option(help="Also record an episode (.mp4).")] = None,
    observations: options.Observations = None,
    actions: options.Actions = None,
    rewards: options.Rewards = None,
    success: options.Success = None,
    episode: options.Episode = None,
    rate: options.Rate = None,
    image_size: options.ImageSize = None,
    data_option: options.DataOption = None,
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
    """Play whole episodes and report the return, compare runs, or replay logged episodes."""
    more_targets = [
        word for word in more or () if targets.is_number_list(word) and not is_checkpoint(word)
    ]
    others = [word for word in more or () if word not in more_targets]
    for word in (word for word in others if "/" not in word and not Path(word).exists()):
        raise ValueError(f"there is no checkpoint at {word}. Name an environment with --env")
    if not sweep and more_targets:
        raise ValueError(f"give a target as --target {more_targets[0]}, or several with --targets")
    reading = options.reading_options(
        data_option,
        observations=observations,
        actions=actions,
        rewards=rewards,
        success=success,
        episode=episode,
        rate=rate,
        image_size=image_size,
    )
    if reading and not data:
        raise ValueError(f"{min(reading)} says how to read --data, but there is none")
    env_options = options.parse_assignments(env_option)
    engine: dict[str, Any] = {"device": device, "threads": threads, "precision": precision}

    def optional_plot(stem: str) -> Path | None:
        wanted = plot or is_installed("matplotlib")
        return options.reserve_plot(plot, stem, overwrite, context) if wanted else None

    if others:
        _refuse("several runs", targets=sweep, data=data, video=video)
        facts = options.gather_facts(facts_file, fact, target_return=target_return)
        playing = {"env": env, "env_options": env_options, "seed": seed, "num_envs": num_envs}
        settings = engine | facts | playing | {"episodes": episodes or DEFAULT_EPISODES}
        experiments.compare([source, *others], optional_plot("comparison"), as_json, **settings)
        return
    if data and not sweep:
        _refuse(
            "--data, which replays logged episodes", env=env, env_option=env_option, video=video
        )
        settings = engine | reading | {"episodes": episodes, "target_return": target_return}
        settings["facts"] = options.gather_facts(facts_file, fact)
        experiments.validate(source, data, optional_plot("validation"), as_json, **settings)
        return

    from fastdt.envs.evaluation import environment_for
    from fastdt.envs.sweep import summarize_sweep, sweep_targets

    if plot and not sweep:
        raise ValueError("--plot needs --targets, --data or several runs")
    if sweep and (target_return is not None or video):
        raise ValueError("--targets goes with neither --target nor --video")
    episodes = episodes or DEFAULT_EPISODES
    requested = targets.parse(sweep + more_targets) if sweep else []
    plot = options.reserve_plot(plot, "returns", overwrite, context) if sweep else None
    if video:
        require("imageio_ffmpeg", extra="video")
        if video.suffix.lower() != ".mp4":
            raise ValueError(f"--video must name an .mp4 file, not {video}")
        video = context.with_resource(reserve(video, overwrite))
    target_return = requested[0] if requested else target_return
    checkpoint = options.open_checkpoint(source, facts_file, fact, target_return=target_return)
    target, best = checkpoint.acting.target_return, checkpoint.acting.dataset_best_return
    options.require_target(checkpoint)
    if requested and not checkpoint.model.return_token:
        raise ValueError("the policy reads no return-to-go, so --targets would change nothing")
    env_options = environment_for(checkpoint, env, env_options)[1]
    if data:
        if not (dataset := fastdt.TrajectoryBuffer.load(data, **reading)).has_rewards:
            raise ValueError(f"{data} has no rewards, so it has no best return to mark")
        best = float(dataset.episodes.returns.max())
    policy = Policy(checkpoint, num_envs=min(num_envs, episodes), seed=seed, **engine)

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


def _refuse(mode: str, **flags: object) -> None:
    for name in (name for name, value in flags.items() if value):
        raise ValueError(f"--{name.replace('_', '-')} does not go with {mode}")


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
