"""`fastdt convert`"""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fastdt._util.extras import require
from fastdt._util.files import reserve
from fastdt.checkpoint import FILE_NAME, Checkpoint
from fastdt.cli import options
from fastdt.cli.output import print_json
from fastdt.interop import FILE_SUFFIXES
from fastdt.spec import TransformerSpec


class Format(StrEnum):
    fastdt = "fastdt"
    onnx = "onnx"


_FILE_NAMES = {Format.fastdt: Path(FILE_NAME), Format.onnx: Path("policy.onnx")}


def run(
    source: options.Source,
    destination: Annotated[
        Path, typer.Argument(metavar="DEST", help="A folder, or a .safetensors or .onnx file.")
    ],
    to: Annotated[
        Format | None, typer.Option(help="By default fastdt, unless DEST ends in .onnx.")
    ] = None,
    fact: options.Fact = None,
    facts_file: options.FactsFile = None,
    target_return: options.TargetReturn = None,
    env: Annotated[str | None, typer.Option(help="The environment's id, to store.")] = None,
    env_option: options.EnvOption = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Rewrite any codebase's checkpoint, with the facts it lacks, as fastdt's or as ONNX."""
    destination = destination.expanduser()
    named = next(
        (key for key, name in _FILE_NAMES.items() if name.suffix == destination.suffix), None
    )
    to = to or named or Format.fastdt
    if named and not destination.is_dir():
        if named != to:
            raise ValueError(f"--to {to} cannot write a {destination.suffix} file")
        file = destination
    elif destination.is_file() or (
        destination.suffix in FILE_SUFFIXES and not destination.is_dir()
    ):
        raise ValueError(f"{destination} is neither a folder nor a {_FILE_NAMES[to].suffix} file")
    else:
        file = destination / _FILE_NAMES[to]

    with reserve(file, overwrite):
        checkpoint = options.open_checkpoint(
            source, facts_file, fact, target_return=target_return, env_id=env
        )
        if given := options.parse_assignments(env_option):
            checkpoint = _with_env_options(checkpoint, given)
        _export(checkpoint, file) if to == Format.onnx else checkpoint.save(file)

    if as_json:
        print_json({"checkpoint": str(file), "format": to})
        return
    model, target = checkpoint.model, checkpoint.acting.target_return
    print(f"wrote {file}")
    if isinstance(model, TransformerSpec):
        print(f"layers {model.n_layers}, width {model.width}, heads {model.n_heads}", end=", ")
    print(f"context {model.context}, default target {'none' if target is None else f'{target:g}'}")


def _with_env_options(checkpoint: Checkpoint, given: dict[str, Any]) -> Checkpoint:
    acting = checkpoint.acting
    if acting.env_id is None:
        raise ValueError("--env-option needs the environment (--env) that it is for")
    return replace(checkpoint, acting=replace(acting, env_options=acting.env_options | given))


def _export(checkpoint: Checkpoint, file: Path) -> None:
    if checkpoint.plans:
        raise ValueError("a Trajectory Transformer acts by a search, which ONNX cannot hold")
    require("torch", "onnxscript", extra="onnx")
    from fastdt.interop.onnx_export import export_onnx

    export_onnx(checkpoint, file)
