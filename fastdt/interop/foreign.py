"""Tells from its tensors which codebase wrote a checkpoint, and hands it to that importer."""

# ruff: noqa: E402  (a missing extra is named first)

from fastdt._extras import require

require("torch", extra="torch")

from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from fastdt.checkpoint import Checkpoint
from fastdt.interop import corl, d3rlpy, huggingface, kzl_atari, kzl_gym, min_dt, online_dt, torchrl
from fastdt.interop.facts import Facts
from fastdt.interop.reading import read_file
from fastdt.interop.state_dict import StateDict


class _Importer(Protocol):
    def recognises(self, tensors: StateDict) -> bool: ...

    def convert(self, tensors: StateDict, facts: Facts) -> Checkpoint: ...


# online-dt comes before kzl's gym model, whose weights it also has.
_IMPORTERS: dict[str, _Importer] = {
    "transformers": huggingface,
    "online_dt": online_dt,
    "kzl_gym": kzl_gym,
    "kzl_atari": kzl_atari,
    "min_dt": min_dt,
    "corl": corl,
    "d3rlpy": d3rlpy,
    "torchrl": torchrl,
}
# What these codebases write next to their weights.
_CONFIG_FILES = {"transformers": "config.json", "corl": "config.yaml", "d3rlpy": "params.json"}


def import_state_dict(state_dict: Mapping[str, Any], **given: Any) -> Checkpoint:
    """Imports a state dict, or a training checkpoint, that is already in memory.

    The facts are those of `Policy.load`. The checkpoint shares no memory with the tensors.
    """
    facts = Facts(given)
    return facts.applied_to(_import(state_dict, facts, None))


def import_checkpoint(file: Path, facts: Facts) -> Checkpoint:
    try:
        return _import(read_file(file), facts, file.parent)
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from error.__cause__


def _import(content: Any, facts: Facts, folder: Path | None) -> Checkpoint:
    tensors = _find_model(content, facts.pop("entry", None), facts.pop("rename", None))
    codebase = facts.pop("codebase", None) or _codebase_of(tensors)
    if str(codebase) not in _IMPORTERS:
        raise ValueError(f"codebase must be one of {', '.join(_IMPORTERS)}, not {codebase!r}")
    codebase = str(codebase)
    self_contained = codebase == "d3rlpy" and "config" in tensors.beside
    if folder and codebase in _CONFIG_FILES and not self_contained:
        file = folder / _CONFIG_FILES[codebase]
        facts.add_stored(config=file if file.is_file() else None)
    return _IMPORTERS[codebase].convert(tensors, facts)


def _codebase_of(tensors: StateDict) -> str | None:
    return next((name for name in _IMPORTERS if _IMPORTERS[name].recognises(tensors)), None)


def _find_model(content: Any, entry: Any, rename: Any) -> StateDict:
    """The one Decision Transformer in `content`, under whatever entries and prefixes."""
    state_dicts = {
        path: StateDict(tensors, content, rename)
        for path, tensors in _named_tensors(content)
        if entry is None or path == entry
    }
    if not state_dicts:
        place = "it" if entry is None else f"its entry {entry!r}"
        raise ValueError(f"{place} does not hold a state dict of named tensors")
    models = {
        path: model
        for path, tensors in state_dicts.items()
        if (model := next(filter(_codebase_of, tensors.nestings()), None)) is not None
    }
    if len(models) > 1:
        choices = " or ".join(f"entry={path!r}" for path in models)
        raise ValueError(f"it holds several models, so pass the fact {choices}")
    if not models:
        names = max((tensors.names() for tensors in state_dicts.values()), key=len)
        raise ValueError(
            f"its weights ({', '.join(names[:4])}, ...) are not those of a Decision Transformer "
            f"from {', '.join(_IMPORTERS)}. The fact rename maps a fork's names onto theirs"
        )
    return models.popitem()[1]


def _named_tensors(content: Any) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """Each mapping in `content` that holds tensors by name, with its path."""
    queue, seen = deque([("", content)]), set()
    while queue:
        path, node = queue.popleft()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        named = {name: value for name, value in node.items() if isinstance(name, str)}
        if tensors := {name: value for name, value in named.items() if torch.is_tensor(value)}:
            yield path, tensors
        queue.extend((f"{path}/{name}" if path else name, value) for name, value in named.items())
