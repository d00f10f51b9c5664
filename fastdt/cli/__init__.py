"""The `fastdt` command."""

import sys
import warnings
from typing import Annotated, NoReturn

import typer

from fastdt.cli import bench, check, collect, convert, demo, evaluate, inspect, learn, train
from fastdt.cli.hints import with_flags

app = typer.Typer(
    help="Exact, fast Decision Transformer inference for real-time control.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo.run)
app.command("bench")(bench.run)
app.command("eval")(evaluate.run)
app.command("collect")(collect.run)
app.command("inspect")(inspect.run)
app.command("convert")(convert.run)
app.command("check")(check.run)
app.command("train")(train.run)
app.command("finetune")(train.finetune)
app.add_typer(learn.app, name="learn")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("fastdt", version("fastdt"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        sys.exit(app(arguments, prog_name="fastdt", standalone_mode=False) or 0)
    except typer.TyperException as error:
        if not (message := error.format_message()):  # no arguments: the help has been printed
            sys.exit(error.exit_code)
        command = getattr(getattr(error, "ctx", None), "command_path", "fastdt")
        _fail(f"{message.rstrip('.')} (see {command} --help)")
    except ValueError as error:
        typed = sys.argv[1:] if arguments is None else arguments
        commands = typer.main.get_group(app).commands
        command = next(commands[word] for word in typed if word in commands)
        _fail(with_flags(str(error), command, typed))
    except (OSError, MemoryError, ImportError) as error:
        # These name a mistake in the set-up. Anything else is a bug, and keeps its traceback.
        _fail(f"out of memory. {error}" if isinstance(error, MemoryError) else str(error))
    except RuntimeError as error:
        if "home directory" not in str(error):  # pathlib's answer to ~runs, typed for ~/runs
            raise
        _fail("a path begins with ~NAME, but there is no such user. Is a / missing after the ~?")


def _fail(message: str) -> NoReturn:
    sys.exit("error: " + " ".join(map(str.strip, message.splitlines())))
