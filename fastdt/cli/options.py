"""Options that several commands share."""

import ast
import itertools
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from fastdt._util import plots
from fastdt._util.extras import require
from fastdt._util.files import reserve
from fastdt._util.plain_data import convert
from fastdt.checkpoint import Checkpoint
from fastdt.interop import check_fact_names, load_checkpoint
from fastdt.interop.facts_file import read_facts, with_files


def whole(lowest: float = -math.inf, highest: float = math.inf, **details: Any) -> Any:
    """A `typer.Option` for an integer, which may also be typed as 1e5 or 100_000."""

    def parse(text: Any) -> int:
        try:
            number: int = int(text)
        except ValueError:
            try:
                number = convert("it", float(text), int)
            except ValueError:
                raise typer.BadParameter(
                    f"{text!r} is not a whole number, such as 5000 or 5e3"
                ) from None
        if not lowest <= number <= highest:
            bound = f"at least {lowest:,}" if number < lowest else f"at most {highest:,}"
            raise typer.BadParameter(f"it must be {bound}, not {text}")
        return number

    return typer.Option(parser=parse, metavar="<int>", **details)


Source = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A folder, a file or a Hugging Face Hub id.")
]
Fact = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="What the file leaves out, such as context=20, or beam_width=64."
    ),
]
FactsFile = Annotated[
    Path | None, typer.Option("--facts", help="A JSON object of facts. --fact overrides it.")
]
TargetReturn = Annotated[
    float | None,
    typer.Option("--target-return", "--target", help="By default, the checkpoint's own."),
]
Env = Annotated[
    str | None,
    typer.Option(help="An EnvPool or Gymnasium id, or module:Id. By default, the checkpoint's."),
]
EnvOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For the environment, such as post_constraint=true."),
]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1, or reference for plain PyTorch.")]
Threads = Annotated[int, whole(1, help="How many threads work on one step.")]
PrecisionName = Annotated[
    str,
    typer.Option(
        "--precision", help="float32 or bfloat16; on a CPU int16 or int8; on a GPU float16."
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file.")]
Seed = Annotated[int, whole(0)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]

# The keywords of `TrajectoryBuffer.load` that have options of their own.
_COLUMNS_HELP = "A column, feature or topic, or a pattern such as 'joint_*'. It may be repeated."
Observations = Annotated[list[str] | None, typer.Option(metavar="NAME", help=_COLUMNS_HELP)]
Actions = Annotated[list[str] | None, typer.Option(metavar="NAME", help=_COLUMNS_HELP)]
Rewards = Annotated[str | None, typer.Option(metavar="NAME", help="The column of the rewards.")]
Success = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A flag in place of rewards: its first true step earns 1."),
]
Episode = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column that tells episodes apart.")
]
Rate = Annotated[
    float | None, typer.Option(metavar="HZ", help="The control rate to resample a ROS bag to.")
]
ImageSize = Annotated[
    str | None, typer.Option(metavar="HxW", help="Resize every image, such as to 96x96.")
]
Rename = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=NEW", help="Read a dataset's array as another; null leaves it out."),
]
DataOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For TrajectoryBuffer.load, such as max_steps=500000."),
]


def reading_options(data_option: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The keywords for `TrajectoryBuffer.load`, from those of the flags above that were given."""
    if flags["image_size"] is not None:
        flags["image_size"] = parse_image_size(flags["image_size"])
    if given := parse_assignments(data_option):
        from fastdt.data.loading import check_option_names

        check_option_names(given, ValueError)
    return given | {k: x for k, x in flags.items() if x is not None}


def reserve_plot(given: Path | None, stem: str, overwrite: bool, context: typer.Context) -> Path:
    """By default it is STEM.png, or STEM-2.png and so on, and never replaces a file."""
    require("matplotlib", extra="plot")  # fail before the work
    names = itertools.chain([f"{stem}.png"], (f"{stem}-{n}.png" for n in itertools.count(2)))
    while given is None:
        with suppress(FileExistsError, IsADirectoryError):
            return context.with_resource(reserve(Path(next(names)), overwrite=False))
    if given.suffix.lower() not in plots.FORMATS:
        raise ValueError(f"--plot must end in one of {', '.join(plots.FORMATS)}")
    return context.with_resource(reserve(given, overwrite))


def parse_image_size(text: str) -> tuple[int, int]:
    """From HEIGHTxWIDTH."""
    height, _, width = text.lower().partition("x")
    if not (height.isdecimal() and width.isdecimal()):
        raise ValueError(f"--image-size must be a height and a width, such as 96x96, not {text!r}")
    return int(height), int(width)


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Python keywords, which may be typed with hyphens, and their values."""
    return {name.replace("-", "_"): x for name, x in parse_pairs(assignments).items()}


def parse_pairs(assignments: list[str] | None) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is JSON or a Python literal; anything else is text."""
    parsed = {}
    for assignment in assignments or []:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ValueError(f"expected NAME=VALUE, not {assignment!r}")
        parsed[name] = _parse_value(text)
    return parsed


def _parse_value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text.lower() if text.lower() in ("true", "false") else text)
    return text


def gather_facts(
    facts_file: Path | None, facts: list[str] | None, **overrides: Any
) -> dict[str, Any]:
    given = read_facts(facts_file) if facts_file else {}
    given |= with_files(parse_assignments(facts), Path())
    given |= {name: value for name, value in overrides.items() if value is not None}
    try:
        check_fact_names(given)
    except TypeError as error:
        raise ValueError(error) from error
    return given


def open_checkpoint(
    source: str, facts_file: Path | None, facts: list[str] | None, **overrides: Any
) -> Checkpoint:
    try:
        checkpoint = load_checkpoint(source, **gather_facts(facts_file, facts, **overrides))
    except TypeError as error:  # A fact has the wrong type.
        raise ValueError(error) from error
    checkpoint.check_takes_target(overrides.get("target_return"))
    return checkpoint


def require_target(checkpoint: Checkpoint) -> None:
    """For the commands that play episodes."""
    if checkpoint.acting.target_return is None and checkpoint.model.return_token:
        raise ValueError("the checkpoint has no default target return, so give one (--target)")
