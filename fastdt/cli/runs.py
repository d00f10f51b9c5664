"""What the commands that train have in common: a flag for each setting, and the report."""

import dataclasses
import inspect
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastdt.checkpoint import FILE_NAME
from fastdt.cli import options
from fastdt.cli.output import print_json
from fastdt.training.config import RunConfig

if TYPE_CHECKING:
    from fastdt.training.loop import Result

Out = Annotated[Path, typer.Option(help="The run's folder.")]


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
    print(f"wrote {result.checkpoint}")
    if result.best_return not in (None, result.mean_return):
        print(f"{result.best_checkpoint} evaluated better: {result.best_return:,.5g}")
        if result.checkpoint.name != FILE_NAME:
            print(f"{result.checkpoint.parent} loads that better policy")


def command(
    kind: type[RunConfig], variant: type[RunConfig] | None = None
) -> Callable[[Callable[..., "Result"]], Callable[..., None]]:
    """Makes a command of a function that passes its last, `**` parameter on to a method.

    The settings that only the `variant` has get a panel of their own.
    """
    flags = _flags(kind, kind.names(), "Settings")
    if variant:
        names = [name for name in variant.names() if name not in kind.names()]
        flags += _flags(variant, names, f"{variant.__name__.removesuffix('Config')} settings")

    def decorate(start: Callable[..., "Result"]) -> Callable[..., None]:
        def run(**arguments: Any) -> None:
            _command(start=start, **arguments)

        own, shared = (list(inspect.signature(f).parameters.values()) for f in (start, _command))
        run.__signature__ = inspect.Signature([*own[:-1], *shared[:-2], *flags])  # type: ignore[attr-defined]
        run.__doc__ = start.__doc__
        return run

    return decorate


def _flags(kind: type[RunConfig], names: list[str], panel: str) -> list[inspect.Parameter]:
    """A flag that is not given is None, so that the file's value or the preset's holds."""
    explained = {  # a method that only changes a default leaves the help to its base
        name: typing.get_args(hint)
        for base in reversed(kind.__mro__)
        for name, hint in inspect.get_annotations(base).items()
        if hasattr(hint, "__metadata__")
    }
    flags = []
    for name in filter(explained.__contains__, names):
        (value, text), default = explained[name], getattr(kind, name)
        shown = default is not None and str(default)
        make: Any = options.whole if value | None == int | None else typer.Option
        option = make(help=text, show_default=shown, rich_help_panel=panel)
        annotation = Annotated[value | None, option]  # type: ignore[valid-type]
        keyword = inspect.Parameter.KEYWORD_ONLY
        flags.append(inspect.Parameter(name, keyword, default=None, annotation=annotation))
    return flags
