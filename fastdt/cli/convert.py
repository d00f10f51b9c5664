"""`fastdt convert`"""

from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fastdt._util.extras import require
from fastdt._util.files import reserve
from fastdt.checkpoint import FILE_NAME, Checkpoint
from fastdt.cli import options
from fastdt.cli.output import print_json
from fastdt.interop import FILE_SUFFIXES, program_file, transformers_export
from fastdt.spec import TransformerSpec


class Format(StrEnum):
    fastdt = "fastdt"
    program = "program"
    onnx = "onnx"
    transformers = "transformers"


_FILE_NAMES = {
    Format.fastdt: Path(FILE_NAME),
    Format.program: Path("policy.fastdt"),
    Format.onnx: Path("policy.onnx"),
}


def run(
    source: options.Source,
    destination: Annotated[
        Path,
        typer.Argument(metavar="DEST", help="A folder, or a .safetensors, .fastdt or .onnx file."),
    ],
    to: Annotated[
        Format | None, typer.Option(help="By default fastdt, or what DEST ends in.")
    ] = None,
    fact: options.Fact = None,
    facts_file: options.FactsFile = None,
    target_return: options.TargetReturn = None,
    env: Annotated[str | None, typer.Option(help="The environment's id, to store.")] = None,
    env_option: options.EnvOption = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Rewrite any checkpoint, with the facts it lacks, as fastdt's, for C, ONNX or transformers."""
    file, to = _output_file(destination.expanduser(), to)
    is_folder = to == Format.transformers
    with ExitStack() as stack:
        for each in (
            [file / name for name in transformers_export.FILE_NAMES] if is_folder else [file]
        ):
            stack.enter_context(reserve(each, overwrite))
        checkpoint = options.open_checkpoint(
            source, facts_file, fact, target_return=target_return, env_id=env
        )
        if given := options.parse_assignments(env_option):
            acting = checkpoint.acting
            if acting.env_id is None:
                raise ValueError("--env-option needs the environment (--env) that it is for")
            acting = replace(acting, env_options=acting.env_options | given)
            checkpoint = replace(checkpoint, acting=acting)
        if to == Format.onnx:
            _export_onnx(checkpoint, file)
        elif to == Format.transformers:
            transformers_export.export_transformers(checkpoint, file)
        elif to == Format.program:
            program_file.write(checkpoint, file)
        else:
            checkpoint.save(file)

    if as_json:
        print_json({"checkpoint": str(file), "format": to})
        return
    model, target = checkpoint.model, checkpoint.acting.target_return
    print(f"wrote {file}")
    if isinstance(model, TransformerSpec):
        print(f"layers {model.n_layers}, width {model.width}, heads {model.n_heads}", end=", ")
    print(f"context {model.context}, default target {'none' if target is None else f'{target:g}'}")


def _output_file(destination: Path, to: Format | None) -> tuple[Path, Format]:
    """The file or folder to write and its format, from DEST and --to."""
    suffix = destination.suffix
    if to == Format.transformers:
        if destination.is_file() or suffix in (*FILE_SUFFIXES, ".onnx"):
            raise ValueError(f"--to {to} writes a folder, which {destination} cannot be")
        if (destination / FILE_NAME).exists():
            raise ValueError(f"{destination} holds {FILE_NAME}, which would load in its place")
        return destination, to
    implied = next((key for key, name in _FILE_NAMES.items() if name.suffix == suffix), None)
    to = to or implied or Format.fastdt
    if not destination.is_dir():
        if implied == to:
            return destination, to
        if implied:
            raise ValueError(f"--to {to} cannot write a {suffix} file")
        if destination.is_file() or suffix in FILE_SUFFIXES:
            wanted = _FILE_NAMES[to].suffix
            raise ValueError(f"{destination} is neither a folder nor a {wanted} file")
    return destination / _FILE_NAMES[to], to


def _export_onnx(checkpoint: Checkpoint, file: Path) -> None:
    if checkpoint.plans:
        raise ValueError("a Trajectory Transformer acts by a search, which ONNX cannot hold")
    require("torch", "onnxscript", extra="onnx")
    from fastdt.interop.onnx_export import export_onnx

    export_onnx(checkpoint, file)
