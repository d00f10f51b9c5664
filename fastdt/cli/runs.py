"""What the commands that train have in common: a flag for each setting, and the report."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastdt.checkpoint import FILE_NAME
from fastdt.cli import options
from fastdt.cli.output import print_json
from fastdt.training.methods import read_config
from fastdt.training.parts.config import DatasetConfig
from fastdt.training.run.settings import FORMER_NAMES

if TYPE_CHECKING:
    from fastdt.training.run.loop import Result

Out = Annotated[Path, typer.Option(help="The run's folder.")]
_READING_FLAGS = {
    "observations": options.Observations,
    "actions": options.Actions,
    "rewards": options.Rewards,
    "success": options.Success,
    "episode": options.Episode,
    "rate": options.Rate,
    "image_size": options.ImageSize,
}


def _command(
    config: Annotated[Path | None, typer.Option(help="A TOML file. Flags override it.")] = None,
    env_option: options.EnvOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the folder's run.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace its run.")] = False,
    as_json: options.AsJson = False,
    *,
    start: Callable[..., "Result"],
    **arguments: Any,
) -> None:
    env_options = options.parse_assignments(env_option) or None
    if (size := arguments.get("image_size")) is not None:
        arguments["image_size"] = options.parse_image_size(size)
    result = start(
        config=config, env_options=env_options, resume=resume, overwrite=overwrite, **arguments
    )
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        report = dataclasses.asdict(result).items()
        print_json({name: str(x) if isinstance(x, Path) else x for name, x in report})
        return
    print(f"{result.steps:,} updates in {result.seconds:,.0f} s")
    if result.mean_return is not None:
        print(f"mean return {result.mean_return:,.5g}")
    if result.validation_loss is not None:
        print(f"loss {result.loss:.4g}, and {result.validation_loss:.4g} on held-out episodes")
    print(f"wrote {result.checkpoint}")
    if result.best_validation_loss is not None and result.best_step != result.steps:
        print(
            f"update {result.best_step:,} had the least held-out loss, "
            f"{result.best_validation_loss:.4g}: {result.checkpoint.parent} loads that policy"
        )
    if result.best_return not in (None, result.mean_return):
        print(f"{result.best_checkpoint} evaluated better: {result.best_return:,.5g}")
        if result.checkpoint.name != FILE_NAME:
            print(f"{result.checkpoint.parent} loads that better policy")


def command(
    method: str, variant: str | None = None
) -> Callable[[Callable[..., "Result"]], Callable[..., None]]:
    """Makes a command of a function that passes its last, `**` parameter on to a method.

    The settings that only the method `variant` has get a panel of their own.
    """
    flags = _flags(method, "Settings")
    if variant:
        extra = _flags(variant, "Trajectory settings")
        flags |= {name: flag for name, flag in extra.items() if name not in flags}

    def decorate(start: Callable[..., "Result"]) -> Callable[..., None]:
        def run(**arguments: Any) -> None:
            _command(start=start, **arguments)

        own, shared = (list(inspect.signature(f).parameters.values()) for f in (start, _command))
        run.__signature__ = inspect.Signature([*own[:-1], *shared[:-2], *flags.values()])  # type: ignore[attr-defined]
        run.__doc__ = start.__doc__
        return run

    return decorate


def _flags(method: str, panel: str) -> dict[str, inspect.Parameter]:
    """A flag that is not given is None, so that the file's value or the preset's holds."""
    config = read_config(method)
    flags: dict[str, Any] = dict(_READING_FLAGS) if issubclass(config, DatasetConfig) else {}
    for name, (kind, text, *_) in dict(config.declarations()).items():
        default = getattr(config, name)
        shown = {"help": text, "show_default": default is not None and str(default)}
        names = (name, FORMER_NAMES[name]) if name in FORMER_NAMES else ()
        spellings = (f"--{each.replace('_', '-')}" for each in names)
        make: Any = options.whole if kind | None == int | None else typer.Option
        flags[name] = Annotated[kind | None, make(*spellings, **shown, rich_help_panel=panel)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return {
        name: inspect.Parameter(name, keyword, default=None, annotation=annotation)
        for name, annotation in flags.items()
    }
