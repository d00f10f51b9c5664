"""Opens a checkpoint, whichever codebase wrote it."""

import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdt._util.extras import require
from fastdt.checkpoint import FILE_NAME, Checkpoint, is_safetensors
from fastdt.interop import program_file
from fastdt.interop.facts import NAMES, Facts
from fastdt.spec import SEARCH_OPTIONS

# What a folder is searched for, in order.
_WEIGHT_FILES = (FILE_NAME, "model.safetensors", "pytorch_model.bin")
_LOCAL_FILES = (*_WEIGHT_FILES, "policy.fastdt", "model.pt", "dt_checkpoint.pt", "model.d3")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".d3", program_file.SUFFIX)


def load_checkpoint(source: str | os.PathLike[str] | Checkpoint, **given: Any) -> Checkpoint:
    """Reads a folder, file or Hub id. Facts that are None count as not given."""
    check_fact_names(given)
    search = {name: given.pop(name) for name in SEARCH_OPTIONS if name in given}
    facts = Facts(given)
    checkpoint = source if isinstance(source, Checkpoint) else _read(_locate(source), facts)
    return _with_search(facts.applied_to(checkpoint), checkpoint, search)


def check_fact_names(names: Iterable[str]) -> None:
    for name in {*names} - {*NAMES, *SEARCH_OPTIONS}:
        for close in difflib.get_close_matches(name, SEARCH_OPTIONS, 1, 0.8):
            raise TypeError(f"{name} is not an option or a fact; did you mean {close}?")
        Facts({name: None})  # which names the closest fact


def _read(file: Path, facts: Facts) -> Checkpoint:
    if program_file.is_program_file(file):
        return program_file.read(file)
    if is_safetensors(file) and (checkpoint := Checkpoint.read(file)):
        return checkpoint
    from fastdt.interop.foreign import import_checkpoint  # which needs torch

    return import_checkpoint(file, facts)


def is_checkpoint(source: str) -> bool:
    """Whether this local path holds a model, as opposed to a dataset."""
    path = Path(source).expanduser()
    if path.is_dir():
        return any((path / name).is_file() for name in _LOCAL_FILES)
    if path.is_file() and program_file.is_program_file(path):
        return True
    if path.is_file() and is_safetensors(path):  # a saved buffer has this format too
        return path.name in _WEIGHT_FILES or Checkpoint.read(path) is not None
    return path.suffix in FILE_SUFFIXES and path.is_file()


def _with_search(checkpoint: Checkpoint, stored: Checkpoint, options: dict[str, Any]) -> Checkpoint:
    """None is a value only for the time budget, which it lifts."""
    given = {name: x for name, x in options.items() if x is not None or name == "time_budget"}
    search = checkpoint.acting.search
    if search is None:
        for name in (name for name, value in given.items() if value is not None):
            raise ValueError(f"{name} is an option of a Trajectory Transformer, which this is not")
        return checkpoint
    if checkpoint.model.attention != (trained := stored.model.attention):
        raise ValueError(f"this Trajectory Transformer was trained with {trained} attention")
    return replace(checkpoint, acting=replace(checkpoint.acting, search=replace(search, **given)))


def _locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"expected a path or a Hub id, not {type(source).__name__}. For a PyTorch model use "
            "fastdt.trace, and for a state dict fastdt.interop.foreign.import_state_dict"
        )
    path = Path(source).expanduser()
    # A mistyped local path must not go out to the network, or load a stranger's model.
    # The manual and `finetune` keep runs in runs/, which another working directory lacks.
    looks_local = path.parent.name == "runs" or path.parent.exists() or path.suffix in FILE_SUFFIXES
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not looks_local:
        path = _download(source)
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    if not path.is_dir():
        return path
    found = [name for name in _LOCAL_FILES if (path / name).is_file()]
    # fastdt's own file is the converted one, and transformers' two hold the same weights.
    if FILE_NAME in found or len(found) == 1 or found == [*_WEIGHT_FILES[1:]]:
        return path / found[0]
    if found:
        raise ValueError(f"{source} holds {' and '.join(found)}, so give the path of one")
    raise FileNotFoundError(
        f"{source} holds none of {', '.join(_LOCAL_FILES)}; for other names, give the file's path"
    )


def _download(repository: str) -> Path:
    require("huggingface_hub", extra="hub")
    from huggingface_hub import snapshot_download

    try:
        # One file at a time: many repositories hold the same weights in two formats.
        for name in _WEIGHT_FILES:
            folder = Path(snapshot_download(repository, allow_patterns=[name, "config.json"]))
            if (folder / name).exists():
                break
    except Exception as error:  # its HTTP and download libraries each have errors of their own
        reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        raise FileNotFoundError(
            f"{repository} is not a local path, and the Hugging Face Hub did not give it: {reason}"
        ) from error
    return folder
