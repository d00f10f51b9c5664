"""`fastdt eval`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fastdt._util.extras import is_installed, require
from fastdt._util.files import reserve
from fastdt.cli import experiments, options, returns, targets
from fastdt.interop import is_checkpoint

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
    others, more_targets = _runs_and_targets(more or [])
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
    engine: dict[str, Any] = {"device": device, "threads": threads, "precision": precision}
    playing = engine | {"env": env, "env_options": options.parse_assignments(env_option)}
    playing |= {"episodes": episodes or DEFAULT_EPISODES, "seed": seed, "num_envs": num_envs}

    def optional_plot(stem: str) -> Path | None:
        wanted = plot or is_installed("matplotlib")
        return options.reserve_plot(plot, stem, overwrite, context) if wanted else None

    if others:
        _refuse("several runs", targets=sweep, data=data, video=video)
        facts = options.gather_facts(facts_file, fact, target_return=target_return)
        plot = optional_plot("comparison")
        experiments.compare([source, *others], plot, as_json, **facts | playing)
    elif sweep:
        if target_return is not None or video:
            raise ValueError("--targets goes with neither --target nor --video")
        requested = targets.parse(sweep + more_targets)
        plot = options.reserve_plot(plot, "returns", overwrite, context)
        checkpoint = options.open_checkpoint(source, facts_file, fact, target_return=requested[0])
        returns.sweep(checkpoint, requested, data, reading, plot, as_json, **playing)
    elif data:
        mode = "--data, which replays logged episodes"
        _refuse(mode, env=env, env_option=env_option, video=video)
        settings = engine | reading | {"episodes": episodes, "target_return": target_return}
        settings["facts"] = options.gather_facts(facts_file, fact)
        experiments.validate(source, data, optional_plot("validation"), as_json, **settings)
    else:
        if plot:
            raise ValueError("--plot needs --targets, --data or several runs")
        video = video and _reserve_video(video, overwrite, context)
        checkpoint = options.open_checkpoint(source, facts_file, fact, target_return=target_return)
        options.require_target(checkpoint)
        returns.evaluate(checkpoint, video, as_json, **playing)


def _runs_and_targets(words: list[str]) -> tuple[list[str], list[str]]:
    """Sorts the further arguments, since `--targets 1800 3600` leaves 3600 among them."""
    numbers = [word for word in words if targets.is_number_list(word) and not is_checkpoint(word)]
    runs = [word for word in words if word not in numbers]
    for word in runs:
        if "/" not in word and not Path(word).exists():
            raise ValueError(f"there is no checkpoint at {word}. Name an environment with --env")
    return runs, numbers


def _reserve_video(file: Path, overwrite: bool, context: typer.Context) -> Path:
    require("imageio_ffmpeg", extra="video")
    if file.suffix.lower() != ".mp4":
        raise ValueError(f"--video must name an .mp4 file, not {file}")
    return context.with_resource(reserve(file, overwrite))


def _refuse(mode: str, **flags: object) -> None:
    for name in (name for name, value in flags.items() if value):
        raise ValueError(f"--{name.replace('_', '-')} does not go with {mode}")
