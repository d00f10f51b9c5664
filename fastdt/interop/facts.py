"""What the user says about a checkpoint: the facts that its file leaves out, and overrides."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastdt._util.plain_data import convert
from fastdt.checkpoint import Checkpoint
from fastdt.spec import UNBOUNDED, ActingSpec, Activation, PolicySpec

# Built into the weights or their training: these must agree with a file that states them.
_FIXED = ("n_heads", "activation", "action_tanh", "return_token", "action_token", "padded_context")
_MODEL_CHOICES = ("context", "attention")
_ACTING_CHOICES = (
    "state_mean",
    "state_std",
    "return_scale",
    "delayed_rewards",
    "action_low",
    "action_high",
    "sample",
    "target_return",
    "env_id",
    "observation_names",
    "action_names",
    "data_low",
    "data_high",
)
# Whatever uses one of these removes it, so that one left over is known to have had no effect.
_FOR_IMPORTERS = ("codebase", "entry", "rename", "config", "max_action", "d3rlpy_version")
NAMES = (*_FIXED, *_MODEL_CHOICES, *_ACTING_CHOICES, *_FOR_IMPORTERS, "spec")

_USUAL_VALUES = {
    "n_heads": "1",
    "activation": "'relu'",
    "context": "20",
    "state_mean": "the dataset's mean; 0 if states were not normalised",
    "state_std": "the dataset's standard deviation plus 1e-6; 1 if states were not normalised",
    "return_scale": "1000",
    "action_low": "-1",
    "action_high": "1",
    "max_action": "1",
}
UNITS = ("state_mean", "state_std", "return_scale")
TOKENS = {"return_token": "embed_return", "action_token": "embed_action"}  # with their layers

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
    "identity": "identity",
    "linear": "identity",
    "none": "identity",
}


def activation(name: Any) -> Activation:
    """The spec's name for what transformers or d3rlpy calls `name`."""
    if (key := str(name).strip().lower()) not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[key]


class Facts(dict[str, Any]):
    def __init__(self, given: Mapping[str, Any]) -> None:
        for name in given.keys() - NAMES:
            raise TypeError(f"{name} is not an option or a fact; {_hint(name, NAMES, 'facts')}")
        super().__init__({name: value for name, value in given.items() if value is not None})
        if "activation" in self:
            self["activation"] = activation(self["activation"])

    def add_stored(self, **stored: Any) -> None:
        """What a file states, where it is not None. A given fact wins, unless it is in _FIXED."""
        for name, value in stored.items():
            if value is not None:
                self._check_agrees(name, value)
                self.setdefault(name, value)

    def require(self, codebase: str, *names: str, **usual_values: str) -> None:
        """A fact that changes the actions is never guessed. One error names all those missing."""
        usual_values = _USUAL_VALUES | usual_values
        if missing := [name for name in names if name not in self]:
            listed = "; ".join(f"{name} (usually {usual_values[name]})" for name in missing)
            raise ValueError(
                f"this {codebase} checkpoint does not store these facts, so pass them: {listed}"
            )

    def flag(self, name: str) -> bool:
        """An option that every codebase's own script leaves on."""
        return convert(name, self.get(name, True), bool)

    def dropped_embeddings(self) -> list[str]:
        """fastdt's names for the layers that embed the tokens which a fork leaves out."""
        return [layer for token, layer in TOKENS.items() if not self.flag(token)]

    def take_action_bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """For the codebases in which the bounds do more than clip."""
        bounds = self._bounds()
        del self["action_low"], self["action_high"]
        return bounds["action_low"], bounds["action_high"]

    def applied_to(self, checkpoint: Checkpoint) -> Checkpoint:
        if unused := self.among(*_FOR_IMPORTERS):
            raise ValueError(f"{', '.join(unused)} has no meaning for this checkpoint")
        model = checkpoint.model
        stored = vars(model) | {"action_tanh": model.head in ("tanh", "gaussian")}
        for name in self.among(*_FIXED).keys() - stored.keys():
            raise ValueError(f"{name} has no meaning for a {model.title}")
        for name in _FIXED:
            self._check_agrees(name, stored.get(name))
        model_changes, acting_changes = self._spec_fields(model)
        model_changes = self.among(*_MODEL_CHOICES) | model_changes
        acting_changes = self.among(*_ACTING_CHOICES) | self._bounds() | acting_changes
        stored_env = checkpoint.acting.env_id
        if stored_env and acting_changes.get("env_id", stored_env) != stored_env:
            acting_changes.setdefault("env_options", {})  # the stored ones are that other id's
        other_context = model_changes.get("context", model.context) != model.context
        if other_context and (tied := model.tied_to_context):
            raise ValueError(f"its {tied} belong to its context, so it stays {model.context}")
        if not model_changes and not acting_changes:
            return checkpoint
        return Checkpoint(
            dataclasses.replace(model, **model_changes),
            dataclasses.replace(checkpoint.acting, **acting_changes),
            checkpoint.weights,
        )

    def among(self, *names: str) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self}

    def _check_agrees(self, name: str, stored: Any) -> None:
        if name in _FIXED and name in self and not np.array_equal(self[name], stored):
            raise ValueError(f"{name}={self[name]!r} contradicts the checkpoint's {stored!r}")

    def _bounds(self) -> dict[str, tuple[float, ...]]:
        bounds = self.among("action_low", "action_high")
        for name, bound in bounds.items():
            if np.asarray(bound).dtype.kind == "f":
                bound = np.asarray(bound, float).clip(-UNBOUNDED, UNBOUNDED)
            bounds[name] = convert(name, bound, tuple[float, ...])
        return bounds

    def _spec_fields(self, spec: PolicySpec) -> list[dict[str, Any]]:
        """The fact `spec`, split into the fields of `spec` and those of `ActingSpec`."""
        given = self.get("spec", {})
        if not isinstance(given, Mapping):
            raise ValueError("spec must map fields to values, such as {'norm_eps': 1e-6}")
        model, acting = ([x.name for x in dataclasses.fields(kind)] for kind in (spec, ActingSpec))
        for name in given.keys() - {*model, *acting}:
            raise ValueError(f"spec has no field {name}; {_hint(name, model + acting, 'fields')}")
        return [{name: given[name] for name in own if name in given} for own in (model, acting)]


def _hint(name: Any, known: Collection[str], kind: str) -> str:
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"did you mean {close[0]}?" if close else f"the {kind} are {', '.join(known)}"
