"""Tells from its tensors which codebase wrote a checkpoint, and hands it to that importer."""

# ruff: noqa: E402  (a missing extra is named first)

from fastdt._util.extras import require

require("torch", extra="torch")

from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from fastdt.checkpoint import Checkpoint
from fastdt.interop.codebases import (
    corl,
    d3rlpy,
    huggingface,
    kzl_atari,
    kzl_gym,
    min_dt,
    online_dt,
    torchrl,
)
from fastdt.interop.facts import TOKENS, Facts
from fastdt.interop.reading import read_file
from fastdt.interop.state_dict import StateDict


class _Importer(Protocol):
    def recognises(self, tensors: StateDict) -> bool: ...

    def convert(self, tensors: StateDict, facts: Facts) -> Checkpoint: ...


_IMPORTERS: dict[str, _Importer] = {
    "transformers": huggingface,
    "kzl_gym": kzl_gym,
    "online_dt": online_dt,
    "kzl_atari": kzl_atari,
    "min_dt": min_dt,
    "corl": corl,
    "d3rlpy": d3rlpy,
    "torchrl": torchrl,
}
_CONFIG_FILES = {
    "transformers": huggingface.CONFIG_FILE,
    "corl": corl.CONFIG_FILE,
    "d3rlpy": d3rlpy.CONFIG_FILE,
}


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
    named = facts.pop("codebase", None)
    codebase, *others = _codebases_of(tensors) if named is None else [str(named)]
    if others:
        choices = " or ".join(f"codebase={name!r}" for name in (codebase, *others))
        raise ValueError(
            f"its weights fit several codebases, which act differently, so pass the fact {choices}"
            ". For a fork that drops a token, also pass return_token=False or action_token=False"
        )
    if codebase not in _IMPORTERS:
        raise ValueError(f"codebase must be one of {', '.join(_IMPORTERS)}, not {codebase!r}")
    self_contained = codebase == "d3rlpy" and "config" in tensors.beside
    if folder and codebase in _CONFIG_FILES and "config" not in facts and not self_contained:
        facts.add_stored(config=_CONFIG_FILES[codebase].find(folder))
    checkpoint = _IMPORTERS[codebase].convert(tensors, facts)
    if folder:
        _check_tokens_were_trained(checkpoint, facts)
    return checkpoint


def _codebases_of(tensors: StateDict) -> list[str]:
    return [name for name, importer in _IMPORTERS.items() if importer.recognises(tensors)]


def _check_tokens_were_trained(checkpoint: Checkpoint, facts: Facts) -> None:
    """Where biases start at zero, that of a token which the model never read is still zero."""
    weights, spec = checkpoint.weights, checkpoint.model
    for token, layer in TOKENS.items():
        # A table of discrete actions has no bias, and a window of one step holds no past action.
        if token == "action_token" and (spec.head == "categorical" or facts.get("context") == 1):
            continue
        untrained = token not in facts and not weights[f"{layer}.bias"].any()
        if untrained and weights["embed_state.project.bias"].any():
            raise ValueError(
                f"training changed its state embedding but not its {token.removesuffix('_token')} "
                f"embedding. Pass the fact {token}=False if the model drops that token, as "
                f"kzl's model_type='naive' drops the return, or else {token}=True"
            )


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
        if (model := next(filter(_codebases_of, tensors.nestings()), None)) is not None
    }
    if len(models) > 1:
        choices = " or ".join(f"entry={path!r}" for path in models)
        raise ValueError(f"it holds several models, so pass the fact {choices}")
    if not models:
        names = max((tensors.names() for tensors in state_dicts.values()), key=len)
        raise ValueError(
            f"its weights ({', '.join(names[:4])}, ...) are not those of a Decision Transformer "
            f"from {', '.join(_IMPORTERS)}. For a fork, use fastdt.trace. If only its names "
            "differ, the fact rename maps them onto theirs"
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
