"""The file that the C library loads: a compiled program with its episode rules.

It is a `ProgramFile` as `fastdt.compiler.binary` encodes it, and then two unsigned 64-bit sums of
those bytes. csrc/program/file.h checks them.
"""

import json
import struct
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from fastdt._engine import check_program_file, checksum
from fastdt._util.files import atomic_write
from fastdt._util.memory import check_fits_in_memory
from fastdt.checkpoint import Checkpoint, read_specs
from fastdt.compiler.binary import MAGIC, decode, encode
from fastdt.compiler.rules import EpisodeRules
from fastdt.engines.cpu import program_bytes
from fastdt.spec import CompiledSpec, PolicySpec

SUFFIX = ".fastdt"
_MOST_BYTES = 2**31 - 1  # the format counts in 32 bits


@dataclass(frozen=True)
class ProgramFile:
    specs: str  # a checkpoint's header, for Python
    rules: EpisodeRules  # the same, for C++
    program: bytes

    def to_bytes(self) -> bytes:
        contents = encode(self)
        return contents + struct.pack("<2Q", *checksum(contents))


def is_program_file(file: Path) -> bool:
    with file.open("rb") as stream:
        return file.suffix == SUFFIX or stream.read(len(MAGIC)) == MAGIC


def write(checkpoint: Checkpoint, file: Path) -> Path:
    if checkpoint.plans:
        raise ValueError("a Trajectory Transformer acts by a search, which runs only in Python")
    model, acting, program = checkpoint.model, checkpoint.acting, program_bytes(checkpoint)
    if len(program) > _MOST_BYTES:
        raise ValueError(f"a program file holds 2 GB, and this one needs {len(program):,} bytes")
    compiled = CompiledSpec(
        **{field.name: getattr(model, field.name) for field in fields(PolicySpec)},
        n_bytes=len(program),
        compiled_attention=model.attention,
        compiled_history=model.history_steps,
        return_token=model.return_token,
        reward_head=model.reward_head,
        lstm=model.lstm,
    )
    specs = json.dumps(Checkpoint(compiled, acting, _weights(program)).header())
    with atomic_write(file) as stream:
        stream.write(ProgramFile(specs, EpisodeRules.of(model, acting), program).to_bytes())
    return file


def read(file: Path) -> Checkpoint:
    check_fits_in_memory(f"reading {file}", 2 * file.stat().st_size)
    try:
        check_program_file(data := file.read_bytes())
        stored = decode(data, ProgramFile)
        return Checkpoint(*read_specs(json.loads(stored.specs)), _weights(stored.program))
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot load {file}: its specs are damaged ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from None


def _weights(program: bytes) -> dict[str, Any]:
    return {"program": np.frombuffer(program, np.uint8)}
