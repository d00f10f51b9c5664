"""Options that several commands share."""

import ast
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fastdt._util.plain_data import convert
from fastdt.checkpoint import Checkpoint
from fastdt.interop import load_checkpoint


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
    str, typer.Option("--precision", help="float32, bfloat16, or on a GPU float16.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file.")]
Seed = Annotated[int, whole(0)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is JSON or a Python literal; anything else is text."""
    parsed = {}
    for assignment in assignments or []:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ValueError(f"expected NAME=VALUE, not {assignment!r}")
        parsed[name.replace("-", "_")] = _parse_value(text)
    return parsed


def _parse_value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text.lower() if text.lower() in ("true", "false") else text)
    return text


def open_checkpoint(
    source: str, facts_file: Path | None, facts: list[str] | None, **overrides: Any
) -> Checkpoint:
    facts_file = facts_file and facts_file.expanduser()
    given = _with_files(_read_facts(facts_file), facts_file.parent) if facts_file else {}
    given |= _with_files(parse_assignments(facts), Path())
    given |= {name: value for name, value in overrides.items() if value is not None}
    try:
        checkpoint = load_checkpoint(source, **given)
    except TypeError as error:  # a fact of that name does not exist
        raise ValueError(error) from error
    if overrides.get("target_return") is not None and not checkpoint.model.return_token:
        raise ValueError("the policy reads no return-to-go, so a target would change nothing")
    return checkpoint


def _with_files(facts: dict[str, Any], folder: Path) -> dict[str, Any]:
    """An array can be given as a .npy file. Paths start from `folder`."""
    for name, value in facts.items():
        if isinstance(value, str) and name == "config":
            facts[name] = folder / Path(value).expanduser()
        elif isinstance(value, str) and value.endswith(".npy"):
            try:  # mapped, so that a damaged header cannot ask for more memory than the file has
                facts[name] = np.lib.format.open_memmap(folder / Path(value).expanduser(), "r")
            except (ValueError, EOFError) as error:
                raise ValueError(f"{name}: {value} is not an array of numbers ({error})") from None
    return facts


def require_target(checkpoint: Checkpoint) -> None:
    """For the commands that play episodes."""
    if checkpoint.acting.target_return is None and checkpoint.model.return_token:
        raise ValueError("the checkpoint has no default target return, so give one (--target)")


def _read_facts(file: Path) -> dict[str, Any]:
    if file.stat().st_size > 2**30:
        raise ValueError(f"{file} is over 1 GiB, so it is no facts file")
    try:
        facts = json.loads(file.read_bytes(), object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(facts, dict):
        raise ValueError(f'{file} must hold one JSON object, such as {{"context": 20}}')
    return facts


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep the last of two values for one name."""
    named: dict[str, Any] = {}
    for name, value in pairs:
        if name in named and named[name] != value:
            raise ValueError(f"it gives {name} two values")
        named[name] = value
    return named
